from lit_rl.networks.off_policy_heads import *  # noqa: F403
