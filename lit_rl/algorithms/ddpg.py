"""Deep Deterministic Policy Gradient (Lillicrap et al. 2016, arXiv:1509.02971)."""

from lit_rl.algorithms.td3 import TD3
from lit_rl.core.arguments import Size, argument, takes_arguments
from lit_rl.networks.layers import built_in


@built_in
@takes_arguments
class DDPG(TD3):
    """Deep Deterministic Policy Gradient, for a Box of actions with finite bounds.

    It is TD3 with one critic, no delay and no smoothing. Noise is in units of half an action's range.
    """

    n_critics: Size = argument(default=1, init=False)
    policy_delay: Size = argument(default=1, init=False)
    target_policy_noise: float = argument(default=0.0, init=False)
    target_noise_clip: float = argument(default=0.0, init=False)
