"""What files of lit_rl 0.1.0 leave out or spell otherwise. Their format is 1 too."""

from collections.abc import Collection, Mapping
from typing import Any

from lit_rl.checkpoints.format import Checkpoint
from lit_rl_datamodules.support.plain import UNSAVED

NOTE_DEFAULTS = {"grids": False, "reward_unit": 1.0}
"""For a `WeightsNote`: small grids had a CNN, and values were in plain rewards."""


def migrate(checkpoint: Checkpoint, flags: Collection[str]) -> None:
    """Bring the header and the arguments up to date. `flags` are the arguments that must now be True or False."""
    saved: Mapping[str, Any] = checkpoint.arguments
    checkpoint.header = {"assigned": {}, **checkpoint.header}
    # Any value was accepted, and its truth counted.
    checkpoint.arguments = {**saved, **{n: bool(saved[n]) for n in flags if saved.get(n) not in (None, UNSAVED)}}
