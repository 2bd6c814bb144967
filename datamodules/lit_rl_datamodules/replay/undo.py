"""Taking back the writes to large arrays, at the cost of copying only what they replace."""

from collections.abc import Sequence

import numpy as np

from lit_rl_datamodules.support.arrays import Array

BLOCK_BYTES = 2**16


class Undo:
    """The earlier content of the first `rows` rows of some columns, in blocks."""

    def __init__(self, columns: Sequence[Array], rows: int) -> None:
        self._columns, self._rows = columns, rows
        self._size = max(1, BLOCK_BYTES // sum(column[:1].nbytes for column in columns))
        self._blocks: dict[int, list[Array]] = {}

    def keep(self, start: int, stop: int) -> int:
        """Call this before the rows from `start` to `stop` change. It returns the row up to which they now may."""
        if start >= self._rows:
            return len(self._columns[0])
        for first in range(start - start % self._size, stop, self._size):
            if first not in self._blocks:
                self._blocks[first] = [_copy_of(column[first : first + self._size]) for column in self._columns]
        return min(stop + -stop % self._size, len(self._columns[0]))

    def apply(self) -> None:
        for first, copies in self._blocks.items():
            for column, copy in zip(self._columns, copies, strict=True):
                column[first : first + self._size] = copy


def _copy_of(array: Array) -> Array:
    return array.copy() if type(array) is np.ndarray else array.clone()
