"""The travelling salesman problem."""

import math
from collections.abc import Sequence
from pathlib import Path
from random import Random
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules import Effort, Problem, checks
from lit_rl_datamodules.tasks.base import Batch, Rule, columns
from lit_rl_envs.plane import MAX_NODES, distance, into_square, marks, pick
from lit_rl_envs.routing import baselines, instances, layouts, plans, tour_search
from lit_rl_envs.routing.base import Routing, check_visits, sheet_format


class TSP(Routing):
    """Visit every city once and return to the first. An action is the next city, and a reward minus the way there.

    Args:
        cities: Points in the unit square.
        mixed: Generate clustered, gridded and stretched layouts as well as uniform ones.
        ignore_columns: Headers of a sheet's columns to go without. Any other unknown column is refused.
        decimal: A sheet's decimal mark. Needed only where the file does not show it.
    """

    generator_keywords = ("cities", "mixed")
    formats = MappingProxyType({".tour": plans.tour_file})

    def __init__(
        self,
        cities: checks.Count = 20,
        mixed: bool = False,
        *,
        ignore_columns: str | Sequence[str] = (),
        decimal: Literal[".", ","] | None = None,
    ) -> None:
        self.cities = checks.count("cities", cities, 2, MAX_NODES)
        self.mixed = checks.flag("mixed", mixed)
        self.form = sheet_format(ignore_columns, decimal)
        super().__init__(self.cities, nodes=2, focus=2, node_state=2, context=2)

    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        points = layouts.points(count, self.cities, rng) if self.mixed else rng.random((count, self.cities, 2))
        return {"points": torch.from_numpy(points)}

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
        tours = baselines.farthest_insertion(baselines.gaps_between(instance["points"]))
        return lambda step, state: tours[:, step]

    def read_all(self, paths: Sequence[Path]) -> list[Problem]:
        maps = instances.read(paths, "TSP", self.form)
        return [Problem(each.name, {"points": into_square(each.flat())[0][None]}, each) for each in maps]

    def solution(self, problem: Problem, actions: Tensor) -> list[int]:
        """The cities in order, from the depot if the file names one, and otherwise from city 0."""
        return _from_depot(problem, actions.tolist())

    def cycles(self, problem: Problem, solution: Any) -> list[list[int]]:
        return [solution]

    def baselines(self, problem: Problem) -> dict[str, Any]:
        ways = torch.from_numpy(problem.source.distances())
        tour = baselines.farthest_insertion((ways + ways.T)[None])[0].tolist()
        return {"farthest_insertion": _from_depot(problem, tour)}

    def improve(self, problem: Problem, solution: Any, effort: Effort, rng: Random) -> list[int]:
        return _from_depot(problem, tour_search.improve(problem.source.distances(), solution, effort, rng))

    def check(self, problem: Problem, solution: Any) -> float:
        check_visits(solution, range(len(problem.source)))
        return float(problem.source.length(solution))


def _from_depot(problem: Problem, tour: list[int]) -> list[int]:
    """The same tour from the depot, in its shorter direction."""
    cut = (directed := problem.source.directed(tour)).index(problem.source.depot)
    return [*directed[cut:], *directed[:cut]]
