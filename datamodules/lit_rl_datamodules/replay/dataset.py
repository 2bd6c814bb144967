"""The dataset of the off-policy algorithms."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch.utils.data import IterableDataset

from lit_rl_datamodules.collection.collector import Collector
from lit_rl_datamodules.collection.rollout import Cycle, Step
from lit_rl_datamodules.replay.n_step import Transitions
from lit_rl_datamodules.replay.pace import Pace
from lit_rl_datamodules.replay.storage import Replay
from lit_rl_datamodules.support.arrays import Array
from lit_rl_datamodules.support.ranks import sum_over_ranks

MAX_OVERTIME = 10_000
"""For how many steps past its total a run waits for the episodes that complete its last round."""


class Explorer(Protocol):
    """What acts for a `ReplayDataset`."""

    def act(self) -> Sequence[Array]:
        """See `Actor`."""

    def observe(self, step: Step) -> None:
        """Called after each step has been stored and counted."""


class ReplayCycle(Cycle):
    """A lazy batch. Each `next` steps the environments until an update is due, and returns its minibatch.

    The fields of `Cycle` are empty until the iteration ends, as it has by `on_train_batch_end`.
    """

    def __init__(self, dataset: ReplayDataset) -> None:
        super().__init__(**vars(Cycle.of([], dataset.collector.envs)))
        self._dataset = dataset

    def __iter__(self) -> Generator[Transitions]:
        steps: list[Step] = []
        try:
            yield from self._dataset.minibatches(steps)
        finally:
            vars(self).update(vars(Cycle.of(steps, self._dataset.collector.envs)))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # the Trainer copies a batch to change its precision, and must not copy the run

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        return self  # the minibatches are made on the device


@dataclass(eq=False)
class ReplayDataset(IterableDataset[ReplayCycle]):
    """Steps and updates in turn. Where one cycle ends and the next begins changes nothing in either.

    Args:
        collector: The training environments.
        explorer: What acts in them.
        replay: Where their steps go.
        draw: Returns a minibatch from `replay`.
        pace: When updates are due. This dataset advances it.
        epoch_ticks: Steps of each environment in an epoch.
    """

    collector: Collector
    explorer: Explorer
    replay: Replay
    draw: Callable[[], Transitions]
    pace: Pace
    epoch_ticks: int

    def __len__(self) -> int:
        return math.ceil(self.epoch_ticks / self.pace.cycle_ticks())

    def __iter__(self) -> Iterator[ReplayCycle]:
        for _ in range(len(self)):
            yield ReplayCycle(self)

    def minibatches(self, steps: list[Step]) -> Iterator[Transitions]:
        """The minibatches of the next cycle, whose steps are appended to `steps`."""
        counters, cycles = self.pace.counters, len(self)
        # The cycles divide an epoch evenly, so a resumed run ends each at the same tick.
        end = math.ceil((counters.ticks + 1) * cycles / self.epoch_ticks) * self.epoch_ticks // cycles

        def goes_on() -> bool:
            if counters.steps < self.pace.total_steps:
                return counters.ticks < end
            # Past its total, a run only completes the round that it has begun.
            return counters.collected > 0 and not (self.pace.by_episode and counters.ticks >= end + MAX_OVERTIME)

        while True:
            while counters.owed:
                counters.owed -= 1
                counters.updates += 1
                yield self.draw()
            if not goes_on():
                return
            with self.collector.plain_modes():
                while not counters.owed and goes_on():
                    steps.append(self._step())

    def _step(self) -> Step:
        collector, world_size = self.collector, self.pace.world_size
        step = collector.step(self.explorer.act)
        self.replay.add(step, collector.arrays)
        steps, episodes = len(step.reward) - len(step.idle), len(step.endings)
        # Ranks must agree on when to update, so they add up their counts wherever these can differ.
        if world_size > 1 and (self.pace.by_episode or collector.envs.pauses_after_end):
            steps, episodes = sum_over_ranks(torch.tensor([steps, episodes], device=collector.device)).tolist()
        else:
            steps *= world_size
        self.pace.advance(steps, episodes)
        self.explorer.observe(step)
        return step
