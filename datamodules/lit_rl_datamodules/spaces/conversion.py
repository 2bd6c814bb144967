"""From what an environment returns to numbers, with nothing changed on the way.

This also runs in the processes of a user's `AsyncVectorEnv`, which must not have to import PyTorch.
"""

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from lit_rl_datamodules.checks import InputError

_PLAIN_NUMBERS, _PLAIN_FLAGS = (int, float, np.floating, np.integer), (bool, np.bool_)


class BadValue(InputError):
    """A value that cannot be used as it is. If an environment gave it, the collector adds its name and the step."""

    row = 0
    at_reset = False

    def at(self, row: int, reset: bool = False) -> BadValue:
        """Note which environment gave the value, and whether from a reset."""
        self.row, self.at_reset = row, self.at_reset or reset
        return self


def parts_of(space: spaces.Dict | spaces.Tuple[Any]) -> dict[Any, spaces.Space[Any]]:
    """The spaces inside, by key or index."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else dict(enumerate(space))


def as_array(value: Any, field: str) -> NDArray[Any]:
    """Real numbers in any form, as an array on the host."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if hasattr(value, "is_floating_point"):  # a tensor, whose floats may be of a type that NumPy lacks
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    try:  # `contextlib.suppress` would take as long as the conversion itself
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
        if array.dtype.kind == "O" and all(isinstance(item, Real | Decimal | np.bool_) for item in array.flat):
            return array.astype(np.float64)
    except ValueError, TypeError, OverflowError:
        pass
    raise BadValue(f"{field} is {reprlib.repr(value)}, which is not a real number or an array of them")


def storable(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], field: str) -> NDArray[Any]:
    """`value` as an array that storing would neither broadcast, truncate nor wrap around. Floats may be rounded."""
    array = as_array(value, field)
    if array.shape != shape:
        if array.size != 1 or math.prod(shape) != 1:
            raise BadValue(f"{field} has shape {array.shape}, not {shape}")
        array = array.reshape(shape)
    if array.dtype is dtype or dtype.kind == "f" or np.can_cast(array.dtype, dtype):
        return array
    with np.errstate(invalid="ignore"):
        stored = array.astype(dtype)
    if (changed := stored != array).any():
        place = tuple(np.argwhere(changed)[0])
        kind = "true or false" if dtype.kind == "b" else f"a whole number that fits {dtype}"
        error = BadValue(f"{field} holds {array[place]}, which is not {kind}")
        raise error.at(int(place[0]) if place else 0)
    return stored


def as_reward(value: Any) -> float:
    if isinstance(value, _PLAIN_NUMBERS):
        return float(value)
    return float(storable(value, (), np.dtype(np.float64), "reward"))


def as_flag(value: Any, field: str) -> bool:
    return bool(value if isinstance(value, _PLAIN_FLAGS) else storable(value, (), np.dtype(bool), field))


def as_info(info: Any) -> Mapping[Any, Any]:
    if type(info) is not dict and not isinstance(info, Mapping):
        raise BadValue(f"info is {reprlib.repr(info)}, not a dict")
    return info


def numeric(info: Mapping[Any, Any]) -> dict[str, float]:
    """The single numbers and flags in an `info`, whatever their form."""
    found = {}
    for key, value in info.items():
        if isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        if isinstance(value, Real | Decimal) or (hasattr(value, "shape") and set(value.shape or ()) <= {1}):
            with suppress(BadValue, OverflowError):
                found[str(key)] = as_reward(value)
    return found
