"""A microgrid's day as 24 hourly decisions."""

import copy
import math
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
from lit_rl_datamodules.tasks.base import Batch, Figure, Rule, follow
from lit_rl_envs.energy import baselines, schedules
from lit_rl_envs.energy.csv_format import NAMES, Format
from lit_rl_envs.energy.days import Calendar
from lit_rl_envs.energy.grid import GENERATORS, HOURS, MAX_GENERATORS, Generator, Grid
from lit_rl_envs.energy.schedules import Day
from lit_rl_envs.energy.units import unit_of
from lit_rl_envs.plane import features, pick, states_along
from lit_rl_envs.reading import Floats

REWARD_UNIT = 1000.0


class EnergyDispatch(TensorTask):
    """Meet a load with PV, generators, a battery and the grid. A reward is minus an hour's cost, over 1,000.

    An action is the battery's power (positive charges) and each generator's change, as shares of their limits.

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
        initial_charge: The share at midnight. By default random, and midway when solving.
        efficiency: The share of the energy that is kept in charging, and again in discharging.
        grid_limit: The kW that can be bought or sold.
        export_share: The share of the price that exports earn.
        penalty: The cost of a kWh that is short or left over.
    """

    generator_keywords = ("days",)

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
        checks.count("the number of generators", len(plants), high=MAX_GENERATORS)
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
        return self._instance(self.calendar.values(dates, rng), rng.uniform(*self.charges, count), rng)

    def _instance(self, values: dict[str, Floats], charge: Floats, rng: np.random.Generator) -> Batch:
        """From [B, 24 K] readings. The policy sees hourly means, and with K > 1 the readings decide the cost."""
        readings = {name: part.reshape(len(part), HOURS, -1) for name, part in values.items()}
        load, pv, price = (readings[name].mean(2) for name in NAMES)
        errors = 1 + self.forecast_error * rng.standard_normal((2, *load.shape))
        ahead = {"net": load - pv, "forecast": load * errors[0] - pv * errors[1], "price": price}
        arrays: dict[str, Floats] = {key: np.pad(part, ((0, 0), (0, 1 + self.horizon))) for key, part in ahead.items()}
        arrays |= {"charge": charge, "demand": np.abs(load).sum(1)}
        if readings["load"].shape[2] > 1:
            arrays |= {"net_readings": readings["load"] - readings["pv"], "price_readings": readings["price"]}
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def reset(self, instance: Batch) -> Batch:
        charge, zero = instance["charge"], torch.zeros_like(instance["charge"])
        outputs = charge.new_zeros(len(charge), len(self.grid.generators))
        totals = {"cost": zero, "imbalance": zero}
        return {"hour": zero.long(), "charge": charge, "battery": zero, "outputs": outputs, **totals}

    def step(self, instance: Batch, state: Batch, action: Tensor) -> tuple[Batch, Tensor, Tensor]:
        grid, action = self.grid, action.to(state["charge"].dtype).clamp(-1, 1)
        a, b, c, low, high, ramp = self._generator_table(action)
        target = state["outputs"] + action[:, 1:] * ramp
        outputs = torch.where(target > 0, target.clamp(low, high), 0.0)
        battery = (action[:, 0] * grid.battery_power).clamp(*self._battery_range(state))
        stored = torch.where(battery > 0, battery * grid.efficiency, battery / grid.efficiency)
        fuel = torch.where(outputs > 0, (a * outputs + b) * outputs + c, 0.0).sum(1)
        if "net_readings" in instance:
            net, price = (pick(instance[key], state["hour"]) for key in ("net_readings", "price_readings"))
            residual = net + (battery - outputs.sum(1)).unsqueeze(1)
            bill, imbalance = (part.mean(1) for part in self._trade(residual, price))
        else:
            net, price = (_now(instance[key], state) for key in ("net", "price"))
            bill, imbalance = self._trade(net + battery - outputs.sum(1), price)
        cost = fuel + bill + grid.penalty * imbalance
        stepped = {
            "hour": state["hour"] + 1,
            "charge": state["charge"] + stored / grid.capacity,
            "battery": battery,
            "outputs": outputs,
            "cost": state["cost"] + cost,
            "imbalance": state["imbalance"] + imbalance,
        }
        return stepped, -cost / REWARD_UNIT, stepped["hour"] == HOURS

    def _trade(self, residual: Tensor, price: Tensor) -> tuple[Tensor, Tensor]:
        """What the grid charges an hour for the kW that the site still needs, and the kW that stay unbalanced."""
        exchange = residual.clamp(-self.grid.grid_limit, self.grid.grid_limit)
        bill = price * torch.where(exchange > 0, exchange, exchange * self.grid.export_share)
        return bill, (residual - exchange).abs()

    def observe(self, instance: Batch, state: Batch) -> Tensor:
        """Powers are in units of the generators' mean ramp, and prices in those of the cheapest one's kWh."""
        grid, outputs, net = self.grid, state["outputs"], _now(instance["net"], state)
        power = sum(unit.ramp for unit in grid.generators) / len(grid.generators)
        money = min(unit.full_load_price for unit in grid.generators) or 1.0
        coming = state["hour"].unsqueeze(1) + torch.arange(1, 1 + self.horizon, device=net.device)
        shortfall = net - outputs.sum(1) - grid.grid_limit
        time_of_day = state["hour"].to(net.dtype) / HOURS
        parts = [
            torch.stack([time_of_day, _now(instance["price"], state) / money, state["charge"], net / power], 1),
            outputs / power,
            (outputs > 0).to(net.dtype),
            torch.stack([shortfall, *self._battery_range(state)], 1) / power,
            instance["price"].gather(1, coming) / money,
            instance["forecast"].gather(1, coming) / power,
        ]
        return torch.cat(parts, 1)

    def _generator_table(self, like: Tensor) -> Tensor:
        """[6, generators] The fields of each generator, on the device and in the type of `like`."""
        return like.new_tensor([(u.a, u.b, u.c, u.low, u.high, u.ramp) for u in self.grid.generators]).T

    def _battery_range(self, state: Batch) -> tuple[Tensor, Tensor]:
        """[B] The least and the most kW that can go into the battery for an hour."""
        grid = self.grid
        least = (grid.min_charge - state["charge"]) * (grid.capacity * grid.efficiency)
        most = (grid.max_charge - state["charge"]) * (grid.capacity / grid.efficiency)
        return least.clamp(-grid.battery_power, 0), most.clamp(0, grid.battery_power)

    def info(self, instance: Batch, state: Batch) -> Batch:
        return {"cost": state["cost"], "unbalanced": state["imbalance"] / instance["demand"].clamp(min=1e-9)}

    def baseline(self, instance: Batch) -> Rule:
        def rule(step: int, state: Batch) -> Tensor:
            net, price = (_now(instance[key], state) for key in ("net", "price"))
            return baselines.merit_order(self.grid, net, price, state["outputs"], -self._battery_range(state)[0])

        return rule

    def read(self, path: Path) -> Sequence[Problem]:
        return self.read_all([path])

    def read_all(self, paths: Sequence[Path]) -> Sequence[Problem]:
        """One problem for each whole day. The files may each hold other series or other days."""
        charge, problems = sum(self.charges) / 2, []
        for date, values in self.calendar.to_solve(paths).items():
            rows, rng = {name: part[None] for name, part in values.items()}, np.random.default_rng([*date.encode()])
            problems.append(Problem(date, self._instance(rows, np.array([charge]), rng), Day.of(values, charge)))
        return problems

    def solution(self, problem: Problem, actions: Tensor) -> dict[str, Any]:
        """For each hour: kW into the `battery`, from `generators` and the `grid`, the `imbalance`, and the `charge`."""
        states = states_along(self, problem.instance, actions)[1:]
        battery, outputs = (torch.cat([each[key] for each in states]).numpy() for key in ("battery", "outputs"))
        return schedules.settle(self.grid, problem.source, battery, outputs.T)

    def check(self, problem: Problem, solution: Any) -> float:
        return schedules.cost(self.grid, problem.source, solution)

    def optimum(self, problem: Problem) -> dict[str, Any]:
        """The best schedule with perfect foresight, as the simulator plays it."""
        battery, outputs, _ = map(torch.as_tensor, baselines.optimum(self.grid, problem.source))

        def rule(hour: int, state: Batch) -> Tensor:
            # An output a hair above its ramp could not be switched off, as the programme's tolerance allows it to be.
            change = (outputs[:, hour] - 1e-5 - state["outputs"]) / self._generator_table(outputs)[5]
            return torch.cat([battery[None, hour, None] / (self.grid.battery_power or 1.0), change], 1)

        return self.solution(problem, follow(self, problem.instance, rule).action[:, 0])

    def details(self, problem: Problem, solution: Any) -> dict[str, float]:
        unbalanced = schedules.unbalanced_kwh(self.grid, problem.source, solution)
        return {"optimum_cost": self.check(problem, self.optimum(problem)), "unbalanced_kwh": round(unbalanced, 3)}

    def plot(self, problem: Problem, solution: Any, figure: Figure) -> None:
        both = {"Policy": solution, "Optimum with perfect foresight": self.optimum(problem)}
        schedules.draw(self.grid, problem.source, both, figure)


def _now(series: Tensor, state: Batch) -> Tensor:
    """From [B, hours] values, the [B] of the present hour."""
    return series.gather(1, state["hour"].unsqueeze(1))[:, 0]
