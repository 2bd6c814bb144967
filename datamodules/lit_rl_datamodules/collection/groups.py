"""Groups of episodes as batches, and the dataset that collects them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from lit_rl_datamodules.adapters.base import TRAINING_SEEDS
from lit_rl_datamodules.adapters.tensor import TensorEnvs
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collection.collector import Collector
from lit_rl_datamodules.collection.playing import Grouping, TaskPlayer, Turn, play_envs, side_by_side
from lit_rl_datamodules.collection.rollout import Episode
from lit_rl_datamodules.collection.state import PolicyLike
from lit_rl_datamodules.spaces import Tree, tensors_of, tree_map
from lit_rl_datamodules.tasks.base import TensorTask, joined, reversed_axes

SAMPLED_SIZE = 8
"""Episodes in a sampled group, by default."""


class Decisions(NamedTuple):
    """The steps of each of `B` instances' `G` episodes at which there was a choice, padded to `R` rows."""

    observation: Tree
    """[B, R, ...] The changing part of raw observations."""
    mask: Tensor | None
    """[B, R, choices]"""
    sample: Tensor
    """[B, R, ...]"""
    episode: Tensor
    """[B, R] Which of the group's episodes a row belongs to."""
    real: Tensor
    """[B, R] False for padding."""

    def pieces(self, rows: int, padded: bool) -> Iterator[Decisions]:
        """Column-major pieces with up to `rows` decisions of each instance. If `padded`, each has exactly so many."""

        def cut(part: Tensor) -> Tensor:
            piece = reversed_axes(part[:, first : first + rows].transpose(0, 1))  # [..., B, rows]
            filling = piece[..., -1:].expand(*piece.shape[:-1], rows - piece.shape[-1] if padded else 0)
            return reversed_axes(torch.cat([piece, filling], -1)).transpose(0, 1)

        for first in range(0, self.real.shape[1], rows):
            piece: Decisions = tree_map(cut, self)
            piece.real[:, self.real.shape[1] - first :] = False
            yield piece


@dataclass
class Groups:
    """`G` whole episodes of each of `B` instances."""

    constant: Tree
    """[B, ...] The part of raw observations that the policy encodes once."""
    decisions: Decisions
    total_reward: Tensor
    """[B, G]"""
    length: Tensor
    """[B, G]"""
    unscaled: Tensor | None = None
    """[B, G] The returns before any wrapper clipped or normalised rewards, where wrappers can do so."""

    @property
    def steps(self) -> int:
        """The number of environment steps."""
        return int(self.length.sum())

    @property
    def episodes(self) -> list[Episode]:
        totals = self.total_reward if self.unscaled is None else self.unscaled
        pairs = zip(totals.flatten().tolist(), self.length.flatten().tolist(), strict=True)
        return [Episode(total, length, {}) for total, length in pairs]

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        return replace(self, **tree_map(lambda tensor: tensor.to(device, non_blocking=non_blocking), vars(self)))


