"""Groups of episodes as batches, and the dataset that collects them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from lit_rl_datamodules.adapters.base import TRAINING_SEEDS
from lit_rl_datamodules.adapters.tensor import TensorEnvs
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collection.collector import Collector
from lit_rl_datamodules.collection.playing import Grouping, TaskPlayer, Turn, play_envs
from lit_rl_datamodules.collection.rollout import Episode
from lit_rl_datamodules.collection.state import PolicyLike
from lit_rl_datamodules.spaces import Tree, tensors_of, tree_map
from lit_rl_datamodules.tasks.base import Batch, joined, reversed_axes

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

    @staticmethod
    def of(constant: Tree, turns: Sequence[Turn], size: int, skip_forced: bool) -> Groups:
        """Gather turns. With `skip_forced`, a step whose mask allows one action is left out: it has no gradient."""
        steps: Turn = tree_map(lambda *parts: torch.cat([reversed_axes(part) for part in parts], -1), *turns)
        matters = live = steps.live.view(len(turns), -1)
        if skip_forced and steps.mask is not None:
            matters = live & (steps.mask.sum(0, dtype=torch.int32) > 1).view_as(live)
        place = torch.arange(matters.numel(), device=matters.device).view_as(matters)
        matters, place = (part.unflatten(1, (-1, size)).transpose(0, 1).flatten(1) for part in (matters, place))
        rows = min(matters.shape[1], max(2, math.ceil(int(matters.sum(1).max()) / size) * size))
        order = (~matters).argsort(dim=1, stable=True)[:, :rows]
        chosen = place.gather(1, order).flatten()
        seen, mask, sample = tree_map(
            lambda part: reversed_axes(part.gather(-1, chosen.expand(*part.shape[:-1], -1))).unflatten(0, order.shape),
            steps[:3],
        )
        decisions = Decisions(seen, mask, sample, order % size, matters.gather(1, order))
        return Groups(constant, decisions, steps.reward.view_as(live).sum(0).view(-1, size), live.sum(0).view(-1, size))

    @property
    def steps(self) -> int:
        """The number of environment steps."""
        return int(self.length.sum())

    @cached_property
    def episodes(self) -> list[Episode]:
        totals = self.total_reward if self.unscaled is None else self.unscaled
        pairs = zip(totals.flatten().tolist(), self.length.flatten().tolist(), strict=True)
        return [Episode(total, length, {}) for total, length in pairs]

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return replace(self, **tree_map(lambda tensor: tensor.to(device, non_blocking=non_blocking), fields))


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
        wrap: Compiles a step of a tensor task.
        encode: Encodes a tensor task's instances, in place of the policy's own method.
    """

    collector: Collector
    policy: PolicyLike
    generator: torch.Generator
    instances: int
    size: int | None
    distinct: bool | None
    length: int
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
    encode: Callable[[Tree], Tree] | None = None

    def __post_init__(self) -> None:
        envs = self.collector.envs
        encode = self.encode if envs.num_envs >= self.instances else None
        self._player = TaskPlayer(envs.task, self.policy, self.wrap, encode) if isinstance(envs, TensorEnvs) else None
        self._distinct = bool(
            self._player and self._player.task.distinct_starts if self.distinct is None else self.distinct
        )
        self._single = envs.action_space.shape == ()

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Groups]:
        for _ in range(self.length):
            yield self._from_task(self._player) if self._player else self._from_envs()

    @torch.no_grad()
    def _from_task(self, player: TaskPlayer) -> Groups:
        envs = self.collector.envs
        assert isinstance(envs, TensorEnvs)
        instance = envs.draw(self.instances)
        constant, mask = player.first_view(instance)
        grouping, width = self._grouping(mask), envs.num_envs
        if width >= self.instances:
            return self._play(player, instance, constant, grouping)
        rows = (itemgetter(slice(first, first + width)) for first in range(0, self.instances, width))
        waves = [self._play(player, tree_map(wave, instance), tree_map(wave, constant), grouping) for wave in rows]
        return _joined(waves, self.instances)

    def _play(self, player: TaskPlayer, instance: Batch, constant: Tree, grouping: Grouping) -> Groups:
        turns: list[Turn] = []
        for turn in player.play(instance, grouping):
            self._check(turn.observation if turns else (constant, turn.observation), "an observation", len(turns))
            self._check(turn.reward, "a reward", len(turns) + 1)
            turns.append(turn)
        return Groups.of(constant, turns, grouping.size, self._single)

    def _check(self, values: Tree, field: str, step: int) -> None:
        """What the collector checks in other environments."""
        if not all(math.isfinite(part.sum()) for part in tensors_of(values) if part.is_floating_point()):
            raise InputError(f"{self.collector.envs.name}: {field} at step {step} holds NaN or infinity.")

    def _from_envs(self) -> Groups:
        waves, grouping = [], None
        for _ in range(0, self.instances, self.collector.envs.num_envs):
            seed = TRAINING_SEEDS[int(torch.randint(len(TRAINING_SEEDS), (), generator=self.generator))]
            if grouping is None:
                self.collector.reset(seed, range(self.collector.envs.num_envs))
                grouping = self._grouping(self.collector.inputs[1])
            constant, turns, returns = play_envs(self.collector, self.policy, seed, grouping)
            waves.append(replace(Groups.of(constant, turns, grouping.size, self._single), unscaled=returns))
        return _joined(waves, self.instances)

    def _grouping(self, mask: Tensor | None) -> Grouping:
        size = self.size or SAMPLED_SIZE
        if self._distinct and not self.size:
            size = max(2, self.collector.envs.masks.width if mask is None else int(mask.sum(1).max()))
        return Grouping(size, self.generator, self._distinct)


def _joined(waves: Sequence[Groups], instances: int) -> Groups:
    """The first `instances` groups of several batches."""
    rows = max(wave.decisions.real.shape[1] for wave in waves)

    def padded(decisions: Decisions) -> Decisions:
        have = decisions.real.shape[1]
        filled: Decisions = tree_map(lambda part: part[:, torch.arange(rows).clamp(max=have - 1)], decisions)
        return filled._replace(real=F.pad(decisions.real, (0, rows - have)))

    parts = joined(
        [(each.constant, padded(each.decisions), each.total_reward, each.length, each.unscaled) for each in waves]
    )
    return Groups(*tree_map(lambda part: part[:instances], parts))
