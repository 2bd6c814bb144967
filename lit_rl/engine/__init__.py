"""From a loss to changed weights. `update.py` is the place to begin."""

from lit_rl.engine.gradients import Clip, Stats, shared
from lit_rl.engine.update import Loss, Update

__all__ = ["Clip", "Loss", "Stats", "Update", "shared"]
