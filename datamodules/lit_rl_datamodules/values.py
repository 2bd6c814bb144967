"""Tests for observation values that no network can read."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl_datamodules.spaces import Space, categories, is_float, leaves


class ValueCheck(NamedTuple):
    field: int
    """The leaf's position in `leaves(space)`."""
    problem: str
    passes: Callable[[Any], Any]
    """Whether all elements of a NumPy array or a tensor are good."""


def value_checks(space: Space) -> list[ValueCheck]:
    """One check for each leaf of floats or of categories."""
    found = []
    for field, leaf in enumerate(leaves(space)):
        if is_float(leaf.space):
            found.append(ValueCheck(field, f"{leaf.name} holds NaN or infinity", is_finite))
        elif isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
            sizes, starts = (np.reshape(part, leaf.shape) for part in categories(leaf.space))
            passes = partial(_inside, starts, starts + sizes)
            found.append(ValueCheck(field, f"{leaf.name} is outside {leaf.space}", passes))
    return found


def has_fractions(array: Any) -> bool:
    """Whether storing a NumPy array or a tensor as integers would round it."""
    floats = array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"
    return bool(floats and (array % 1).any())


def is_finite(array: Any) -> Any:
    if isinstance(array, Tensor):
        return array.isfinite().all()
    return b"\0" not in np.isfinite(array).tobytes()  # several times as fast as `all` on a small array


def _inside(low: Any, high: Any, array: Any) -> Any:
    if isinstance(array, Tensor):
        low, high = (torch.as_tensor(bound, device=array.device) for bound in (low, high))
    return ((array >= low) & (array < high)).all()
