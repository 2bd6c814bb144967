"""What collection produces, and what callbacks receive as the batch."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lit_rl_datamodules.spaces import Tree, tree_map


class Episode(NamedTuple):
    """A finished episode."""

    total_reward: float
    length: int
    info: dict[str, float]
    """The numeric values of its last `info`."""
    capped: bool = False
    """Whether evaluation stopped it at `eval_max_steps`."""


@dataclass
class Rollout:
    """`T` consecutive steps of `N` environments, during which `K` episodes ended."""

    observation: Tree
    """[T + 1, N, ...] Raw observations. Row `t` is what action `t` was chosen on."""
    mask: Tensor | None
    """[T + 1, N, choices] The legal actions for each observation, if the environment has masks."""
    action: Tensor
    """[T, N, ...] The policy's own samples, before they were scaled or shifted into the action space."""
    reward: Tensor
    """[T, N] Raw rewards."""
    terminated: Tensor
    """[T, N]"""
    truncated: Tensor
    """[T, N] Set only where the step did not also terminate."""
    valid: Tensor | None
    """[T, N] False where a next-step vector environment reset instead of stepping. None for the others."""
    final_observation: Tree
    """[K, ...] The last observation of each episode, in the order of `done.nonzero()`."""
    final_mask: Tensor | None
    """[K, choices]"""
    episodes: list[Episode]
    """The `K` episodes, in the same order."""
    steps: int
    """The number of real environment steps."""

    @property
    def done(self) -> Tensor:
        """[T, N]"""
        return self.terminated | self.truncated

    def successors(self, every_step: Tree, final: Tree) -> Tree:
        """Join values for `observation` and for `final_observation` into [T, N, ...] for each next state."""
        return tree_map(lambda rows, last: rows[1:].index_put((self.done,), last), every_step, final)

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        moved = tree_map(lambda tensor: tensor.to(device, non_blocking=non_blocking), vars(self))
        return replace(self, **moved)
