"""A day's schedule: its cost, found without the simulator, and its picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_datamodules.tasks.base import Figure
from lit_rl_envs.energy.grid import Grid
from lit_rl_envs.reading import Floats

SLACK = 1e-3
"""By how many kW or kWh a schedule may pass a limit, for rounding's sake."""


@dataclass(frozen=True, eq=False)
class Day:
    """`T` steps of mean kW and prices, and the equipment's state before them."""

    load: Floats
    pv: Floats
    price: Floats
    net_readings: Floats
    """[T, K] The load less the PV. `K` is 1 unless the files are finer than a step can be."""
    price_readings: Floats
    """[T, K]"""
    hours: float
    """Of one step."""
    times: Sequence[str]
    """The T + 1 times on the clock at which steps begin and end."""
    charge_value: float
    """Of a kWh in the battery."""
    charge: float
    """A share of the battery's capacity."""
    outputs: Floats
    """[generators]"""


def _powers(grid: Grid, day: Day, schedule: Mapping[str, Any]) -> tuple[Floats, Floats]:
    battery, outputs = np.array(schedule["battery"], float), np.array(schedule["generators"], float)
    if battery.shape != day.load.shape or outputs.size != len(grid.generators) * len(battery):
        raise InputError(f"A schedule needs {len(day.load)} values for the battery and for each generator.")
    return battery, outputs.reshape(-1, len(battery))


def _balance(grid: Grid, day: Day, battery: Floats, outputs: Floats) -> tuple[Floats, Floats]:
    """[T, K] kW from the grid and of imbalance. The battery and the generators hold their power for a whole step."""
    residual = day.net_readings + (battery - outputs.sum(0))[:, None]
    exchange = residual.clip(-grid.grid_limit, grid.grid_limit)
    return exchange, residual - exchange


def _stored(grid: Grid, day: Day, battery: Floats) -> Floats:
    """[T] The kWh that the battery has gained by the end of each step."""
    return np.where(battery > 0, battery * grid.efficiency, battery / grid.efficiency).cumsum() * day.hours


def unbalanced_kwh(grid: Grid, day: Day, schedule: Mapping[str, Any]) -> float:
    return float(np.abs(_balance(grid, day, *_powers(grid, day, schedule))[1]).mean(1).sum() * day.hours)


def stored_value(grid: Grid, day: Day, schedule: Mapping[str, Any]) -> float:
    """What the battery's content has gained in value over the day."""
    return float(day.charge_value * _stored(grid, day, _powers(grid, day, schedule)[0])[-1])


def settle(grid: Grid, day: Day, battery: Floats, outputs: Floats) -> dict[str, Any]:
    """The whole schedule that [T] kW into the battery and [generators, T] kW of output lead to, in means."""
    exchange, imbalance = _balance(grid, day, battery, outputs)
    parts = {
        "battery": battery,
        "generators": outputs,
        "grid": exchange.mean(1),
        "imbalance": imbalance.mean(1),
        "charge": day.charge + _stored(grid, day, battery) / grid.capacity,
    }
    return {key: (part.round(9 if key == "charge" else 6) + 0.0).tolist() for key, part in parts.items()}


def cost(grid: Grid, day: Day, schedule: Mapping[str, Any]) -> float:
    """Fuel, trade and penalties, less the `stored_value`. Only `battery` and `generators` are read."""
    battery, outputs = _powers(grid, day, schedule)
    _within("The battery's power", battery, -grid.battery_power, grid.battery_power)
    limits = grid.min_charge * grid.capacity, grid.max_charge * grid.capacity
    energy = day.charge * grid.capacity + _stored(grid, day, battery)
    _within("The battery's energy", energy, *limits, 1e-6 * grid.capacity)
    total = 0.0
    for number, (unit, power, start) in enumerate(zip(grid.generators, outputs, day.outputs, strict=True), 1):
        on, before = power != 0, np.append(start, power[:-1])
        _within(f"Generator {number}'s output", power, unit.low * on, unit.high)
        reach = np.where(on & (before != 0), unit.ramp * day.hours, max(unit.ramp * day.hours, unit.low))
        _within(f"Generator {number}'s ramp", power, before - reach, before + reach)
        total += (unit.a * power**2 + unit.b * power + unit.c * on).sum()
    exchange, imbalance = _balance(grid, day, battery, outputs)
    bill = np.where(exchange > 0, 1.0, grid.export_share) * exchange * day.price_readings
    total += (bill + grid.penalty * np.abs(imbalance)).mean(1).sum()
    return float(total * day.hours - stored_value(grid, day, schedule))


def _within(what: str, values: Floats, low: Any, high: Any, slack: float = 0.0) -> None:
    if not (inside := (values >= low - SLACK - slack) & (values <= high + SLACK + slack)).all():
        raise InputError(f"{what} is out of range in step {inside.argmin()}.")


def rows(day: Day, schedules: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A row for each step, with the columns of each schedule after its prefix."""
    columns = {"start": day.times[:-1], "end": day.times[1:]}
    columns |= {"load": day.load.tolist(), "pv": day.pv.tolist(), "price": day.price.tolist()}
    for prefix, schedule in schedules.items():
        columns |= {f"{prefix}generator_{number}": each for number, each in enumerate(schedule["generators"], 1)}
        columns |= {prefix + key: schedule[key] for key in ("battery", "grid", "imbalance", "charge")}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def draw(grid: Grid, day: Day, schedules: Mapping[str, Any], figure: Figure) -> None:
    """Draw each schedule under its name. Supplies are stacked above the axis, and uses other than the load below it."""
    figure.set_size_inches(13, 5.5)
    edges = np.arange(len(day.times))
    ticks = edges[:: round(3 / day.hours)]
    for axes, (name, schedule) in zip(figure.subplots(1, len(schedules), sharey=True), schedules.items(), strict=True):
        parts = {"PV": (day.pv, "gold")}
        for number, output in enumerate(schedule["generators"]):
            parts[f"generator {number + 1}"] = np.array(output), f"C{(0, 9, 4, 5, 6, 1, 8)[number % 7]}"
        for key, sign, colour in (("grid", 1, "darkgrey"), ("battery", -1, "C2"), ("imbalance", 1, "red")):
            parts[key] = sign * np.array(schedule[key]), colour
        above, below = np.zeros(len(day.load)), np.zeros(len(day.load))
        for label, (power, colour) in parts.items():
            bottom = np.where(power < 0, below, above)
            axes.bar(edges[:-1], power, 0.9 if day.hours == 1 else 1, bottom, align="edge", color=colour, label=label)
            above, below = above + power.clip(0), below + power.clip(None, 0)
        axes.stairs(day.load, edges, baseline=None, color="black", linewidth=1.5, label="load")
        axes.use_sticky_edges = False
        axes.set(title=f"{name}: {cost(grid, day, schedule):,.6g}", xlabel="time", xlim=(0, edges[-1]))
        axes.set_xticks(ticks, [day.times[tick][-5:] for tick in ticks.tolist()])
    figure.axes[0].set_ylabel("kW (below 0: export, charging, surplus)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
