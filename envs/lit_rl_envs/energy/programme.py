"""The cheapest dispatch for some known steps, as a mixed-integer programme. Tangents stand for quadratic costs."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules import InputError
from lit_rl_envs.energy.grid import Grid
from lit_rl_envs.reading import Floats

TANGENTS = 6
"""How many straight lines stand for a generator's quadratic cost."""
NODES = 300
"""The solver's limit on branches, which unlike one on time gives the same schedule on each run."""
GAP = 1e-4

type Columns = NDArray[np.int64]
"""A variable's place in the programme for each step."""


class Outlook(NamedTuple):
    """`T` steps, and the equipment's state before them."""

    hours: Floats
    net: Floats
    price: Floats
    """These two are [T, K], with `K` readings in a step."""
    charge: float
    outputs: Floats
    charge_value: float
    """Of a kWh that is in the battery after the last step."""


def cheapest(grid: Grid, ahead: Outlook, exact_steps: int | None = None) -> tuple[Floats, Floats, float]:
    """The [T] kW into the battery, the [generators, T] outputs, and a lower bound of their cost.

    After the first `exact_steps` a generator may be partly on, which is far quicker to solve.
    """
    model, power, hours = _Programme(len(ahead.hours)), grid.battery_power, ahead.hours
    is_exact = np.arange(len(hours)) < (exact_steps or len(hours))
    is_first = np.arange(len(hours)) == 0
    gain, loss = hours * grid.efficiency, hours / grid.efficiency
    charge, discharge = model.add(power, -ahead.charge_value * gain), model.add(power, ahead.charge_value * loss)
    charging = model.add(1, whole=is_exact)
    model.limit([(charge, 1), (charging, -power)], high=0)
    model.limit([(discharge, 1), (charging, power)], high=power)
    # Rounding may have left the charge a hair outside its range.
    stored, room = model.add((grid.max_charge - grid.min_charge) * grid.capacity), grid.max_charge - grid.min_charge
    first = is_first * np.clip(ahead.charge - grid.min_charge, 0, room) * grid.capacity
    model.limit([(stored, 1), _before(stored, -1), (charge, -gain), (discharge, loss)], first, first)

    supply, outputs = [(charge, -1), (discharge, 1)], []
    for unit, start in zip(grid.generators, ahead.outputs, strict=True):
        output, on = model.add(unit.high, unit.b * hours), model.add(1, unit.c * hours, is_exact)
        # A longer step of a rolling horizon must have its output from its start.
        square, reach = model.add(np.inf, unit.a * hours), unit.ramp * np.append(hours[0], hours[:-1])
        model.limit([(output, 1), (on, -unit.low)], low=0)
        model.limit([(output, 1), (on, -unit.high)], high=0)
        jump = np.maximum(0.0, unit.low - reach)  # a start reaches `low` and a stop leaves it, whatever the ramp
        rise = reach + jump + is_first * (start - jump * (start > 0))
        model.limit([(output, 1), _before(output, -1), _before(on, jump)], high=rise)
        model.limit([(output, 1), _before(output, -1), (on, -jump)], low=is_first * start - reach - jump)
        for point in np.linspace(unit.low, unit.high, TANGENTS if unit.a else 0):
            model.limit([(square, 1), (output, -2 * point), (on, point**2)], low=0)
        supply.append((output, 1))
        outputs.append((unit, output, on))
    for net, price in zip(ahead.net.T, ahead.price.T, strict=True):
        model.limit([*supply, *_trade(model, grid, net, price, hours / ahead.net.shape[1], is_exact)], net, net)
    values, bound = model.solve()
    found = [values[on].round() * values[output].clip(unit.low, unit.high) for unit, output, on in outputs]
    return values[charge] - values[discharge], np.reshape(found, (-1, len(hours))), bound


def _before(columns: Columns, factor: Any) -> tuple[Columns, Floats]:
    """The term of a variable's value in the step before. The first step has none."""
    return np.roll(columns, 1), factor * (np.arange(len(columns)) > 0)


def _trade(model: _Programme, grid: Grid, net: Floats, price: Floats, hours: Floats, is_exact: Any) -> list[Any]:
    """Add the exchange and the imbalance during one reading of each step, and return their terms in its balance."""
    # The grid takes all it can before any imbalance counts. That needs flags only at prices where it does not pay.
    odd, limit = (price < 0) | (price > grid.penalty), grid.grid_limit
    most = np.abs(net) + grid.battery_power + sum(unit.high for unit in grid.generators)
    terms, flags = [], []
    for sign, share in ((1, 1.0), (-1, grid.export_share)):
        traded = model.add(np.minimum(limit, most), sign * share * price * hours)
        excess = model.add(most, grid.penalty * hours)
        if odd.any():
            active, full = model.add(1, whole=odd & is_exact), model.add(1, whole=odd & is_exact)
            model.limit([(traded, 1), (excess, 1), (active, -2 * most)], high=0)
            model.limit([(excess, 1), (full, -most)], high=0)
            model.limit([(traded, 1), (full, -np.minimum(limit, most))], low=0)
            flags.append((active, 1))
        terms += [(traded, sign), (excess, sign)]
    if flags:
        model.limit(flags, high=1)
    return terms


@contextmanager
def _silenced() -> Iterator[None]:
    """HiGHS prints a stray line from C++ at times, which would land among the JSON of `solve`."""
    with Path(os.devnull).open("wb") as nowhere:
        saved = os.dup(1)
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            if os.name == "posix":  # C keeps what it prints to a pipe in a buffer of its own
                ctypes.CDLL(None).fflush(None)
            os.dup2(saved, 1)
            os.close(saved)


class _Programme:
    """Variables from 0 upwards and constraints on them, each with one entry for each step."""

    def __init__(self, steps: int) -> None:
        self._steps, self._ones = np.arange(steps), np.ones(steps)
        self._variables: list[Any] = []
        self._limits: list[Any] = []
        self._entries: list[Any] = []

    def add(self, high: Any, cost: Any = 0.0, whole: Any = False) -> Columns:
        self._variables.append([part * self._ones for part in (high, cost, whole)])
        return self._steps + len(self._steps) * (len(self._variables) - 1)

    def limit(self, terms: list[tuple[Columns, Any]], low: Any = -np.inf, high: Any = np.inf) -> None:
        rows = self._steps + len(self._steps) * len(self._limits)
        self._entries += [(factor * self._ones, rows, columns) for columns, factor in terms]
        self._limits.append((low * self._ones, high * self._ones))

    def solve(self) -> tuple[Floats, float]:
        from scipy import optimize, sparse  # imported here, because that is slow

        high, cost, whole = map(np.concatenate, zip(*self._variables, strict=True))
        factors, rows, columns = map(np.concatenate, zip(*self._entries, strict=True))
        lows, highs = map(np.concatenate, zip(*self._limits, strict=True))
        limits = optimize.LinearConstraint(
            sparse.csc_array((factors, (rows, columns)), (len(lows), len(cost))), lows, highs
        )
        options = {"node_limit": NODES, "mip_rel_gap": GAP}
        with _silenced():
            found = optimize.milp(
                cost, integrality=whole, bounds=optimize.Bounds(0, high), constraints=limits, options=options
            )
        if found.x is None:
            raise InputError(f"No schedule was found: {found.message}")
        return found.x, float(found.mip_dual_bound or found.fun)
