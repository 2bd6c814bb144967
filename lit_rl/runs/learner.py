"""What a run needs of the algorithm that it trains. `Algorithm` documents each member."""

from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, cast

import torch
from lightning import LightningModule

from lit_rl.checkpoints.arguments import ArgumentRecord
from lit_rl.checkpoints.resume import Resumable
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import DataSource, InputError


class Budget(NamedTuple):
    """How far a run is, in the unit that ends it. Schedules, `eval_every` and the bar go by this."""

    argument: str
    unit: str
    spent: int
    total: int


class Phase(Enum):
    """What the Trainer is doing with a model, which decides what may be assigned to it."""

    IDLE = auto()
    EVALUATING = auto()
    """In `validate` or `test`."""
    STARTING = auto()
    """In `fit`, before the settings have been read."""
    TRAINING = auto()


class Learner(Resumable, Protocol):
    """What an algorithm has beyond any LightningModule."""

    trainer_phase: Phase
    compiled: bool
    argument_record: ArgumentRecord
    env_steps: int
    run_seed: int | None

    @property
    def budget(self) -> Budget: ...

    @property
    def data_source(self) -> DataSource: ...

    @property
    def policy(self) -> Policy[Any]: ...

    @property
    def num_threads(self) -> int | None: ...

    def seed_run(self) -> None: ...

    def start_training(self) -> None: ...


def learner(module: LightningModule) -> Learner:
    """The module that a callback's hook receives, with the type that it has here."""
    return cast(Learner, module)


class Diverged(InputError):
    """The weights are no longer finite. Those of just before are no better, so a run that ends so is not saved."""

    @staticmethod
    def near(steps: int) -> Diverged:
        return Diverged(
            f"Training diverged near step {steps:,}: the weights are no longer finite. "
            "Lower the learning rate, or normalise observations and rewards."
        )


@torch.no_grad()
def is_finite(module: LightningModule) -> bool:
    return bool(torch.stack([parameter.sum() for parameter in module.parameters()]).isfinite().all())
