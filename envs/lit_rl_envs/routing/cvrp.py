"""The capacitated vehicle routing problem."""

import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from random import Random
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules import Effort, InputError, Problem, checks
from lit_rl_datamodules.tasks.base import Batch, Rule, columns
from lit_rl_envs.plane import MAX_NODES, distance, into_square, marks, pick
from lit_rl_envs.reading import MAX_NUMBER, Floats
from lit_rl_envs.routing import baselines, instances, layouts, plans, route_search
from lit_rl_envs.routing.base import Routing, check_visits, sheet_format
from lit_rl_envs.routing.maps import Map


class CVRP(Routing):
    """Serve every customer from the depot, node 0, on routes that each carry at most the capacity.

    An action is the next node, and a reward minus the way there. Loads are whole numbers, so none rounds over.

    Args:
        customers: Points in the unit square, as the depot is.
        capacity: What a vehicle carries. By default 30.
        max_demand: Demands are uniform from 1 to this. By default 9.
        mixed: In place of uniform points and these two, draw each instance's layout, kind of demands and capacity.
        vehicle_capacity: What a vehicle carries, for a sheet of stops that has no column `capacity`.
        ignore_columns: Headers of a sheet's columns to go without. Any other unknown column is refused.
        decimal: A sheet's decimal mark. Needed only where the file does not show it.
    """

    generator_keywords = ("customers", "capacity", "max_demand", "mixed")
    formats = MappingProxyType({".sol": plans.solution_file})

    def __init__(
        self,
        customers: checks.Count = 20,
        capacity: checks.Count | None = None,
        max_demand: checks.Count | None = None,
        mixed: bool = False,
        *,
        vehicle_capacity: float | None = None,
        ignore_columns: str | Sequence[str] = (),
        decimal: Literal[".", ","] | None = None,
    ) -> None:
        self.customers = checks.count("customers", customers, 1, MAX_NODES - 1)
        self.capacity = checks.optional_count("capacity", capacity, high=MAX_NUMBER) or 30
        self.max_demand = checks.count("max_demand", 9 if max_demand is None else max_demand, high=self.capacity)
        self.mixed = checks.flag("mixed", mixed)
        if mixed and (capacity or max_demand):
            raise InputError("`mixed` draws capacities and demands. Leave `capacity` and `max_demand` out.")
        self.form = sheet_format(ignore_columns, decimal, vehicle_capacity)
        super().__init__(self.customers + 1, nodes=7, focus=1, node_state=4, context=4)

    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        if self.mixed:
            points = layouts.with_depots(layouts.points(count, self.customers + 1, rng), rng)
            demand, capacity = layouts.loads(count, self.customers, rng)
        else:
            points = rng.random((count, self.customers + 1, 2))
            demand, capacity = rng.integers(1, self.max_demand + 1, points.shape[:2]), np.full(count, self.capacity)
            demand[:, 0] = 0
        arrays = {"points": points, "demand": demand, "capacity": capacity}
        return {key: torch.as_tensor(array) for key, array in arrays.items()}

    def reset(self, instance: Batch) -> Batch:
        points, depot = instance["points"], torch.zeros_like(instance["capacity"])
        # 1 for each customer still to serve. Numbers compile to faster code than flags.
        left = (~marks(depot, points.shape[1])).to(points.dtype)
        return {"current": depot, "room": instance["capacity"], "left": left, "cost": points.new_zeros(len(points))}

    def step(self, instance: Batch, state: Batch, action: Tensor) -> tuple[Batch, Tensor, Tensor]:
        points = instance["points"]
        left = torch.where(marks(action, points.shape[1]), 0.0, state["left"])
        room = torch.where(action == 0, instance["capacity"], state["room"] - pick(instance["demand"], action))
        ends, here = left.sum(1) == 0, pick(points, action)
        way = distance(pick(points, state["current"]), here) + ends * distance(here, points[:, 0])
        return {"current": action, "room": room, "left": left, "cost": state["cost"] + way}, -way, ends

    def observe(self, instance: Batch, state: Batch) -> Batch:
        points, current, count = instance["points"], state["current"], instance["points"].shape[1]
        capacity = instance["capacity"].to(points.dtype).unsqueeze(1)
        demand, room = instance["demand"] / capacity, state["room"].unsqueeze(1) / capacity
        is_depot, to_depot = marks(torch.zeros_like(current), count), distance(points, points[:, :1])
        from_here, way_home = distance(points, pick(points, current).unsqueeze(1)), pick(to_depot, current).unsqueeze(1)
        fits = torch.where(instance["demand"] <= state["room"].unsqueeze(1), state["left"], 0.0)
        unserved = (demand * state["left"]).sum(1, keepdim=True)
        bearing = (points - points[:, :1]) / (to_depot.unsqueeze(2) + 0.05)
        own = torch.stack([4 * demand, 2 * to_depot, is_depot.to(points.dtype)], 2)
        saving, spare = 2 * (way_home + to_depot - from_here), room - demand
        # If the vehicle turned home after this node, how far the rest would be from filling its last load.
        slack = (demand - unserved + 1e-3) % 1
        return {
            "nodes": torch.cat([2 * (points - points[:, :1]), bearing, own], 2),
            "positions": points,
            "focus": current.unsqueeze(1),
            "node_state": columns([from_here * math.sqrt(count), saving, 2 * spare, slack]),
            "context": columns([room, way_home, (unserved / 4).clamp(max=1), (unserved <= room).to(room.dtype)])[:, 0],
            "action_mask": torch.where(is_depot, current.clamp(max=1).unsqueeze(1).to(fits.dtype), fits),
        }

    def baseline(self, instance: Batch) -> Rule:
        walks = baselines.savings_walks(instance["points"], instance["demand"], instance["capacity"])
        return lambda step, state: walks[:, step]

    def read_all(self, paths: Sequence[Path]) -> list[Problem]:
        return [Problem(each.name, _scaled(each), each) for each in instances.read(paths, "CVRP", self.form)]

    def solution(self, problem: Problem, actions: Tensor) -> list[list[int]]:
        """The routes, without the depot."""
        return _in_file(problem.source, [[*route] for away, route in groupby(actions.tolist(), bool) if away])

    def cycles(self, problem: Problem, solution: Any) -> list[list[int]]:
        return [[problem.source.depot, *route] for route in solution]

    def baselines(self, problem: Problem) -> dict[str, Any]:
        ways, demand = _in_task(source := problem.source)
        return {"savings": _in_file(source, baselines.savings(ways + ways.T, demand, source.capacity))}

    def improve(self, problem: Problem, solution: Any, effort: Effort, rng: Random) -> list[list[int]]:
        place = np.argsort(_depot_first(source := problem.source))
        routes = [place[route].tolist() for route in solution]
        return _in_file(source, route_search.improve(*_in_task(source), source.capacity, routes, effort, rng))

    def check(self, problem: Problem, solution: Any) -> float:
        source: Map = problem.source
        check_visits([node for route in solution for node in route], _depot_first(source)[1:])
        for route in solution:
            if (load := sum(source.demand[node] for node in route)) > source.capacity:
                raise InputError(f"The route {list(route)} carries {load}, over the capacity {source.capacity}.")
        return source.length([node for route in solution if route for node in (source.depot, *route)])


def _scaled(source: Map) -> Batch:
    """A batch of one in the unit square, with the depot as node 0."""
    order = _depot_first(source)
    points, demand = into_square(source.flat()[order])[0], torch.tensor(source.demand)[order]
    return {"points": points[None], "demand": demand[None], "capacity": torch.tensor([source.capacity])}


def _depot_first(source: Map) -> list[int]:
    """For each of the task's nodes, the file's."""
    return sorted(range(len(source)), key=lambda node: node != source.depot)


def _in_task(source: Map) -> tuple[Floats, list[int]]:
    """The distances and the demands, with the depot as node 0."""
    order = _depot_first(source)
    return source.distances()[np.ix_(order, order)], [source.demand[node] for node in order]


def _in_file(source: Map, routes: list[list[int]]) -> list[list[int]]:
    """Routes in the file's numbering, each in its shorter direction."""
    order = _depot_first(source)
    return [source.directed([order[node] for node in (0, *route)])[1:] for route in routes]
