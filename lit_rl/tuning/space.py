"""The settings that a search may propose, and the actions in [-1, 1] that stand for them."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from lit_rl_datamodules import InputError, checks

MAX_SETTINGS = 1000


class Range(NamedTuple):
    """Numbers from `low` to `high`, or `choices`. Each integer or choice gets its share of the actions."""

    low: float
    high: float
    log: bool = False
    integer: bool = False
    choices: tuple[Any, ...] = ()

    @classmethod
    def of(cls, name: str, given: Any) -> Self:
        if not isinstance(given, Mapping):
            raise InputError(f"`{name}` must be {{low: ..., high: ...}} or {{choices: [...]}}, not {given!r}.")
        keys = ("choices",) if "choices" in given else ("low", "high", "log", "integer")
        for key in given:
            checks.choice(f"a key of {name}", key, *keys)
        if "choices" in given:
            choices = given["choices"]
            if not (isinstance(choices, list | tuple) and choices and _is_json(choices)):
                raise InputError(f"`{name}.choices` must be a list of JSON values, such as names, not {choices!r}.")
            return cls(0, len(choices) - 1, integer=True, choices=tuple(choices))
        log = checks.choice(f"{name}.log", given.get("log", False), True, False)
        integer = checks.choice(f"{name}.integer", given.get("integer", False), True, False)
        check: Any = checks.count if integer else checks.number
        low = check(f"{name}.low", given.get("low"), -math.inf)
        if log and low <= 0:
            raise InputError(f"`{name}.low` must be above 0 for a logarithmic range, not {low}.")
        return cls(low, check(f"{name}.high", given.get("high"), low), log, integer)

    def value(self, action: float) -> Any:
        """The setting that an action in [-1, 1] stands for."""
        first, last = self._ends()
        place = first + (last - first) * (min(max(action, -1.0), 1.0) + 1) / 2
        number = math.exp(place) if self.log else place
        number = min(max(round(number) if self.integer else float(f"{number:.12g}"), self.low), self.high)
        return self.choices[int(number)] if self.choices else number

    def number(self, name: str, value: Any) -> Any:
        """The value, or a choice's place. One outside the range is refused by the setting's `name`."""
        if self.choices:
            logged = json.loads(json.dumps(self.choices))  # a log gives tuples back as lists
            options = logged if value in logged else self.choices
            value = options.index(checks.choice(name, value, *options))
        check: Any = checks.count if self.integer else checks.number
        return check(name, value, self.low, self.high)

    def action(self, name: str, value: Any) -> float:
        """The inverse of `value`."""
        number, (first, last) = self.number(name, value), self._ends()
        place = math.log(number) if self.log else float(number)
        return 2 * (place - first) / (last - first) - 1 if last > first else 0.0

    def _ends(self) -> tuple[float, float]:
        """What the actions -1 and 1 stand for. Half a step more gives the outer integers their full share."""
        low, high = self.low - self.integer / 2, self.high + self.integer / 2
        return (math.log(low), math.log(high)) if self.log else (low, high)


class SearchSpace:
    """Named ranges, in the order of their names."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping) or not 1 <= len(given) <= MAX_SETTINGS or {*map(type, given)} != {str}:
            raise InputError(f"`space` must map from 1 to {MAX_SETTINGS} names to their ranges, not {given!r}.")
        self.ranges = {name: Range.of(name, given[name]) for name in sorted(given)}

    def settings(self, action: Sequence[float]) -> dict[str, Any]:
        return {name: each.value(float(part)) for (name, each), part in zip(self.ranges.items(), action, strict=True)}

    def action(self, settings: Mapping[str, Any]) -> list[float]:
        if set(settings) != set(self.ranges):
            raise InputError(f"Settings must have just the keys {', '.join(self.ranges)}, not {settings!r}.")
        return [each.action(name, settings[name]) for name, each in self.ranges.items()]


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except TypeError, ValueError:
        return False
    return True
