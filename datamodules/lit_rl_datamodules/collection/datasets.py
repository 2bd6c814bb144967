"""The datasets that the Trainer iterates over.

Each has a length, because without one the Trainer prefetches, which would collect with stale weights.
"""

import math
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Self

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import IterableDataset

from lit_rl_datamodules.adapters.base import Envs, seed_globals
from lit_rl_datamodules.collection.collector import Actor, Collector
from lit_rl_datamodules.collection.rollout import Cycle, Episode, Rollout


@dataclass
class RolloutDataset(IterableDataset[Rollout]):
    """On-policy rollouts, each made by `collect` when the Trainer asks for it. An epoch has `length`."""

    collect: Callable[[], Rollout]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Rollout]:
        for _ in range(self.length):
            yield self.collect()


class RolloutSeries(Cycle):
    """A lazy batch of several short rollouts. Each `next` collects one, with the policy as it then is.

    The fields of `Cycle` are empty until the iteration ends, as it has by `on_train_batch_end`.
    """

    def __init__(self, rollouts: Iterator[Rollout], envs: Envs) -> None:
        super().__init__(**vars(Cycle.of([], envs)))
        self._rollouts, self._device = rollouts, envs.device

    def __iter__(self) -> Generator[Rollout]:
        parts = []
        try:
            for rollout in self._rollouts:
                parts.append(rollout if self._device.type == "cpu" else rollout.to(self._device))
                yield parts[-1]
        finally:
            if parts:
                vars(self).update(vars(Cycle.joined(parts)))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # the Trainer copies a batch to change its precision, and must not copy the run

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        return self


@dataclass
class SeriesDataset(IterableDataset[RolloutSeries]):
    """The `rollouts` in series of at most `most`, which share the Trainer's cost for a batch."""

    rollouts: RolloutDataset
    envs: Envs
    most: int
    collected: int = 0
    """The rollouts so far. The series divide an epoch evenly, so a resumed run ends each at the same one."""

    def __len__(self) -> int:
        return math.ceil(len(self.rollouts) / self.most)

    def __iter__(self) -> Iterator[RolloutSeries]:
        for _ in range(len(self)):
            yield RolloutSeries(self._series(), self.envs)

    def _series(self) -> Iterator[Rollout]:
        each_epoch, series = len(self.rollouts), len(self)
        end = math.ceil((self.collected + 1) * series / each_epoch) * each_epoch // series
        while self.collected < end:
            self.collected += 1
            yield self.rollouts.collect()


@dataclass
class EvaluationDataset(IterableDataset[list[Episode]]):
    """One batch: this rank's share of `episodes` episodes, where episode `i` has the seed `seed + i`.

    An episode takes the same row of an equally wide batch however many ranks share the work, since
    rounding depends on the batch's shape and episodes amplify it.
    """

    collector: Collector
    exploit: Callable[[Collector], Actor]
    """Gives the actor for a collector that has just been reset."""
    episodes: int
    seed: int
    max_steps: int
    rank: int = 0
    world_size: int = 1
    in_order: bool = False
    """Whether an episode may depend on those before it, so that each rank has to play them all."""
    renew: Callable[[], Collector] | None = None
    """Replaces the environments by new ones. It is called if they do not go back to their first episode."""
    finished: Callable[[], None] | None = None
    """Called when the episodes have been played."""
    _opening: list[Tensor] | None = field(default=None, init=False)
    """The first observation of the first evaluation."""
    _moves_on: bool = field(default=False, init=False)
    """Whether episodes have differed though their seeds showed no effect, as when each reset loads the next file."""
    _announced: bool = field(default=False, init=False)

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[list[Episode]]:
        width, played = self.collector.envs.copies, dict[int, Episode]()
        varied_starts = not self.in_order
        own = range(self.episodes)[self.rank :: self.world_size]
        with isolate_rng():
            for first in range(0, self.episodes, width):
                wave = range(first, min(first + width, self.episodes))
                if rows := [index - first for index in wave if self.in_order or index in own]:
                    if played:
                        varied_starts |= not self._is_first(self._reset(self.seed + first, rows))
                    else:
                        self._rewind(self.seed + first, rows)
                    episodes = self.collector.play(self.exploit(self.collector), self.max_steps)
                    played.update(zip((first + row for row in rows), episodes, strict=True))
        seeds_work = varied_starts and not self.collector.envs.ignores_seed
        self._moves_on = not seeds_work and len({each[:2] for each in played.values()}) > 1
        episodes = [played[index] for index in own]
        self._announce(sum(episode.capped for episode in episodes), len(episodes))
        if self.finished:
            self.finished()
        yield episodes

    def _announce(self, cut: int, total: int) -> None:
        if cut and not self._announced:
            self._announced = True
            warnings.warn(
                f"{cut} of {total} evaluation episodes of {self.collector.envs.name} were cut off after "
                f"{self.max_steps:,} steps, and count with their return so far. To play them to their end, raise "
                "`eval_max_steps` (--data.eval_max_steps).",
                stacklevel=1,
            )

    def _reset(self, seed: int, rows: list[int]) -> list[Tensor]:
        seed_globals(seed)
        self.collector.reset(seed, rows)
        return [tensor[rows[0] * self.collector.envs.seats].clone() for tensor in self.collector.envs.seen]

    def _rewind(self, seed: int, rows: list[int]) -> None:
        """Start the first episode as the first evaluation did, in new environments if that is what it takes."""
        opening = self._reset(seed, rows)
        if self._opening is None:
            self._opening = opening
        elif self.renew and (self._moves_on or not self._is_first(opening)):
            self.collector = self.renew()
            if not self._is_first(self._reset(seed, rows)):
                self.renew = None  # nothing makes this environment repeat itself

    def _is_first(self, opening: list[Tensor]) -> bool:
        return all(torch.equal(now, then) for now, then in zip(opening, self._opening or (), strict=False))
