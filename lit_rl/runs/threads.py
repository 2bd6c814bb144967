"""How many threads PyTorch gets."""

import os

import torch

_THREADS_AT_IMPORT = torch.get_num_threads()
PARALLEL_PRODUCTS = 2**23
"""Below this many multiplications in a minibatch's largest layer, one thread is faster."""


def chosen_threads(asked: int | None, saved: int | None, is_small: bool) -> int:
    """The first of: `asked`, the user's setting in PyTorch, a continued run's, and one for small work."""
    current = torch.get_num_threads()
    user_chose = current != _THREADS_AT_IMPORT or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(os.environ)
    ours = min(saved, os.cpu_count() or 1) if saved else 1 if is_small else current
    return asked or (current if user_chose else ours)
