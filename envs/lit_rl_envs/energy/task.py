"""A microgrid's day as decisions for each hour, half hour or quarter of an hour."""

import copy
import math
import statistics
import zoneinfo
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl_datamodules import InputError, Problem, TensorTask, checks
from lit_rl_datamodules.tasks.base import Batch, Figure, Rule
from lit_rl_envs.energy import baselines, dispatch, schedules
from lit_rl_envs.energy.csv_format import NAMES, Format
from lit_rl_envs.energy.days import Calendar
from lit_rl_envs.energy.grid import GENERATORS, HOURS, MAX_GENERATORS, Generator, Grid
from lit_rl_envs.energy.schedules import Day
from lit_rl_envs.energy.units import unit_of
from lit_rl_envs.plane import features, pick, states_along
from lit_rl_envs.reading import Floats

REWARD_UNIT = 1000.0
WARM_STARTS = 0.7
"""The share of generated days that begin with generators running."""


class EnergyDispatch(TensorTask):
    """Meet a load with PV, generators, a battery and the grid. A reward is minus a step's cost, over 1,000.

    An action is the battery's power (positive charges) and each generator's change, as shares of their limits.
    Where the grid could not take up the rest, it is corrected as far as the equipment allows.

    Args:
        series: CSV files with any of the three series, in columns whose names say which.
        load: A CSV file of the load alone. Without `series`, one that has no file is generated.
        pv: A CSV file of the PV's power alone.
        price: A CSV file of the prices alone.
        load_scale: What turns the load into kW (or kWh, for `readings` of energy). By default a header's unit decides.
        pv_scale: What turns the PV's power into kW. 0 stands for no PV.
        price_scale: What turns prices into the generators' currency for a kWh.
        units: For `load`, `pv` and `price`, the unit that its scale is for and that a header without one has, such as
            "MW" or "EUR/MWh". By default that of the training files. A column in another unit is converted to it.
        price_floor: Lower prices are raised to this, after scaling.
        columns: The header of each of `time`, `load`, `pv` and `price` whose name does not tell.
        ignore_columns: Headers of columns to go without. Any other unknown column is refused.
        readings: Whether values finer than hourly are power or energy. By default a unit says so, or else power.
        stamps: Whether a time marks the start or the end of its reading.
        timezone: Where the site is, such as "Europe/Berlin". Times with a UTC offset are converted to it.
        day_first: Whether 01/02/2024 is in February. Needed only where a file does not show it.
        decimal: The decimal mark. Needed only where a file does not show it.
        fill_in: Generate a series that `series` lacks. When solving, take one that the files lack as training did.
        days: "auto" trains on days 1 to 19 of each month, and evaluates on the rest.
        horizon: For how many coming hours the observation has prices and a forecast of the net load.
        forecast_error: The forecast's deviation, as a share of the load and of the PV.
        generators: For each, `a`, `b`, `c`, `low`, `high` and `ramp`. By default three, of 150, 375 and 500 kW.
        capacity: The battery's kWh.
        battery_power: The kW at which it can charge or discharge.
        min_charge: The least share of its capacity that it holds.
        max_charge: The largest share of its capacity that it holds.
        initial_charge: The share when a day begins. By default random, and when solving midway for the first day.
        initial_outputs: Each generator's kW when a day begins. By default random, and when solving 0 for the first day.
        charge_value: What a kWh in the battery is worth when a day ends. By default the day's mean price.
        efficiency: The share of the energy that is kept in charging, and again in discharging.
        grid_limit: The kW that can be bought or sold.
        export_share: The share of the price that exports earn.
        penalty: The cost of a kWh that is short or left over.
    """

    generator_keywords = ("days",)
    is_causal = True

    def __init__(
        self,
        series: str | Path | Sequence[str | Path] = (),
        *,
        load: str | Path | None = None,
        pv: str | Path | None = None,
        price: str | Path | None = None,
        load_scale: float | None = None,
        pv_scale: float | None = None,
        price_scale: float | None = None,
        units: dict[str, str] | None = None,
        price_floor: float | None = None,
        columns: dict[str, str] | None = None,
        ignore_columns: str | Sequence[str] = (),
        readings: Literal["power", "energy"] | None = None,
        stamps: Literal["start", "end"] = "start",
        timezone: str | None = None,
        day_first: bool | None = None,
        decimal: Literal[".", ","] | None = None,
        fill_in: bool = False,
        days: Literal["auto", "training", "evaluation", "all"] = "auto",
        horizon: checks.Count = 0,
        forecast_error: float = 0.05,
        generators: Sequence[dict[str, float]] | None = None,
        capacity: float = 500.0,
        battery_power: float = 100.0,
        min_charge: float = 0.2,
        max_charge: float = 0.8,
        initial_charge: float | None = None,
        initial_outputs: Sequence[float] | None = None,
        charge_value: float | None = None,
        efficiency: float = 0.9,
        grid_limit: float = 100.0,
        export_share: float = 0.5,
        penalty: float = 50.0,
    ) -> None:
        scales = {"load": load_scale, "pv": pv_scale, "price": price_scale}
        if timezone is not None and timezone not in zoneinfo.available_timezones():
            raise InputError(f"`timezone` must be a name such as 'Europe/Berlin', not {timezone!r}.")
        for name, unit in (units or {}).items():
            if not unit_of(checks.choice("a key of units", name, *NAMES), str(unit)):
                raise InputError(f"`units` must be such as kW, MWh or EUR/MWh, not {unit!r}.")
        columns = columns or {}
        form = Format(
            {name: scale and checks.number(f"{name}_scale", scale, -math.inf) for name, scale in scales.items()},
            dict(units or {}),
            price_floor and checks.number("price_floor", price_floor, -math.inf),
            {checks.choice("a key of columns", key, "time", *NAMES): str(columns[key]) for key in columns},
            [*map(str, [ignore_columns] if isinstance(ignore_columns, str) else ignore_columns)],
            checks.choice("readings", readings, None, "power", "energy"),
            checks.choice("stamps", stamps, "start", "end"),
            timezone,
            checks.choice("day_first", day_first, None, True, False),
            checks.choice("decimal", decimal, None, ".", ","),
        )
        shared = [(path, None) for path in ([series] if isinstance(series, str | Path) else series)]
        own = zip((load, pv, price), NAMES, strict=True)
        self.calendar = Calendar([(Path(path), name) for path, name in (*shared, *own) if path], form, fill_in)
        self.days = checks.choice("days", days, "auto", "training", "evaluation", "all")
        self.horizon = checks.count("horizon", horizon, 0, HOURS - 1)
        self.forecast_error = checks.number("forecast_error", forecast_error)
        plants = GENERATORS if generators is None else tuple(map(Generator.of, generators))
        checks.count("the number of generators", len(plants), 0, high=MAX_GENERATORS)
        self.grid = Grid(
            plants,
            checks.number("capacity", capacity, 1e-3),
            checks.number("battery_power", battery_power),
            checks.number("min_charge", min_charge, high=1),
            checks.number("max_charge", max_charge, min_charge, 1),
            checks.number("efficiency", efficiency, 1e-3, 1),
            checks.number("grid_limit", grid_limit),
            checks.number("export_share", export_share, high=1),
            checks.number("penalty", penalty),
        )
        if initial_charge is not None:
            checks.number("initial_charge", initial_charge, min_charge, max_charge)
        self.charges = (min_charge, max_charge) if initial_charge is None else (initial_charge, initial_charge)
        self.initial_outputs = None if initial_outputs is None else self.grid.checked_outputs(initial_outputs)
        self.charge_value = None if charge_value is None else checks.number("charge_value", charge_value)
        self.action_space = spaces.Box(-1, 1, (1 + len(plants),), np.float32)
        self.observation_space = features(7 + 2 * len(plants) + 2 * self.horizon)

    def held_out(self) -> Self:
        other = copy.copy(self)
        other.days = "evaluation" if self.days == "auto" else self.days
        return other

    def notes(self) -> dict[str, Any]:
        """Each series' scale, and the header whose unit it was chosen for. That is empty where it is not known."""
        headers, scales = self.calendar.references(), self.calendar.form.scales
        return {name: {"header": headers.get(name, ""), "scale": scales[name]} for name in NAMES}

    def recall(self, notes: dict[str, Any]) -> None:
        """A scale that has been changed since training is meant for the new files."""
        scales = self.calendar.form.scales
        kept = {name: notes[name]["header"] for name in NAMES if name in notes and notes[name]["scale"] == scales[name]}
        recalled = {name: header for name, header in kept.items() if header or scales[name]}
        self.calendar = replace(self.calendar, recalled=recalled)

    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        dates = rng.choice(self.calendar.dates("training" if self.days == "auto" else self.days), count)
        readings, hours = self.calendar.values(dates, rng)
        instance = self._instance(readings, hours, rng.uniform(*self.charges, count), rng)
        if self.initial_outputs is not None:
            return instance
        # Most days of a plan go on from the one before, with the generators about where the load needs them.
        need = (instance["net"][:, 0] - self.grid.grid_limit) * torch.from_numpy(rng.uniform(0.7, 1.3, count))
        need *= torch.from_numpy(rng.random(count) < WARM_STARTS)
        for index in self.grid.merit_order:
            unit = self.grid.generators[index]
            instance["outputs"][:, index] = torch.where(need > 0, need.clamp(unit.low, unit.high), 0.0)
            need -= instance["outputs"][:, index]
        return instance

    def _instance(self, readings: dict[str, Floats], hours: float, charge: Floats, rng: np.random.Generator) -> Batch:
        """From [B, T, K] readings, in `T` steps of so many hours."""
        load, pv, price = (readings[name].mean(2) for name in NAMES)
        errors = 1 + self.forecast_error * rng.standard_normal((2, *load.shape))
        per_hour, ones = round(1 / hours), np.ones(len(load))
        coming = [_hourly_means(part, per_hour) for part in (load, pv, price)]
        ahead = {"net": load - pv, "price": price, "coming_price": coming[2]}
        ahead["forecast"] = coming[0] * errors[0] - coming[1] * errors[1]
        arrays = {key: np.pad(part, ((0, 0), (0, 1 + self.horizon * per_hour))) for key, part in ahead.items()}
        arrays |= {"net_readings": readings["load"] - readings["pv"], "price_readings": readings["price"]}
        arrays |= {"hours": hours * ones, "first_hour": 0 * ones, "demand": np.abs(load).sum(1) * hours}
        arrays |= {
            "charge": charge,
            "outputs": np.outer(ones, self.initial_outputs or [0.0] * len(self.grid.generators)),
        }
        arrays["charge_value"] = price.mean(1).clip(0) if self.charge_value is None else self.charge_value * ones
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def migrate(self, instance: Batch) -> Batch:
        """Format 1 has hourly steps. Its days with finer readings cannot go on, and so are left as they are."""
        if "net_readings" in instance:
            return instance
        net, price, zero = instance["net"][:, :HOURS], instance["price"][:, :HOURS], 0 * instance["charge"]
        readings = {"net_readings": net.unsqueeze(2), "price_readings": price.unsqueeze(2)}
        start = {"hours": zero + 1, "first_hour": zero, "outputs": zero.new_zeros(len(zero), len(self.grid.generators))}
        return instance | readings | start | {"coming_price": instance["price"], "charge_value": zero}

    def reset(self, instance: Batch) -> Batch:
        """The state's `hour` counts steps, which may be shorter."""
        charge, zero = instance["charge"], torch.zeros_like(instance["charge"])
        totals = {"cost": zero, "imbalance": zero}
        return {"hour": zero.long(), "charge": charge, "battery": zero, "outputs": instance["outputs"], **totals}

    def step(self, instance: Batch, state: Batch, action: Tensor) -> tuple[Batch, Tensor, Tensor]:
        grid, hours, can = self.grid, instance["hours"], self._ranges(instance, state)
        net, price = (pick(instance[key], state["hour"]) for key in ("net_readings", "price_readings"))
        wanted = dispatch.decided(grid, can, state["outputs"], hours, action.to(hours.dtype).clamp(-1, 1))
        battery, outputs = dispatch.balanced(grid, can, net, *wanted)
        a, b, c = dispatch.table(grid, outputs)[:3]
        fuel = torch.where(outputs > 0, (a * outputs + b) * outputs + c, 0.0).sum(1)
        stored = torch.where(battery > 0, battery * grid.efficiency, battery / grid.efficiency) * hours
        residual = net + (battery - outputs.sum(1)).unsqueeze(1)
        exchange = residual.clamp(-grid.grid_limit, grid.grid_limit)
        bill = (price * torch.where(exchange > 0, exchange, exchange * grid.export_share)).mean(1)
        imbalance = (residual - exchange).abs().mean(1) * hours
        cost = (fuel + bill) * hours + grid.penalty * imbalance - instance["charge_value"] * stored
        stepped = {
            "hour": state["hour"] + 1,
            "charge": state["charge"] + stored / grid.capacity,
            "battery": battery,
            "outputs": outputs,
            "cost": state["cost"] + cost,
            "imbalance": state["imbalance"] + imbalance,
        }
        return stepped, -cost / REWARD_UNIT, stepped["hour"] == instance["net_readings"].shape[1]

    def _ranges(self, instance: Batch, state: Batch) -> dispatch.Ranges:
        return dispatch.ranges(self.grid, state["outputs"], state["charge"], instance["hours"])

    def observe(self, instance: Batch, state: Batch) -> Tensor:
        """Powers are in units of the generators' mean ramp, and prices in those of the cheapest one's kWh.

        Without generators, they are in units of the battery's power and of the currency.
        """
        grid, outputs, net = self.grid, state["outputs"], _now(instance["net"], state)
        power = statistics.fmean([unit.ramp for unit in grid.generators] or [grid.battery_power or 1.0])
        money = min((unit.full_load_price for unit in grid.generators), default=0.0) or 1.0
        per_hour = (instance["net"].shape[1] - instance["net_readings"].shape[1] - 1) // max(1, self.horizon)
        coming = state["hour"].unsqueeze(1) + 1 + per_hour * torch.arange(self.horizon, device=net.device)
        shortfall = net - outputs.sum(1) - grid.grid_limit
        clock = instance["first_hour"] + state["hour"] * instance["hours"]
        time_of_day = torch.where(clock > HOURS, clock - HOURS, clock) / HOURS
        parts = [
            torch.stack([time_of_day, _now(instance["price"], state) / money, state["charge"], net / power], 1),
            outputs / power,
            (outputs > 0).to(net.dtype),
            torch.stack([shortfall, *self._ranges(instance, state).battery], 1) / power,
            instance["coming_price"].gather(1, coming) / money,
            instance["forecast"].gather(1, coming) / power,
        ]
        return torch.cat(parts, 1)

    def info(self, instance: Batch, state: Batch) -> Batch:
        return {"cost": state["cost"], "unbalanced": state["imbalance"] / instance["demand"].clamp(min=1e-9)}

    def baseline(self, instance: Batch) -> Rule:
        def merit_order(step: int, state: Batch) -> Tensor:
            net, price = (_now(instance[key], state) for key in ("net", "price"))
            wanted = dispatch.merit_order(self.grid, self._ranges(instance, state), net, price)
            return dispatch.action_for(self.grid, state["outputs"], instance["hours"], *wanted)

        return merit_order

    def read(self, path: Path) -> Sequence[Problem]:
        return self.read_all([path])

    def read_all(self, paths: Sequence[Path]) -> Sequence[Problem]:
        """One problem for each whole day. The files may each hold other series or other days."""
        return [self._problem(*day) for day in self.calendar.to_solve(paths)]

    def _problem(self, name: str, times: list[str], readings: dict[str, Floats], hours: float) -> Problem:
        rows, charge = {key: part[None] for key, part in readings.items()}, sum(self.charges) / 2
        instance = self._instance(rows, hours, np.array([charge]), np.random.default_rng([*name.encode()]))
        instance["first_hour"] += int(times[0][-5:-3]) + int(times[0][-2:]) / 60
        load, pv, price = (readings[key] for key in NAMES)
        start = instance["charge_value"].item(), charge, instance["outputs"][0].numpy()
        return Problem(
            name, instance, Day(load.mean(1), pv.mean(1), price.mean(1), load - pv, price, hours, times, *start)
        )

    def carry_over(self, problem: Problem, previous: Problem, solution: Any) -> Problem:
        """The battery keeps its charge even over days that are left out. The generators are off after those."""
        outputs = np.array([each[-1] for each in solution["generators"]], float)
        day = replace(problem.source, charge=solution["charge"][-1])
        day = replace(day, outputs=outputs * (previous.source.times[-1] == day.times[0]))
        start = {"charge": torch.from_numpy(np.array([day.charge])), "outputs": torch.from_numpy(day.outputs[None])}
        return Problem(problem.name, problem.instance | start, day)

    def solution(self, problem: Problem, actions: Tensor) -> dict[str, Any]:
        """For each step: kW into the `battery`, from `generators` and the `grid`, the `imbalance`, and the `charge`."""
        states = states_along(self, problem.instance, actions)[1:]
        battery, outputs = (torch.cat([each[key] for each in states]).numpy() for key in ("battery", "outputs"))
        return schedules.settle(self.grid, problem.source, battery, outputs.T)

    def baselines(self, problem: Problem) -> dict[str, Any]:
        rolling = baselines.rolling_horizon(
            self.grid, problem.source, problem.instance, self.horizon, self.forecast_error
        )
        rules = {"merit_order": self.baseline(problem.instance), "rolling_horizon": rolling}
        return {name: self.solution_by(problem, rule) for name, rule in rules.items()}

    def check(self, problem: Problem, solution: Any) -> float:
        return schedules.cost(self.grid, problem.source, solution)

    def optimum(self, problem: Problem, plan: Any = None) -> dict[str, Any]:
        """The best schedule with perfect foresight. The solver stops near it, so a `plan` may be the better one."""
        found = schedules.settle(self.grid, problem.source, *baselines.optimum(self.grid, problem.source)[:2])
        return min(found, plan or found, key=lambda each: self.check(problem, each))

    def details(self, problem: Problem, solution: Any) -> dict[str, float]:
        return {
            "optimum_cost": self.check(problem, self.optimum(problem, solution)),
            "unbalanced_kwh": round(schedules.unbalanced_kwh(self.grid, problem.source, solution), 3),
            "stored_value": schedules.stored_value(self.grid, problem.source, solution),
        }

    def table(self, problem: Problem, solution: Any) -> list[dict[str, Any]]:
        return schedules.rows(problem.source, {"": solution, "optimum_": self.optimum(problem, solution)})

    def plot(self, problem: Problem, solution: Any, figure: Figure) -> None:
        both = {"Plan": solution, "Optimum with perfect foresight": self.optimum(problem, solution)}
        schedules.draw(self.grid, problem.source, both, figure)


def _now(series: Tensor, state: Batch) -> Tensor:
    """From [B, T] values, the [B] of the present step."""
    return series.gather(1, state["hour"].unsqueeze(1))[:, 0]


def _hourly_means(values: Floats, per_hour: int) -> Floats:
    """For each of [B, T] steps, the mean over the hour that begins with it, or over what the day has left of that."""
    padded = np.pad(values, ((0, 0), (0, per_hour - 1)), constant_values=np.nan)
    return np.asarray(np.nanmean(np.lib.stride_tricks.sliding_window_view(padded, per_hour, 1), 2))
