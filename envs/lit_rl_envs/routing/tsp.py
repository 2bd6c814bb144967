"""The travelling salesman problem."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules import Problem, checks
from lit_rl_datamodules.tasks.base import Batch, Rule, columns
from lit_rl_envs.plane import MAX_NODES, distance, into_square, marks, pick
from lit_rl_envs.routing import baselines, instances
from lit_rl_envs.routing.base import Routing, check_visits


class TSP(Routing):
    """Visit every city once and return to the first. An action is the next city, and a reward minus the way there.

    Args:
        cities: Uniform points in the unit square.
    """

    generator_keywords = ("cities",)

    def __init__(self, cities: checks.Count = 20) -> None:
        self.cities = checks.count("cities", cities, 2, MAX_NODES)
        super().__init__(self.cities, nodes=2, focus=2, node_state=2, context=2)

    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        return {"points": torch.from_numpy(rng.random((count, self.cities, 2)))}

    def reset(self, instance: Batch) -> Batch:
        points = instance["points"]
        city = torch.zeros(len(points), dtype=torch.int64, device=points.device)
        left = torch.ones_like(points[..., 0])  # 1 for each city to visit: numbers compile to faster code than flags
        return {"first": city, "current": city, "left": left, "cost": points.new_zeros(len(points))}

    def step(self, instance: Batch, state: Batch, action: Tensor) -> tuple[Batch, Tensor, Tensor]:
        points, remaining = instance["points"], state["left"].sum(1)
        begins, ends = remaining == points.shape[1], remaining == 1
        first, previous = (torch.where(begins, action, state[key]) for key in ("first", "current"))
        left, here = torch.where(marks(action, points.shape[1]), 0.0, state["left"]), pick(points, action)
        way = distance(pick(points, previous), here) + ends * distance(here, pick(points, first))
        return {"first": first, "current": action, "left": left, "cost": state["cost"] + way}, -way, ends

    def observe(self, instance: Batch, state: Batch) -> Batch:
        points, remaining = instance["points"], state["left"].sum(1)
        begun = (remaining < points.shape[1]).unsqueeze(1)
        # The way from here in units of the usual gap between neighbours, which carries over to other sizes.
        from_here = distance(points, pick(points, state["current"]).unsqueeze(1)) * math.sqrt(points.shape[1])
        to_first = distance(points, pick(points, state["first"]).unsqueeze(1)) * 2
        return {
            "nodes": 2 * points - 1,
            "positions": points,
            "focus": columns([state["first"], state["current"]]),
            "node_state": columns([from_here * begun, to_first * begun]),
            "context": columns([remaining / points.shape[1], 1 / (1 + remaining)]),
            "action_mask": state["left"],
        }

    def baseline(self, instance: Batch) -> Rule:
        tours = baselines.farthest_insertion(instance["points"])
        return lambda step, state: tours[:, step]

    def read(self, path: Path) -> list[Problem]:
        maps = instances.read(path, "TSP")
        return [Problem(each.name, {"points": into_square(each.flat())[0][None]}, each) for each in maps]

    def solution(self, problem: Problem, actions: Tensor) -> list[int]:
        """The cities in order, from the depot if the file names one, and otherwise from city 0."""
        return actions.roll(-actions.tolist().index(problem.source.depot)).tolist()

    def check(self, problem: Problem, solution: Any) -> float:
        check_visits(solution, range(len(problem.source.points)))
        return float(problem.source.length(solution))
