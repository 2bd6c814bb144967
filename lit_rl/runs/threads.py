"""How many threads PyTorch gets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_THREADS_AT_IMPORT = torch.get_num_threads()
PARALLEL_PRODUCTS = 2**23
"""Below this many multiplications in a minibatch's largest layer, one thread is faster."""


@contextmanager
def chosen_threads(asked: int | None, saved: int | None, is_small: bool) -> Iterator[None]:
    """Use the first of: `asked`, the user's setting in PyTorch, a continued run's, and one for small work."""
    current = torch.get_num_threads()
    user_chose = current != _THREADS_AT_IMPORT or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(os.environ)
    ours = min(saved, os.cpu_count() or 1) if saved else 1 if is_small else current
    wanted = asked or (current if user_chose else ours)
    if wanted != current:
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        if wanted != current:
            torch.set_num_threads(current)
