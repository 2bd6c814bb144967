"""A unit for rewards that are too large for a value function to reach."""

import math
import statistics

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lit_rl_datamodules.support.ranks import gather, sum_over_ranks

MAX_REWARD = 1e4
"""Adam moves a weight by about its rate at each step, whatever the error. Values of larger rewards take too long."""
MAX_PRIZE = 1e6
"""A reward of this many units makes the usual ones irrelevant, so it sets a new unit. A penalty of this size does not,
because the usual rewards decide again once the policy avoids it."""


def reward_unit(reward: Tensor) -> float | None:
    """What to divide all rewards by, judged from each rank's [B] `reward`. None as long as all are 0.

    It is 1 for ordinary rewards, even with a few huge ones among them, and otherwise the nearest power of ten.
    """
    if not sum_over_ranks(reward.count_nonzero()):
        return None
    typical = statistics.median_low(gather([abs(value) for value in reward.tolist() if value]))
    return 1.0 if typical <= MAX_REWARD else _unit_near(typical)


def raised_unit(unit: float, largest: float) -> float:
    """`unit`, unless the `largest` reward so far dwarfs it."""
    return unit if largest <= MAX_PRIZE * unit else _unit_near(largest)


def _unit_near(size: float) -> float:
    unit = 10.0 ** round(math.log10(size))
    rank_zero_info(f"Rewards reach {size:.2g}, so values are learned in units of {unit:.0e}.")
    return unit
