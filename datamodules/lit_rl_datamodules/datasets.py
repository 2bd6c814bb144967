"""The datasets that the Trainer iterates over.

Each has a length, because without one the Trainer prefetches, which would collect with stale weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import IterableDataset

from lit_rl_datamodules.adapters.base import seed_globals
from lit_rl_datamodules.collector import Actor, Collector
from lit_rl_datamodules.rollout import Episode, Rollout
from lit_rl_datamodules.spaces import Tree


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


@dataclass
class EvaluationDataset(IterableDataset[list[Episode]]):
    """One batch: this rank's share of `episodes` episodes, where episode `i` has the seed `seed + i`.

    An episode takes the same row of an equally wide batch however many ranks share the work, since
    rounding depends on the batch's shape and episodes amplify it.
    """

    collector: Collector
    exploit: Callable[[Tree, Tensor | None], Actor]
    episodes: int
    seed: int
    max_steps: int
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[list[Episode]]:
        width, played = self.collector.envs.num_envs, []
        with isolate_rng():
            for first in range(0, self.episodes, width):
                wave = range(first, min(first + width, self.episodes))
                if rows := [index - first for index in wave if index % self.world_size == self.rank]:
                    seed_globals(self.seed + first)
                    self.collector.reset(self.seed + first, rows)
                    played += self.collector.play(self.exploit(*self.collector.inputs), rows, self.max_steps)
        yield played
