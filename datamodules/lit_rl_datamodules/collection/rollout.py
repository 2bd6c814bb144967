"""What collection produces, and what callbacks receive as the batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.base import Ending, Envs
from lit_rl_datamodules.spaces import Tree, tree_map
from lit_rl_datamodules.support.arrays import Array


class Episode(NamedTuple):
    """A finished episode."""

    total_reward: float
    """The sum of its rewards, before any wrapper clipped or normalised them."""
    length: int
    info: dict[str, float]
    """The numeric values of its last `info`."""
    capped: bool = False
    """Whether evaluation stopped it at `eval_max_steps`."""

    @staticmethod
    def mean(stays: Sequence[Episode]) -> Episode:
        """One environment's episode from those of its agents. Its length is that of the longest."""
        if len(stays) == 1:
            return stays[0]
        keys = dict.fromkeys(key for stay in stays for key in stay.info)
        info = {key: fmean(stay.info[key] for stay in stays if key in stay.info) for key in keys}
        totals, lengths, _, capped = zip(*stays, strict=True)
        return Episode(fmean(totals), max(lengths), info, any(capped))


class Step(NamedTuple):
    """One step of `N` environments."""

    sample: Array
    """[N, ...] The policy's own samples."""
    reward: NDArray[np.float64]
    endings: list[Ending]
    episodes: list[Episode]
    """One for each of `endings`."""
    idle: list[int]
    """The rows that were not live, whose samples and rewards count for nothing. See `Envs.idle`."""


class Trace(NamedTuple):
    """Steps that compiled code took by itself. Each tensor is [T, N, ...], or [N, ...] for a single step."""

    seen: tuple[Tensor, ...]
    """What `sample` was chosen on, in the order of `Envs.seen`."""
    sample: Tensor
    reward: Tensor
    terminated: Tensor
    done: Tensor
    final: tuple[Tensor, ...]
    """What the step led to, before any restart."""
    ended: Tree
    """The instance and the state that it led to, if the task has an `info`."""
    changed: tuple[Tensor, ...] = ()
    """See `values.changed_fields`."""


@dataclass
class Cycle:
    """What every batch tells of its `T` consecutive steps of `N` environments, during which `K` episodes ended."""

    reward: Tensor
    """[T, N] The rewards as the outermost wrapper returns them."""
    terminated: Tensor
    """[T, N]"""
    truncated: Tensor
    """[T, N] Set only where the step did not also terminate."""
    valid: Tensor | None
    """[T, N] False where a row was idle, as while a next-step vector environment resets. None if no row can be."""
    episodes: list[Episode]
    """The `K` episodes, in the order of `done.nonzero()`."""
    steps: int
    """The number of real environment steps."""

    @staticmethod
    def of(steps: Sequence[Step], envs: Envs) -> Cycle:
        """Stack consecutive steps."""
        reward = np.array([step.reward for step in steps]).reshape(len(steps), envs.num_envs)
        terminated, truncated, idle = np.zeros((3, *reward.shape), bool)
        for index, step in enumerate(steps):
            for ending in step.endings:
                (terminated if ending.terminated else truncated)[index, ending.row] = True
            if step.idle:
                idle[index, step.idle] = True
        return Cycle(
            torch.from_numpy(reward).to(envs.dtype),
            torch.from_numpy(terminated),
            torch.from_numpy(truncated),
            torch.from_numpy(~idle) if envs.pauses_after_end else None,
            [episode for step in steps for episode in step.episodes],
            idle.size - int(idle.sum()),
        )

    @staticmethod
    def joined(parts: Sequence[Cycle]) -> Cycle:
        """Consecutive cycles as one."""
        fields = [(part.reward, part.terminated, part.truncated, part.valid) for part in parts]
        reward, terminated, truncated, valid = tree_map(lambda *tensors: torch.cat(tensors), *fields)
        episodes = [episode for part in parts for episode in part.episodes]
        return Cycle(reward, terminated, truncated, valid, episodes, sum(part.steps for part in parts))

    @property
    def done(self) -> Tensor:
        """[T, N]"""
        return self.terminated | self.truncated

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        return replace(self, **tree_map(lambda tensor: tensor.to(device, non_blocking=non_blocking), vars(self)))


@dataclass
class Rollout(Cycle):
    """A cycle with all that an on-policy algorithm learns from."""

    observation: Tree
    """[T + 1, N, ...] Raw observations. Row `t` is what action `t` was chosen on."""
    mask: Tensor | None
    """[T + 1, N, choices] The legal actions for each observation, if the environment has masks."""
    action: Tensor
    """[T, N, ...] The policy's own samples, before they were scaled or shifted into the action space."""
    final_observation: Tree
    """[K, ...] The last observation of each of `episodes`."""
    final_mask: Tensor | None
    """[K, choices]"""
    carry: Tree = ()
    """[N, ...] What a policy with memory remembered before the first step."""

    def successors(self, every_step: Tree, final: Tree) -> Tree:
        """Join values for `observation` and for `final_observation` into [T, N, ...] for each next state."""
        return tree_map(lambda rows, last: rows[1:].index_put((self.done,), last), every_step, final)
