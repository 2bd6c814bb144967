"""What an algorithm needs of its datamodule, whether or not the batches come from environments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from lightning import LightningDataModule

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import Space
from lit_rl_datamodules.spaces.team import Team


class Spaces(NamedTuple):
    """What one set of environments or data observes and acts in."""

    observation: Space
    action: Space
    owner: str
    """Its name, for messages."""
    has_masks: bool = False
    team: Team | None = None
    """How several agents' own spaces map to these."""


class DataSource(LightningDataModule, ABC):
    """Supplies spaces, and through `train_dataloader` batches that have `steps` and `episodes`.

    The defaults suit a source that has no validation, and nothing to save.
    """

    eval_every: int | None = None
    """The steps between two validations, and between two checkpoints. None leaves it to `cycles_per_epoch`."""
    task_changed = False
    """Whether a checkpoint's run may go on although `changes` finds some."""

    @abstractmethod
    def spaces(self) -> list[Spaces]:
        """After `setup`, the spaces of training, then of any evaluation. The networks are built for the first."""

    @property
    def task_name(self) -> str:
        """What is learned from, for messages."""
        return type(self).__name__

    @property
    def validates(self) -> bool:
        return False

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments as plain data."""
        return {}

    def description(self) -> dict[str, Any]:
        """Plain data by which `changes` later tells whether a run goes on with the same problem."""
        return {}

    def changes(self, description: Mapping[str, Any], arguments: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """The arguments by which training, and by which evaluation, are known to differ from a saved source's."""
        return [], []

    def training_signature(self) -> Any:
        """Equal for two sources only if they are known to train on the same problem."""
        return self.task_name, self.arguments

    def cycles_per_epoch(self, total_steps: int, steps_per_cycle: int) -> int:
        """How many batches lie between two validations."""
        period = self.eval_every or max(10_000, total_steps // 20)
        return math.ceil(min(period, total_steps) / steps_per_cycle)

    def val_dataloader(self) -> Any:
        """Only for a source that `validates`. Lightning would warn of a datamodule that lacks this hook."""
        raise InputError(f"{self.task_name} has nothing to validate on.")

    def snapshot(self, whole: bool) -> dict[str, Any]:
        """Plain data from which this rank's batches can go on. After an error, `whole` is False."""
        return {}

    def restore(self, snapshot: Mapping[str, Any], same_ranks: bool) -> str | None:
        """Go on from a `snapshot`. If the batches will not be those of the saved run, return why."""
        return None
