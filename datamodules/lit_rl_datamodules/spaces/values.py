"""Tests for observation values that no network can read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl_datamodules.spaces import Leaf, Space, categories, is_float, leaves
from lit_rl_datamodules.spaces.conversion import BadValue


class ValueCheck(NamedTuple):
    field: int
    """The leaf's position in `leaves(space)`."""
    problem: str
    passes: Callable[[Any], Any]
    """Whether all elements of a NumPy array or a tensor are good."""


def value_checks(space: Space, kind: str = "observation") -> list[ValueCheck]:
    """One check for each leaf of floats or of categories."""
    found = []
    for field, leaf in enumerate(leaves(space, kind=kind)):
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


def changed_fields(pairs: dict[int, tuple[Tensor, Tensor]]) -> tuple[Tensor, ...]:
    """Which field storing has changed in each row. This may be compiled, so `check_unchanged` raises the error.

    Args:
        pairs: The [N, ...] values given and stored, by a leaf's position. That after the last leaf is `terminated`.

    Returns:
        [N] positions plus 1, and 0 where nothing has changed. Or no tensor, if the types rule out any change.
    """
    codes: Tensor | None = None
    for field, (given, stored) in pairs.items():
        widened = stored.dtype == torch.int64 and not given.is_floating_point()
        if not (stored.is_floating_point() or given.dtype in (stored.dtype, torch.bool) or widened):
            changed = (given != stored).reshape(given.shape[0], -1).any(1)
            codes = torch.where(changed, field + 1, 0 if codes is None else codes)
    return () if codes is None else (codes,)


def check_unchanged(leaves: Sequence[Leaf], changed: Sequence[Tensor]) -> None:
    """Raise for the first row in which `changed_fields` has found something."""
    for codes in changed:
        if codes.any():
            row = int(codes.nonzero()[0])
            if (field := int(codes[row]) - 1) == len(leaves):
                raise BadValue("terminated is neither true nor false").at(row)
            leaf = leaves[field]
            raise BadValue(f"{leaf.name} holds a value that is not a whole number that fits {leaf.space}").at(row)


def is_finite(array: Any) -> Any:
    if isinstance(array, Tensor):
        return array.isfinite().all()
    return b"\0" not in np.isfinite(array).tobytes()  # several times as fast as `all` on a small array


def _inside(low: Any, high: Any, array: Any) -> Any:
    if isinstance(array, Tensor):
        low, high = (torch.as_tensor(bound, device=array.device) for bound in (low, high))
    return ((array >= low) & (array < high)).all()
