"""Hyper-parameters that change over a run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lit_rl_datamodules import InputError, checks

ScheduleLike = float | dict[str, Any] | Callable[[float], float]

_KEYS = {
    "constant": {"start"},
    "linear": {"start", "end", "end_fraction"},
    "cosine": {"start", "end", "end_fraction"},
    "step": {"start", "factor", "every"},
}
_SHARES = {"end_fraction": (1e-6, 1.0), "every": (1e-6, 1.0), "warmup": (0.0, 1.0)}


@dataclass(frozen=True)
class Schedule:
    """A value as a function of the share of the run that remains.

    Args:
        kind: `constant`, `linear`, `cosine` or `step`.
        start: The first value.
        end: The last value of `linear` and `cosine`.
        end_fraction: The share of the run after which they reach it.
        factor: What `step` multiplies by.
        every: The share of the run between its multiplications.
        warmup: The share of the run during which the value is scaled up from a tenth.
    """

    kind: str
    start: float
    end: float = 0.0
    end_fraction: float = 1.0
    factor: float = 0.5
    every: float = 0.25
    warmup: float = 0.0

    def __call__(self, progress_remaining: float) -> float:
        done = 1.0 - progress_remaining
        return self._value(done) * (0.1 + 0.9 * done / self.warmup if done < self.warmup else 1.0)

    def _value(self, done: float) -> float:
        if self.kind == "constant":
            return self.start
        if self.kind == "step":
            return self.start * self.factor ** math.floor(done / self.every + 1e-9)
        share = min(done / self.end_fraction, 1.0)
        if self.kind == "cosine":
            share = (1.0 - math.cos(math.pi * share)) / 2
        return self.start * (1.0 - share) + self.end * share


def check_schedule(name: str, given: ScheduleLike) -> ScheduleLike:
    """Return `given` if it stands for a schedule."""
    schedule(name, given)
    return given


def schedule(name: str, given: ScheduleLike) -> Callable[[float], float]:
    """The function of `progress_remaining` that the argument `name` stands for."""
    if callable(given):
        return given
    if not isinstance(given, Mapping):
        return Schedule("constant", checks.number(name, given))
    values = dict(given)
    kind = checks.choice(f"{name}.kind", values.pop("kind", None), *_KEYS)
    for key in values:
        checks.choice(f"a key of {name}", key, *sorted(_KEYS[kind]), "warmup")
    if "start" not in values:
        raise InputError(f"`{name}` needs a `start`.")
    for key, value in values.items():
        values[key] = checks.number(f"{name}.{key}", value, *_SHARES.get(key, (0.0, math.inf)))
    return Schedule(kind, **values)
