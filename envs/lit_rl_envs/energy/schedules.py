"""A day's schedule: its cost, found without the simulator, and its picture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_datamodules.tasks.base import Figure
from lit_rl_envs.energy.grid import HOURS, Grid
from lit_rl_envs.reading import Floats

SLACK = 1e-3
"""By how many kW or kWh a schedule may pass a limit, for rounding's sake."""


@dataclass(frozen=True, eq=False)
class Day:
    """[24] mean kW and prices, and the battery's charge at midnight as a share of its capacity."""

    load: Floats
    pv: Floats
    price: Floats
    charge: float
    net_readings: Floats
    """[24, K] The load less the PV, at the files' own resolution."""
    price_readings: Floats
    """[24, K]"""

    @classmethod
    def of(cls, readings: Mapping[str, Floats], charge: float) -> Self:
        """From [24 K] readings of each series."""
        load, pv, price = (readings[name].reshape(HOURS, -1) for name in ("load", "pv", "price"))
        return cls(load.mean(1), pv.mean(1), price.mean(1), charge, load - pv, price)


def balance(grid: Grid, day: Day, schedule: Mapping[str, Any]) -> tuple[Floats, Floats]:
    """[24, K] kW from the grid and of imbalance. The battery and the generators hold their power for a whole hour."""
    residual = day.net_readings + (np.array(schedule["battery"]) - np.sum(schedule["generators"], 0))[:, None]
    exchange = residual.clip(-grid.grid_limit, grid.grid_limit)
    return exchange, residual - exchange


def unbalanced_kwh(grid: Grid, day: Day, schedule: Mapping[str, Any]) -> float:
    return float(np.abs(balance(grid, day, schedule)[1]).mean(1).sum())


def settle(grid: Grid, day: Day, battery: Floats, outputs: Floats) -> dict[str, Any]:
    """The whole schedule that [24] kW into the battery and [generators, 24] kW of output lead to, as hourly means."""
    exchange, imbalance = balance(grid, day, {"battery": battery, "generators": outputs})
    stored = np.where(battery > 0, battery * grid.efficiency, battery / grid.efficiency).cumsum()
    parts = {
        "battery": battery,
        "generators": outputs,
        "grid": exchange.mean(1),
        "imbalance": imbalance.mean(1),
        "charge": day.charge + stored / grid.capacity,
    }
    return {key: (part.round(6) + 0.0).tolist() for key, part in parts.items()}


def cost(grid: Grid, day: Day, schedule: Mapping[str, Any]) -> float:
    """Only `battery` and `generators` are read."""
    battery, outputs = np.array(schedule["battery"], float), np.array(schedule["generators"], float)
    if battery.shape != (HOURS,) or outputs.shape != (len(grid.generators), HOURS):
        raise InputError(f"A schedule needs {HOURS} values for the battery and for each generator.")
    charge = np.array(settle(grid, day, battery, outputs)["charge"])
    _within("The battery's power", battery, -grid.battery_power, grid.battery_power)
    limits = grid.min_charge * grid.capacity, grid.max_charge * grid.capacity
    _within("The battery's energy", charge * grid.capacity, *limits, 1e-6 * grid.capacity)
    total = 0.0
    for number, (unit, power) in enumerate(zip(grid.generators, outputs, strict=True), 1):
        on, before = power != 0, np.append(0.0, power[:-1])
        _within(f"Generator {number}'s output", power, unit.low * on, unit.high)
        _within(f"Generator {number}'s ramp", power, before - unit.ramp, np.maximum(before + unit.ramp, unit.low))
        total += (unit.a * power**2 + unit.b * power + unit.c * on).sum()
    exchange = balance(grid, day, schedule)[0]
    bill = (np.where(exchange > 0, 1.0, grid.export_share) * exchange * day.price_readings).mean(1).sum()
    return float(total + bill + grid.penalty * unbalanced_kwh(grid, day, schedule))


def _within(what: str, values: Floats, low: Any, high: Any, slack: float = 0.0) -> None:
    if not (inside := (values >= low - SLACK - slack) & (values <= high + SLACK + slack)).all():
        raise InputError(f"{what} is out of range in hour {inside.argmin()}.")


def draw(grid: Grid, day: Day, schedules: Mapping[str, Any], figure: Figure) -> None:
    """Draw each schedule under its name. Supplies are stacked above the axis, and uses other than the load below it."""
    figure.set_size_inches(13, 5.5)
    for axes, (name, schedule) in zip(figure.subplots(1, len(schedules), sharey=True), schedules.items(), strict=True):
        parts = {"PV": (day.pv, "gold")}
        for number, output in enumerate(schedule["generators"]):
            parts[f"generator {number + 1}"] = np.array(output), f"C{(0, 9, 4, 5, 6, 1, 8)[number % 7]}"
        for key, sign, colour in (("grid", 1, "darkgrey"), ("battery", -1, "C2"), ("imbalance", 1, "red")):
            parts[key] = sign * np.array(schedule[key]), colour
        above, below, edges = np.zeros(HOURS), np.zeros(HOURS), np.arange(HOURS + 1)
        for label, (power, colour) in parts.items():
            bottom = np.where(power < 0, below, above)
            axes.bar(edges[:-1], power, 0.9, bottom, align="edge", color=colour, label=label)
            above, below = above + power.clip(0), below + power.clip(None, 0)
        axes.stairs(day.load, edges, baseline=None, color="black", linewidth=1.5, label="load")
        axes.use_sticky_edges = False
        axes.set(title=f"{name}: {cost(grid, day, schedule):,.0f}", xlabel="hour", xlim=(0, HOURS), xticks=edges[::3])
    figure.axes[0].set_ylabel("kW (below 0: export, charging, surplus)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
