"""A unit for rewards that are too large for a value function to reach."""

import math
import statistics

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lit_rl_datamodules.ranks import gather, sum_over_ranks

MAX_REWARD = 1000.0
"""Adam moves a weight by about its rate at each step, whatever the error. Values of larger rewards take too long."""


def reward_unit(reward: Tensor) -> float | None:
    """What to divide all rewards by, judged from each rank's [B] `reward`. None as long as all are 0.

    It is 1 for ordinary rewards, even with a few huge ones among them, and otherwise the nearest power of ten.
    """
    if not sum_over_ranks(reward.count_nonzero()):
        return None
    typical = statistics.median_low(gather([abs(value) for value in reward.tolist() if value]))
    if typical <= MAX_REWARD:
        return 1.0
    unit = 10.0 ** round(math.log10(typical))
    rank_zero_info(f"Rewards are near {typical:.2g}, so values are learned in units of {unit:.0e}.")
    return unit
