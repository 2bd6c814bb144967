"""`Offline`: an algorithm that learns from recorded steps, and plays only to be evaluated."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lit_rl.core.algorithm import Algorithm, inside_fit
from lit_rl.core.arguments import Kind, Size, argument, takes_arguments
from lit_rl.core.shared_arguments import ActorArguments
from lit_rl.engine import Clip, Stats, Update
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.engine.optimizers import make_optimizer
from lit_rl.networks.architecture import NetArch
from lit_rl.networks.heads import Density, Gaussian, SquashedGaussian, make_head
from lit_rl.networks.mixed import Mixed
from lit_rl.networks.modes import average_batch_norm
from lit_rl.runs.learner import Budget, Phase
from lit_rl_datamodules import Collector, Episode, InputError, checks
from lit_rl_datamodules.offline.steps import Rows, Steps
from lit_rl_datamodules.spaces import Space, Tree
from lit_rl_datamodules.spaces.actions import BoxCodec
from lit_rl_datamodules.spaces.mixed import is_mixed

CYCLE_UPDATES = 100
STATISTICS_ROWS, STATISTICS_CHUNK = 100_000, 1000
"""The normaliser takes in so many random steps before the first update, so many at a time."""
LOG_STD = -1.0
"""Of sampled Box actions. Only their means are learned."""


class Updates(NamedTuple):
    """A Lightning batch. Its minibatches are drawn as they are learned from."""

    steps: int
    episodes: Sequence[Episode] = ()

    def to(self, *args: Any, **kwargs: Any) -> Updates:
        return self


@takes_arguments
class Offline(ActorArguments, Algorithm):
    """A subclass defines `build`, `minibatch` and `loss`. Its `env_steps`, the axis of its logs, count updates."""

    transient = (*Algorithm.transient, "steps", "_rows", "_held_out")
    lends_policy: ClassVar[bool] = True

    total_timesteps: Size = argument(default=None, check=checks.optional_count, init=False)
    total_updates: Size = argument(default=10_000, check=checks.count, kind=Kind.BETWEEN_RUNS)
    """Minibatches to learn from."""
    batch_size: Size = argument(default=256, check=checks.count, high=2**24, kind=Kind.BETWEEN_RUNS)
    """Steps in a minibatch, on each rank."""
    held_out: float = argument(default=0.0, check=checks.number, high=0.9)
    """The share of the episodes, taken from the end, that is kept out of training. It gives `train/held_out_loss`."""
    normalize_observations: bool = argument(default=True)
    net_arch: NetArch | None = argument(default=None)
    """Hidden widths. By default [256, 256], and none after an image's CNN."""

    def architecture_options(self) -> dict[str, Any]:
        return super().architecture_options() | {"default": (256, 256)}

    # What an algorithm defines

    @abstractmethod
    def minibatch(self, rows: Rows) -> tuple[Any, ...]:
        """The inputs of `loss` for these rows of `self.steps`."""

    @abstractmethod
    def loss(self, *inputs: Any) -> tuple[Tensor, Stats]:
        """Of one minibatch, with what to log."""

    def usable(self, steps: Steps) -> Any:
        """Flags for the rows that it can learn from."""
        return np.ones(len(steps), bool)

    def update(self, rows: Rows) -> Stats:
        return self.updates[0](*self.minibatch(rows))

    # What it can use

    def head_for(self, space: Space) -> Density:
        """A Box with bounds is reached through tanh, as PPO with `squash_output` and SAC do."""
        is_bounded = isinstance(space, spaces.Box) and BoxCodec(space).is_bounded
        head = (Mixed if is_mixed(space) else make_head)(space, is_bounded, LOG_STD)
        return head.requires_grad_(not isinstance(head, Gaussian))

    def target_for(self, action: Tree) -> Tensor:
        """[B, ...] actions as `surprise` takes them. Those of a Box run from -1 to 1."""
        head = self.policy.head
        return head.codec.encode(action) if isinstance(head, Gaussian) else head.from_env(action)

    def surprise(self, outputs: Tensor, mask: Tensor | None, target: Tensor) -> Tensor:
        """[B] Minus the log-probability, or for a Box the squared error, which stays finite at the bounds."""
        if isinstance(head := self.policy.head, Gaussian):
            mean = head.mean(outputs)
            return ((mean.tanh() if isinstance(head, SquashedGaussian) else mean) - target).square().sum(1)
        log_prob: Tensor = head.evaluate(outputs, mask, target)[0]
        return -log_prob

    # The cycle

    @inside_fit
    def learn(self, cycle: Updates) -> None:
        if not self.env_steps:
            self._fit_normalizers()
        history, trainer = [], self.trainer
        for _ in range(min(cycle.steps, max(1, self.total_updates - self.env_steps))):
            history.append(self.update(self._draw(self._rows, self.batch_size)))
            if trainer.max_steps >= 0 and trainer.global_step >= trainer.max_steps:
                break
        self.env_steps += len(history)
        average_batch_norm(self)
        self.report.means(history)
        if len(self._held_out):
            with torch.no_grad():
                self.report.means([{"held_out_loss": self.loss(*self.minibatch(self._held_out))[0]}])

    def _draw(self, rows: Rows, count: int) -> Rows:
        return rows[self.rng.integers(len(rows), size=count)].astype(np.int64)

    def _fit_normalizers(self) -> None:
        rows, anchor = self._draw(self._rows, min(len(self._rows), STATISTICS_ROWS)), self.policy.anchor
        self.networks.standardise_huge(self.steps.observations(rows[:STATISTICS_CHUNK], anchor))
        for first in range(0, len(rows), STATISTICS_CHUNK):
            self.networks.update_normalizers(self.steps.observations(rows[first : first + STATISTICS_CHUNK], anchor))

    # Its parts

    def learn_from(self, steps: Steps) -> DataLoader[Updates]:
        """Called by an `OfflineDataModule` for its training dataset."""
        self.steps, usable = steps, self.usable(steps)
        kept = len(steps.ends) - math.ceil(self.held_out * len(steps.ends))
        cut = int(steps.ends[kept - 1]) if kept else 0
        self._rows = np.arange(cut, dtype=np.min_scalar_type(cut))[usable[:cut]]
        if not len(self._rows):
            raise InputError(f"{steps.name} leaves no step to train on. It needs more episodes, or a lower `held_out`.")
        others = cut + np.flatnonzero(usable[cut:])
        self._held_out = others[:: max(1, len(others) // (4 * self.batch_size))]
        size = min(CYCLE_UPDATES, self.data_source.eval_every or CYCLE_UPDATES)
        cycles: Any = [Updates(size)] * self.data_source.cycles_per_epoch(self.total_updates, size)
        self.trainer_phase = Phase.TRAINING
        return DataLoader(cycles, batch_size=None, generator=torch.Generator())

    def dataset(self, collector: Collector) -> Any:
        raise InputError(f"{type(self).__name__} learns from recorded steps. Use `OfflineDataModule(file, env)`.")

    @property
    def budget(self) -> Budget:
        return Budget("total_updates", "updates", self.env_steps, self.total_updates)

    def count_steps(self, batch: Any) -> None:
        """`learn` has counted them."""

    def planned_updates(self) -> float:
        return self.total_updates

    def configure_optimizers(self) -> Optimizer:
        groups = [("learning_rate", self._trained())]
        return make_optimizer(self.optimizer_factory, groups, self.schedules["learning_rate"](1.0))

    def configure_updates(self, compiler: Compiler) -> Sequence[Update]:
        optimizer: Any = self.optimizers()
        return [Update(self, self.loss, optimizer, [Clip("grad_norm", self._trained(), self.max_grad_norm)], compiler)]

    def _trained(self) -> list[Any]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]
