"""The sampler of on-policy learning: shuffled passes over a rollout."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Minibatches(NamedTuple):
    """Cuts a rank's rollouts into minibatches.

    A `batch_size` is for one rank, or is shared by several `ranks`. Ranks that share it cut their smaller rollouts so
    that they make at least as many updates for each step as one device would alone.
    """

    size: int
    """The steps in this rank's rollout."""
    size_alone: int
    """The steps in the rollout of a run on one device."""

    def per_pass(self, batch_size: int, ranks: int = 1) -> int:
        """The number of minibatches in one pass."""
        if ranks == 1:
            return math.ceil(self.size / batch_size)
        alone = math.ceil(self.size_alone / batch_size)
        wanted = math.ceil(alone * self.size * ranks / self.size_alone)
        return max(1, min(wanted, self.size // 2))  # a single advantage cannot be standardised

    def shuffled(
        self, batch_size: int, ranks: int, generator: torch.Generator, device: torch.device
    ) -> Sequence[Tensor]:
        """The row numbers of each minibatch of one pass, which has every row exactly once."""
        rows = torch.randperm(self.size, generator=generator).to(device)
        return rows.split(batch_size) if ranks == 1 else rows.tensor_split(self.per_pass(batch_size, ranks))