@dataclass
class GroupDataset(IterableDataset[Groups]):
    """Groups of episodes, each batch collected when the Trainer asks for it.

    Args:
        collector: The training environments. Their number is how many instances are played at once.
        policy: What acts.
        generator: The source of its noise, and of the seeds of Gymnasium environments.
        instances: Groups in a batch.
        size: Episodes in a group. By default one for each legal first action, or `SAMPLED_SIZE`.
        distinct: Start from distinct actions. By default a tensor task decides, and other groups are sampled.
        length: Batches in an epoch.
        variants: Versions of a tensor task, of which a random one generates each batch.
    """

    collector: Collector
    policy: PolicyLike
    generator: torch.Generator
    instances: int
    size: int | None
    distinct: bool | None
    length: int
    variants: Sequence[TensorTask] = ()

    def __post_init__(self) -> None:
        envs = self.collector.envs
        self._player = TaskPlayer(envs.task, self.policy) if isinstance(envs, TensorEnvs) else None
        if self.distinct is None:
            self.distinct = isinstance(envs, TensorEnvs) and envs.task.distinct_starts

    def speed_up(self, compile: Callable[[Any], Any], encode: Callable[[Tree], Tree]) -> None:
        """For a tensor task: `compile` its steps, and use `encode` for the policy's if a batch is played at once."""
        if player := self._player:
            player.advance = compile(player.advance)
            player.encode = encode if self.collector.envs.num_envs >= self.instances else player.encode

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Groups]:
        for _ in range(self.length):
            yield self._from_task(self._player) if self._player else self._from_envs()

    @torch.no_grad()
    def _from_task(self, player: TaskPlayer) -> Groups:
        envs = self.collector.envs
        assert isinstance(envs, TensorEnvs)
        instance = envs.draw(self.instances, self.variants)
        constant, mask = player.first_view(instance)
        self._check(constant, "an observation", 0)
        grouping, width = self._grouping(mask), envs.num_envs
        waves = (tree_map(itemgetter(slice(row, row + width)), instance) for row in range(0, self.instances, width))
        plays = [[*self._checked(player.play(wave, grouping))] for wave in waves]
        return self._gather(constant, plays, grouping.size)

    def _checked(self, turns: Iterator[Turn]) -> Iterator[Turn]:
        for step, turn in enumerate(turns):
            self._check(turn.observation, "an observation", step)
            self._check(turn.reward, "a reward", step + 1)
            yield turn

    def _check(self, values: Tree, field: str, step: int) -> None:
        """What the collector checks in other environments."""
        if not all(math.isfinite(part.sum()) for part in tensors_of(values) if part.is_floating_point()):
            raise InputError(f"{self.collector.envs.name}: {field} at step {step} holds NaN or infinity.")

    def _from_envs(self) -> Groups:
        collector, waves, grouping = self.collector, [], None
        for _ in range(0, self.instances, collector.envs.num_envs):
            seed = TRAINING_SEEDS[int(torch.randint(len(TRAINING_SEEDS), (), generator=self.generator))]
            if grouping is None:
                collector.reset(seed, range(collector.envs.num_envs))
                grouping = self._grouping(collector.inputs[1])
            waves.append(play_envs(collector, self.policy, seed, grouping))
        constants, plays, returns = zip(*waves, strict=True)
        groups = self._gather(joined(constants), plays, returns[0].shape[1], joined(returns))
        return Groups(**tree_map(lambda part: part[: self.instances], vars(groups)))  # the last wave may have too many

    def _grouping(self, mask: Tensor | None) -> Grouping:
        size = self.size or SAMPLED_SIZE
        if self.distinct and not self.size:
            size = max(2, self.collector.envs.masks.width if mask is None else int(mask.sum(1).max()))
        return Grouping(size, self.generator, bool(self.distinct))

    def _gather(self, constant: Tree, plays: Sequence[list[Turn]], size: int, unscaled: Tensor | None = None) -> Groups:
        """The groups of `size` episodes in plays of different instances."""
        turns = side_by_side(plays, lambda *parts: torch.cat(parts))
        # The rows of all turns lie along the last axis, where the pointer network wants them.
        steps: Turn = tree_map(lambda *parts: torch.cat([reversed_axes(part) for part in parts], -1), *turns)
        matters = live = steps.live.view(len(turns), -1)
        # A step whose mask allows a single action is left out, since it has no gradient.
        if self.collector.envs.action_space.shape == () and steps.mask is not None:
            matters = live & (steps.mask.sum(0, dtype=torch.int32) > 1).view_as(live)
        place = torch.arange(matters.numel(), device=matters.device).view_as(matters)
        matters, place = (part.unflatten(1, (-1, size)).transpose(0, 1).flatten(1) for part in (matters, place))
        # Each instance keeps the same number of its [T * G] steps, with those that matter first.
        rows = min(matters.shape[1], max(2, math.ceil(int(matters.sum(1).max()) / size) * size))
        order = (~matters).argsort(dim=1, stable=True)[:, :rows]
        chosen = place.gather(1, order).flatten()
        seen, mask, sample = tree_map(
            lambda part: reversed_axes(part.gather(-1, chosen.expand(*part.shape[:-1], -1))).unflatten(0, order.shape),
            steps[:3],
        )
        decisions = Decisions(seen, mask, sample, order % size, matters.gather(1, order))
        total_reward, length = (part.view_as(live).sum(0).view(-1, size) for part in (steps.reward, live))
        return Groups(constant, decisions, total_reward, length, unscaled)
