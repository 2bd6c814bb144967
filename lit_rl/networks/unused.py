from lit_rl.networks.unused_arguments import *  # noqa: F403
