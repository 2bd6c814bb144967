"""What the equipment can do in one step, and how decisions are corrected so that supply meets the load.

All powers are kW. A step's `hours` and a battery's power are [B], and outputs are [B, generators].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_rl_envs.energy.grid import Grid

TOLERANCE = 1e-4
"""The kW that count as rounding, so that they neither start a generator nor keep one from stopping."""


class Ranges(NamedTuple):
    """What can follow a state."""

    least: Tensor
    most: Tensor
    """The outputs between which a generator can be, if it is on."""
    may_stop: Tensor
    battery: tuple[Tensor, Tensor]
    """The least and the most that can go into it."""


def table(grid: Grid, like: Tensor) -> Tensor:
    """[6, generators] The fields of each generator, on the device and in the type of `like`."""
    return like.new_tensor([(u.a, u.b, u.c, u.low, u.high, u.ramp) for u in grid.generators]).view(-1, 6).T


def ranges(grid: Grid, outputs: Tensor, charge: Tensor, hours: Tensor) -> Ranges:
    low, high, ramp = table(grid, outputs)[3:]
    reach = ramp * hours.unsqueeze(1)
    empty = (grid.min_charge - charge) * (grid.capacity * grid.efficiency) / hours
    full = (grid.max_charge - charge) * (grid.capacity / grid.efficiency) / hours
    battery = empty.clamp(-grid.battery_power, 0), full.clamp(0, grid.battery_power)
    may_stop = outputs <= torch.maximum(reach, low) + TOLERANCE
    return Ranges((outputs - reach).clamp(low, high), (outputs + reach).clamp(low, high), may_stop, battery)


def decided(grid: Grid, can: Ranges, outputs: Tensor, hours: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The battery's power and the outputs that an action asks for."""
    low, _, ramp = table(grid, outputs)[3:]
    reach, change = ramp * hours.unsqueeze(1), action[:, 1:]
    # A target of 0 stops a generator. Where the ramp cannot reach that, half a step down from the minimum does.
    stops = can.may_stop & (outputs + change * (torch.maximum(reach, 2 * low) + TOLERANCE) <= 0)
    target = (outputs + change * reach).clamp(can.least, can.most)
    return (action[:, 0] * grid.battery_power).clamp(*can.battery), torch.where(stops, 0.0, target)


def action_for(grid: Grid, before: Tensor, hours: Tensor, battery: Tensor, outputs: Tensor) -> Tensor:
    """The inverse of `decided`."""
    change = ((outputs - before) / (table(grid, before)[5] * hours.unsqueeze(1))).clamp(-1, 1)
    return torch.cat([battery.unsqueeze(1) / (grid.battery_power or 1.0), torch.where(outputs > 0, change, -1.0)], 1)


def balanced(grid: Grid, can: Ranges, net: Tensor, battery: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Correct decisions that would take the grid past its limit, in any of a step's [B, K] readings of net load.

    Running generators move first, then the battery, and only then does a generator start or stop.
    """
    # Where the readings are too far apart for the grid, the load comes first.
    least = net.amax(1) - grid.grid_limit
    most = torch.maximum(least, net.amin(1) + grid.grid_limit)
    units = [*outputs.unbind(1)]

    def gap() -> Tensor:
        """What the site must still supply, or if negative what it must shed."""
        supply = sum(units, -battery)
        return supply.clamp(least, most) - supply

    def adjust() -> None:
        nonlocal battery
        for is_up, order in ((True, grid.merit_order), (False, grid.merit_order[::-1])):
            for index in order:
                moved = units[index] + (gap().clamp(min=0) if is_up else gap().clamp(max=0))
                units[index] = torch.where(units[index] > 0, moved.clamp(can.least[:, index], can.most[:, index]), 0.0)
        battery = (battery - gap()).clamp(*can.battery)

    adjust()
    for index in reversed(grid.merit_order):
        units[index] = torch.where(can.may_stop[:, index] & (gap() < -TOLERANCE), 0.0, units[index])
    adjust()
    for index in grid.merit_order:
        started = gap().clamp(can.least[:, index], can.most[:, index])
        units[index] = torch.where((units[index] == 0) & (gap() > TOLERANCE), started, units[index])
    adjust()
    return battery, torch.stack(units, 1) if units else outputs


def merit_order(grid: Grid, can: Ranges, net: Tensor, price: Tensor) -> tuple[Tensor, Tensor]:
    """The battery's power and the outputs that cover a step's net load from the cheapest sources first.

    The battery comes before the dearest generator. It charges from what the grid refuses.
    """
    outputs = torch.where(can.may_stop, 0.0, can.least)
    need, order = net - outputs.sum(1), grid.merit_order
    for index in order:
        cheaper = (price <= grid.generators[index].full_load_price) * grid.grid_limit
        wanted = outputs[:, index] + (need - cheaper + (can.battery[0] if index == order[-1] else 0.0)).clamp(min=0)
        power = torch.where(wanted > 0, wanted.clamp(can.least[:, index], can.most[:, index]), 0.0)
        need = need - (power - outputs[:, index])
        outputs[:, index] = power
    return need.clamp(-grid.grid_limit, grid.grid_limit) - need, outputs
