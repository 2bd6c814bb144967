"""Keeps glibc from handing memory back after each update, only to fault it in again at the next.

glibc hands back what is free at the top of its heap. So the heap is grown once, and one block is held at its top. The
free space below that block serves the updates. No setting is changed, since `mallopt` could not be undone.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

KEPT_BYTES = 2**28
"""The size of the free space. Its pages take up memory only once they are used."""
_BLOCK_BYTES = 120 * 2**10
"""glibc may place a block of 128 KB or more outside the heap."""


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Hold the highest of the blocks until the end."""
    count = KEPT_BYTES // _BLOCK_BYTES if platform.libc_ver()[0] == "glibc" else 0
    blocks = [np.empty(_BLOCK_BYTES, np.uint8) for _ in range(count)]
    blocks = sorted(blocks, key=lambda block: block.ctypes.data)[-1:]
    yield
