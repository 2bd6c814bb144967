"""Rules for one day that rest on the programme: with the policy's forecasts, and with perfect foresight."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules.tasks.base import Batch, Rule
from lit_rl_envs.energy import dispatch, programme
from lit_rl_envs.energy.grid import Grid
from lit_rl_envs.energy.schedules import Day
from lit_rl_envs.reading import Floats

EXACT_STEPS = 2
"""Of a rolling horizon, so many steps have each generator either on or off."""
RESERVE = 1.5
"""In deviations of the forecast."""


def rolling_horizon(grid: Grid, day: Day, instance: Batch, horizon: int, error: float) -> Rule:
    """At each step, plan for it and for the `horizon` hours that the policy sees, and take the first step of that.

    It expects more load than a forecast of this `error` shows, since a shortfall costs far more than a reserve.
    """
    forecast, prices = (instance[key][0].numpy() for key in ("forecast", "coming_price"))
    per_hour, forecast = round(1 / day.hours), forecast + RESERVE * error * np.abs(forecast)

    def rule(step: int, state: Batch) -> Tensor:
        starts = np.arange(step + 1, len(day.load), per_hour)[:horizon]
        hours = np.append(day.hours, np.minimum(1.0, (len(day.load) - starts) * day.hours))
        width = day.net_readings.shape[1]
        net = np.vstack([day.net_readings[step], forecast[starts, None].repeat(width, 1)])
        price = np.vstack([day.price_readings[step], prices[starts, None].repeat(width, 1)])
        if step * day.hours + hours.sum() < len(day.load) * day.hours:
            value = grid.efficiency * float(np.mean(_marginal_prices(grid, net.mean(1), price.mean(1))))
        else:  # all of the day's prices are known by now
            value = day.charge_value
        ahead = programme.Outlook(hours, net, price, state["charge"].item(), state["outputs"][0].numpy(), value)
        battery, outputs, _ = programme.cheapest(grid, ahead, EXACT_STEPS)
        return _action(grid, instance, state, battery[0], outputs[:, 0])

    return rule


def _marginal_prices(grid: Grid, net: Floats, price: Floats) -> list[float]:
    """For each step, about what its last kWh costs. That is what a stored one may save beyond the horizon."""
    found = []
    for need, own in zip(net, price, strict=True):
        sources = sorted([(own, grid.grid_limit), *((each.full_load_price, each.high) for each in grid.generators)])
        costs, sizes = np.transpose(sources)
        found.append(
            costs[min(len(costs) - 1, sizes.cumsum().searchsorted(need))] if need > 0 else own * grid.export_share
        )
    return found


@lru_cache(maxsize=1024)  # a day's report, its table and its plot all need it
def optimum(grid: Grid, day: Day) -> tuple[Floats, Floats, float]:
    """`programme.cheapest` for a day that is known in advance."""
    hours = np.full(len(day.load), day.hours)
    ahead = programme.Outlook(hours, day.net_readings, day.price_readings, day.charge, day.outputs, day.charge_value)
    return programme.cheapest(grid, ahead)


def _action(grid: Grid, instance: Batch, state: Batch, battery: float, outputs: Floats) -> Tensor:
    wanted = torch.tensor([battery]), torch.from_numpy(outputs)[None]
    return dispatch.action_for(grid, state["outputs"], instance["hours"], *wanted)
