"""A number for each stored transition, and drawing in proportion to these numbers."""

import math
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.support.arrays import Array, like, writable

FAN_OUT = 16
"""A wide tree is shallow, and each level costs a few array operations whatever its width."""
_MAX_STALE = 512
"""The sums are brought up to date before a draw, or after this many changes without one."""


class Priorities:
    """Read and set as `priorities[ids]`. They must not be negative. A new transition gets the highest so far, or 1.

    They are the leaves of a tree in which each node is the sum of its children. Sums are recomputed, so they never
    drift.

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
        self._leaves: Array = self._levels[0].reshape(-1)
        self.highest: Array = like(np.ones(1, np.float32), self._leaves)
        self._stale: list[Array] = []
        """The leaves that have changed since their sums were computed."""

    def __getitem__(self, ids: Array) -> Array:
        return self._leaves[ids]

    def __setitem__(self, ids: Array, values: Array) -> None:
        if type(self._leaves) is np.ndarray:  # on a device, the check would mean waiting for it
            values = np.asarray(values, np.float32)
            if values.min() < 0:
                raise InputError(f"A priority must not be negative, but the sampler has set one to {values.min():g}.")
        self.highest = self.highest.clip(min=values.max())
        if isinstance(self._leaves, torch.Tensor) and values.ndim:
            # Of several values for one id, NumPy keeps the last. A GPU would keep any, and another in each run.
            ordered, order = torch.as_tensor(ids, device=values.device).sort(stable=True)
            ids, values = ordered, values[order[torch.searchsorted(ordered, ordered, right=True) - 1]]
        self._write(ids, values)

    def renew(self, slots: slice, filled: bool) -> None:
        """For the storage: these slots now hold new transitions if `filled`, or else none."""
        self._write(like(np.arange(slots.start, slots.stop), self._leaves), self.highest if filled else 0.0)

    def load(self, values: torch.Tensor, highest: float) -> None:
        """For the storage: set the first leaves to `values`, and the others to 0."""
        self._leaves[: len(values)] = like(values, self._leaves)
        self._leaves[len(values) :], self.highest[0] = 0, highest
        for children, parents in pairwise(self._levels):
            parents.reshape(-1)[: len(children)] = children.sum(1)

    def draw(self, count: int, generator: np.random.Generator) -> Array:
        """The ids of `count` transitions, each drawn with a chance in proportion to its priority."""
        self._repair()
        # Each level picks the child in which a random share of the sum falls. The shares are above 0 and up to 1,
        # so that rounding cannot lead into a child of 0.
        shares: NDArray[np.float32] = 1 - generator.random((len(self._levels), count, 1), np.float32)
        nodes = like(np.zeros(1, np.int64), self._leaves)
        for level, share in zip(reversed(self._levels), like(shares, self._leaves), strict=True):
            sums = level[nodes].cumsum(1)
            nodes = nodes * FAN_OUT + (sums < share * sums[:, -1:]).sum(1)
        return nodes

    def _write(self, ids: Array, values: Array) -> None:
        self._leaves[ids] = values
        self._stale.append(ids)
        if len(self._stale) > _MAX_STALE:
            self._repair()

    def _repair(self) -> None:
        if self._stale:
            nodes = torch.cat(self._stale) if isinstance(self._leaves, torch.Tensor) else np.concatenate(self._stale)
            for children, parents in pairwise(self._levels):
                nodes = nodes // FAN_OUT
                parents.reshape(-1)[nodes] = children[nodes].sum(1)
            self._stale = []
