"""Argument checks whose errors name the argument."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np

Count = int | float
"""A whole number, which may be written as `1e6`. An argument's alias is no `type` statement, which `--help` would not
spell out."""

MAX_COUNT = 2**62
"""Counters are 64-bit integers."""


class InputError(ValueError):
    """An argument, environment or file cannot be used. The message gives the cause."""


def number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Return `value` as a finite float between `low` and `high`."""
    too_large = isinstance(value, int) and value.bit_length() > 1000  # to become a float
    if too_large or isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"`{name}` must be a finite number, not {value!r}.")
    if not low <= float(value) <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InputError(f"`{name}` must be {bounds}, not {value!r}.")
    return float(value)


def count(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """Return `value` as an integer between `low` and `high`."""
    checked = number(name, value, low, high)
    if not checked.is_integer():
        raise InputError(f"`{name}` must be a whole number, not {value!r}.")
    if checked > MAX_COUNT and high == math.inf:
        raise InputError(f"`{name}` must be at most {MAX_COUNT:g}, not {value!r}.")
    return int(checked)


def optional_count(name: str, value: object, low: int = 1, high: float = math.inf) -> int | None:
    return None if value is None else count(name, value, low, high)


def flag(name: str, value: object) -> bool:
    """Return `value` as a Boolean. Text is refused, since "false" would count as true."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise InputError(f"`{name}` must be True or False, not {value!r}.")
    return bool(value)


def choice[T](name: str, value: T, *options: object) -> T:
    """Return `value` if it is one of `options`."""
    if value not in options:
        raise InputError(f"`{name}` must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def keyword_sets(name: str, value: object) -> list[dict[str, object]] | None:
    """Return `value` as a list of dicts, or None."""
    if value is None:
        return None
    if not isinstance(value, list | tuple) or not all(isinstance(each, Mapping) for each in value):
        raise InputError(f"`{name}` must be a list of dicts of keywords, not {value!r}.")
    return [*map(dict, value)]


def limit(name: str, value: object) -> float | None:
    """Return `value` as a positive float, or None for no limit."""
    if value is None or value == math.inf:
        return None
    if number(name, value) == 0:
        raise InputError(f"`{name}` must be above 0. Use None (null in YAML) for no limit.")
    return number(name, value)
