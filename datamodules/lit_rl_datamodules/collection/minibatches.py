"""The sampler of on-policy learning: shuffled passes over a rollout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Minibatches:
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


@dataclass(frozen=True)
class SequenceMinibatches(Minibatches):
    """Keeps consecutive steps of an environment together, for a policy with memory.

    A minibatch is [T, S] row numbers: about `batch_size` steps in whole sequences, and at least one of these. All have
    the same shape, so that they share a compiled graph, and -1 fills the places that are left.
    """

    num_envs: int
    length: int
    """The steps in a sequence, other than in each environment's last one."""

    def per_pass(self, batch_size: int, ranks: int = 1) -> int:
        return len(self._layout(batch_size, ranks))

    def shuffled(
        self, batch_size: int, ranks: int, generator: torch.Generator, device: torch.device
    ) -> Sequence[Tensor]:
        layout, table = self._layout(batch_size, ranks), self._sequences()
        table = torch.cat([table[torch.randperm(len(table), generator=generator)], torch.full_like(table[:1], -1)])
        return table[layout].transpose(1, 2).contiguous().to(device).unbind()

    def _sequences(self) -> Tensor:
        """The [sequences, T] row numbers of the whole rollout."""
        n_steps = self.size // self.num_envs
        pieces = math.ceil(n_steps / self.length)
        rows = torch.arange(pieces * min(self.length, n_steps) * self.num_envs).view(pieces, -1, self.num_envs)
        return torch.where(rows < self.size, rows, -1).transpose(1, 2).flatten(0, 1)

    def _layout(self, batch_size: int, ranks: int) -> Tensor:
        """[minibatches, S] The place of each sequence in a pass, or -1. No minibatch is empty."""
        count = math.ceil(self.size // self.num_envs / self.length) * self.num_envs
        minibatches = min(count, super().per_pass(batch_size, ranks))
        places = torch.arange(minibatches * math.ceil(count / minibatches)).view(-1, minibatches).T
        return torch.where(places < count, places, -1)
