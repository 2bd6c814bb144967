"""Hyper-parameters that change over a run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lit_rl.runs.learner import Budget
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


def check_share(name: str, given: ScheduleLike) -> ScheduleLike:
    """The same for one that begins and ends between 0 and 1."""
    if not (callable(given) or isinstance(given, Mapping)):
        return checks.number(name, given, high=1)
    for remaining in (1.0, 0.0):
        checks.number(name, schedule(name, given)(remaining), high=1)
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


class Schedules(dict[str, Callable[[float], float]]):
    """A model's schedules by name, each a function of the share of the run that remains, and their present values."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        """What each function returned last."""
        self.tensors: dict[str, Tensor] = {}
        """The values that losses read. A change to a tensor, unlike one to a float, causes no recompilation."""

    def put(self, name: str, given: ScheduleLike) -> None:
        """Add or replace one. The next `apply` writes it, even if a callback had taken over the old value."""
        self[name] = schedule(name, given)
        self.latest.pop(name, None)

    def start(self, like: Tensor) -> None:
        """Make the tensors of a new run."""
        self.latest.clear()
        self.tensors.update({name: like.new_zeros(()) for name in self})

    def apply(self, budget: Budget, optimizers: Sequence[Optimizer]) -> None:
        """Set each tensor, and the rate of each optimiser group that names a schedule, to its value at this point."""
        remaining = max(0.0, 1.0 - budget.spent / budget.total)
        for name, function in self.items():
            # Only a changed value is written, so a callback can take over a constant one.
            if (value := function(remaining)) != self.latest.get(name):
                self.latest[name] = value = checks.number(name, value)
                self.tensors[name].fill_(value)
                for group in (group for optimizer in optimizers for group in optimizer.param_groups):
                    if group.get("schedule") == name:
                        group["lr"] = value

    def state_dict(self) -> dict[str, tuple[float, float]]:
        """For each schedule, its latest value and the value in use."""
        return {name: (value, float(self.tensors[name])) for name, value in self.latest.items()}

    def load_state_dict(self, state: Mapping[str, tuple[float, float]]) -> None:
        for name in state.keys() & self.keys():
            self.latest[name] = state[name][0]
            self.tensors[name].fill_(state[name][1])
