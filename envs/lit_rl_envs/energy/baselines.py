"""The merit-order rule, and the optimum for a day that is known in advance."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules import InputError
from lit_rl_envs.energy.grid import HOURS, Grid
from lit_rl_envs.energy.schedules import Day
from lit_rl_envs.reading import Floats

TANGENTS = 16
"""How many straight lines stand for a generator's quadratic cost."""
SECONDS = 60.0
"""The solver's time limit for one day."""


def merit_order(grid: Grid, net_load: Tensor, price: Tensor, outputs: Tensor, spare: Tensor) -> Tensor:
    """[B, 1 + generators] actions that cover an hour's net load from the cheapest sources first.

    The battery, which can give `spare` kW, comes before the dearest generator. It charges from what the grid refuses.
    """
    units, columns = grid.generators, outputs.unbind(1)
    # A generator cannot fall by more than its ramp, so it must stay on while it gives more than that.
    pairs = zip(units, columns, strict=True)
    least = [torch.where(now > unit.ramp, (now - unit.ramp).clamp(min=unit.low), 0.0) for unit, now in pairs]
    order = sorted(range(len(units)), key=lambda index: units[index].full_load_price)
    need, changes = net_load - sum(least), {}
    for index in order:
        unit, now = units[index], columns[index]
        cheaper = (price <= unit.full_load_price) * grid.grid_limit + (spare if index == order[-1] else 0.0)
        wanted = torch.minimum(least[index] + (need - cheaper).clamp(min=0), (now + unit.ramp).clamp(min=unit.low))
        power = torch.where(wanted > 0, wanted.clamp(unit.low, unit.high), 0.0)
        need = need - (power - least[index])
        changes[index] = torch.where(power > 0, (power - now) / unit.ramp, -1.0)
    battery = (need.clamp(-grid.grid_limit, grid.grid_limit) - need) / (grid.battery_power or 1.0)
    return torch.stack([battery, *(changes[index] for index in range(len(units)))], 1).clamp(-1, 1)


@lru_cache(maxsize=1)  # a day's report and its plot both need it
def optimum(grid: Grid, day: Day) -> tuple[Floats, Floats, float]:
    """The best [24] kW into the battery and [generators, 24] outputs, and a lower bound of their cost.

    A mixed-integer programme, in which tangents stand for each quadratic cost.
    """
    model, power = _Programme(), grid.battery_power
    before = np.eye(HOURS, k=-1)
    charge, discharge, charging = model.add(power), model.add(power), model.add(1, whole=True)
    model.limit({charge: 1, charging: -power}, high=0)
    model.limit({discharge: 1, charging: power}, high=power)
    room = [(share - day.charge) * grid.capacity for share in (grid.min_charge, grid.max_charge)]
    model.limit({charge: np.tri(HOURS) * grid.efficiency, discharge: -np.tri(HOURS) / grid.efficiency}, *room)

    readings = [*zip(day.net_readings.T, day.price_readings.T, strict=True)]
    trades = [_trade(model, grid, net, price, 1 / len(readings)) for net, price in readings]

    supply: dict[int, Any] = {charge: -1, discharge: 1}
    outputs = []
    for unit in grid.generators:
        output, on, square = model.add(unit.high, unit.b), model.add(1, unit.c, True), model.add(np.inf, unit.a)
        model.limit({output: 1, on: -unit.low}, low=0)
        model.limit({output: 1, on: -unit.high}, high=0)
        start = max(0.0, unit.low - unit.ramp)  # a start reaches `low`, even where the ramp does not
        model.limit({output: np.eye(HOURS) - before, on: start * before}, high=unit.ramp + start)
        model.limit({output: np.eye(HOURS) - before}, low=-unit.ramp)
        for point in np.linspace(unit.low, unit.high, TANGENTS):
            model.limit({square: 1, output: -2 * point, on: point**2}, low=0)
        supply[output] = 1
        outputs.append((unit, output, on))
    for trade, (net, _) in zip(trades, readings, strict=True):
        model.limit(supply | trade, net, net)
    values, bound = model.solve()
    found = [values[on].round() * values[output].clip(unit.low, unit.high) for unit, output, on in outputs]
    return values[charge] - values[discharge], np.array(found), bound


def _trade(model: _Programme, grid: Grid, net: Floats, price: Floats, hours: float) -> dict[int, Any]:
    """Add the exchange and the imbalance during one reading of each hour, and return their terms in its balance."""
    # The grid takes all it can before any imbalance counts. That needs flags only at prices where it does not pay.
    odd, limit = (price < 0) | (price > grid.penalty), grid.grid_limit
    most = np.abs(net) + grid.battery_power + sum(unit.high for unit in grid.generators)
    terms: dict[int, Any] = {}
    flags = []
    for sign, share in ((1, 1.0), (-1, grid.export_share)):
        traded, excess = model.add(limit, sign * share * price * hours), model.add(most, grid.penalty * hours)
        active, full = model.add(1, whole=odd), model.add(1, whole=odd)
        model.limit({traded: 1, excess: 1, active: np.diag(-most - limit)}, high=0)
        model.limit({excess: 1, full: np.diag(-most)}, high=0)
        model.limit({traded: 1, full: -limit}, low=0)
        terms |= {traded: sign, excess: sign}
        flags.append(active)
    model.limit(dict.fromkeys(flags, 1), high=1)
    return terms


class _Programme:
    """Variables from 0 upwards and constraints on them, each with one entry for each hour."""

    def __init__(self) -> None:
        self.variables: list[list[Any]] = []
        self.rows: list[tuple[dict[int, Any], Any, Any]] = []

    def add(self, high: Any, cost: Any = 0.0, whole: Any = False) -> int:
        self.variables.append([np.broadcast_to(part, HOURS) for part in (high, cost, whole)])
        return len(self.variables) - 1

    def limit(self, terms: dict[int, Any], low: Any = -np.inf, high: Any = np.inf) -> None:
        """Each factor is a number or a [24, 24] matrix."""
        self.rows.append((terms, np.broadcast_to(low, HOURS), np.broadcast_to(high, HOURS)))

    def solve(self) -> tuple[Floats, float]:
        from scipy import optimize, sparse  # imported here, because that is slow

        high, cost, whole = map(np.concatenate, zip(*self.variables, strict=True))
        terms, lows, highs = zip(*self.rows, strict=True)
        eye, places = np.eye(HOURS), range(len(self.variables))
        blocks = [[sparse.coo_array(np.dot(row[at], eye)) if at in row else None for at in places] for row in terms]
        limits = optimize.LinearConstraint(sparse.block_array(blocks), np.concatenate(lows), np.concatenate(highs))
        bounds, options = optimize.Bounds(0, high), {"time_limit": SECONDS}
        found = optimize.milp(cost, integrality=whole, bounds=bounds, constraints=limits, options=options)
        if not found.success or found.x is None:
            raise InputError(f"The optimum was not found: {found.message}")
        return found.x.reshape(-1, HOURS), float(found.mip_dual_bound or 0.0)
