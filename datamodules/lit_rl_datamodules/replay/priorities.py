"""Sampling in proportion to priorities (Schaul et al. 2016, arXiv:1511.05952)."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from lit_rl_datamodules.support.arrays import Array, like, writable

FAN_OUT = 16
"""A wide tree is shallow, and each level costs a few array operations whatever its width."""
_MAX_STALE = 512


class Priorities:
    """A tree in which each node is the sum of its children. Sums are recomputed, so they never drift.

    Args:
        size: The number of leaves. They start at 0, and a leaf of 0 is never drawn.
        device: Where the tree lives.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._levels: list[Array] = []
        """From the leaves up, each [parents, FAN_OUT]."""
        while not self._levels or size > 1:
            size = math.ceil(size / FAN_OUT)
            self._levels.append(writable(torch.zeros(size, FAN_OUT, dtype=torch.float32, device=device)))
        self.leaves: Array = self._levels[0].reshape(-1)
        self._stale: list[Array] = []

    def set(self, leaves: Array, values: Array | float) -> None:
        self.leaves[leaves] = values
        self._stale.append(leaves)
        if len(self._stale) > _MAX_STALE:
            self._repair()

    def set_all(self, values: torch.Tensor) -> None:
        """Set the first leaves to `values`, and every sum."""
        self.leaves[: len(values)] = like(values, self.leaves)
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            parents.reshape(-1)[: len(children)] = children.sum(1)

    def draw(self, count: int, generator: np.random.Generator) -> Array:
        """`count` independent leaves."""
        self._repair()
        # Above 0 and up to 1, so that rounding cannot lead into a child of 0.
        shares: NDArray[np.float32] = 1 - generator.random((len(self._levels), count, 1), np.float32)
        nodes = like(np.zeros(1, np.int64), self.leaves)
        for level, share in zip(reversed(self._levels), like(shares, self.leaves), strict=True):
            sums = level[nodes].cumsum(1)
            nodes = nodes * FAN_OUT + (sums < share * sums[:, -1:]).sum(1)
        return nodes

    def _repair(self) -> None:
        if self._stale:
            nodes = torch.cat(self._stale) if isinstance(self.leaves, torch.Tensor) else np.concatenate(self._stale)
            for children, parents in zip(self._levels, self._levels[1:], strict=False):
                nodes = nodes // FAN_OUT
                parents.reshape(-1)[nodes] = children[nodes].sum(1)
            self._stale = []
