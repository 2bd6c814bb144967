"""From a loss to changed weights."""

from lit_rl.engine.update import Clip, Loss, Stats, Update, shared

__all__ = ["Clip", "Loss", "Stats", "Update", "shared"]
