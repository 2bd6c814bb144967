"""A microgrid's equipment, and what it costs (after Hou et al. 2022, arXiv:2208.00728)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

from lit_rl_datamodules import InputError, checks

HOURS = 24
MAX_GENERATORS = 32
LEAST_OUTPUT = 1e-3
"""In kW, for a generator whose minimum is 0. An output of 0 means that it is off."""


@dataclass(frozen=True)
class Generator:
    """While on it gives from `low` to `high` kW, and costs `a P² + b P + c` an hour. `ramp` is kW in an hour.

    However slow its ramp, it can start at `low` and stop from there.
    """

    a: float
    b: float
    c: float
    low: float
    high: float
    ramp: float

    @classmethod
    def of(cls, given: Mapping[str, float]) -> Self:
        names = [field.name for field in fields(cls)]
        if not isinstance(given, Mapping) or set(given) != set(names):
            raise InputError(f"Each of `generators` needs just the keys {', '.join(names)}, not {given!r}.")
        lows = {"ramp": 1e-3, "high": max(LEAST_OUTPUT, checks.number("a generator's low", given["low"]))}
        unit = cls(*(checks.number(f"a generator's {name}", given[name], lows.get(name, 0)) for name in names))
        return replace(unit, low=max(unit.low, LEAST_OUTPUT))

    @property
    def full_load_price(self) -> float:
        return self.a * self.high + self.b + self.c / self.high


GENERATORS = (
    Generator(0.0034, 3, 30, 10, 150, 100),
    Generator(0.001, 10, 40, 50, 375, 100),
    Generator(0.001, 15, 70, 100, 500, 200),
)


class Grid(NamedTuple):
    """The fields are documented as keywords of `EnergyDispatch`."""

    generators: Sequence[Generator]
    capacity: float
    battery_power: float
    min_charge: float
    max_charge: float
    efficiency: float
    grid_limit: float
    export_share: float
    penalty: float

    def checked_outputs(self, given: Sequence[float]) -> list[float]:
        """The keyword `initial_outputs`."""
        if not isinstance(given, list | tuple) or len(given) != len(self.generators):
            raise InputError(f"`initial_outputs` must list the kW of {len(self.generators)} generators, not {given!r}.")
        pairs = zip(given, self.generators, strict=True)
        return [checks.number("initial_outputs", each, unit.low if each else 0, unit.high) for each, unit in pairs]

    @property
    def merit_order(self) -> list[int]:
        """The generators' places, the cheapest at full load first."""
        return sorted(range(len(self.generators)), key=lambda index: self.generators[index].full_load_price)
