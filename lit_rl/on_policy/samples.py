"""A rollout in the two forms that on-policy losses take."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_rl_datamodules.spaces import Tree


class Segment(NamedTuple):
    """A `Rollout` of `T` steps of `N` environments, in tensors whose shapes do not depend on its episodes."""

    observation: Tree
    """[(T + 1) * N, ...] Raw. For a policy with memory, a `History`."""
    mask: Tensor | None
    action: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor | None
    final_value: Tensor
    """[T, N] Where an episode was truncated, the value of its last observation."""


class Samples(NamedTuple):
    """`B` steps, with what the policy that took them thought of them."""

    observation: Tree
    """[B, ...] Normalised."""
    mask: Tensor | None
    action: Tensor
    value: Tensor
    advantage: Tensor
    target: Tensor
    """[B] The return that the critic should predict."""
    valid: Tensor | None
    """[B] False for the rows that only fill a place, such as that of a vector environment's reset."""
    log_prob: Tensor

    def real(self, values: Tensor) -> Tensor:
        """[B] values with 0 for the rows that are not real steps."""
        return values if self.valid is None else torch.where(self.valid, values, 0.0)

    def mean(self, values: Tensor) -> Tensor:
        """The mean of [B] values over the real steps."""
        if self.valid is None:
            return values.mean()
        return self.real(values).sum() / self.valid.sum().clamp(min=1)

    def variance(self, values: Tensor) -> Tensor:
        """The unbiased variance of [B] values over the real steps, or 0 if there is only one."""
        if self.valid is None:
            return values.var(correction=int(len(values) > 1))
        count = self.valid.sum()
        return self.mean((values - self.mean(values)).square()) * count / (count - 1).clamp(min=1)
