"""PyVRP's iterated local search for vehicle routes (Wouda et al. 2024), from routes that are good already."""

import warnings
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from lit_rl_datamodules import Effort
from lit_rl_envs.reading import Floats

EDGE_UNITS = 10_000
"""PyVRP takes whole numbers, so distances are scaled until the first routes' mean edge is this long."""
LOAD_UNITS = 1000
"""Likewise, loads are multiplied until the mean demand is at least this, since the penalty is for one unit."""
PENALTY = 12.0
"""The mean edges that a mean demand over the capacity costs at first. PyVRP's own start is too high for a short run."""
HISTORY = 50
"""How many iterations back PyVRP compares a solution. Its own 300 suit longer runs."""


def improve(
    distances: Floats, demand: Sequence[int], capacity: int, routes: list[list[int]], effort: Effort, rng: Random
) -> list[list[int]]:
    """Routes from node 0, by [N, N] distances."""
    import pyvrp  # slow to import
    from pyvrp.exceptions import PenaltyBoundWarning

    walk = [node for route in routes for node in (0, *route)]
    if not (edge := distances[walk, np.roll(walk, -1)].mean()):
        return routes
    # No better solution has an edge that is longer than this whole one.
    ways: Any = (distances.clip(None, edge * len(walk)) * (EDGE_UNITS / edge)).round().astype(np.int64)
    mean_demand = max(1.0, sum(demand) / (len(demand) - 1))
    factor = max(1, round(LOAD_UNITS / mean_demand))
    data = pyvrp.ProblemData(
        [pyvrp.Location(0, 0) for _ in demand],
        [pyvrp.Client(node, [factor * demand[node]]) for node in range(1, len(demand))],
        [pyvrp.Depot(0)],
        [pyvrp.VehicleType(min(len(demand) - 1, 2 * len(routes) + 3), [factor * capacity])],
        [ways],
        [np.zeros_like(ways)],
    )
    penalty = PENALTY * EDGE_UNITS / (factor * mean_demand)

    class Penalties(pyvrp.PenaltyParams):
        def midpoint_penalties(self, data: pyvrp.ProblemData) -> tuple[list[float], float, float]:
            return [penalty], penalty, penalty

    params = pyvrp.SolveParams(
        ils=pyvrp.IteratedLocalSearchParams(history_length=HISTORY),
        penalty=Penalties(min_penalty=penalty / 1000, max_penalty=penalty * 1000),
    )
    start = pyvrp.Solution(data, [[node - 1 for node in route] for route in routes])
    steps = iter(effort.at_most(10 * len(demand) ** 2))
    with warnings.catch_warnings(action="ignore", category=PenaltyBoundWarning):
        found = pyvrp.solve(data, lambda _: next(steps, None) is None, rng.getrandbits(31), False, False, params, start)
    return [[visit.idx + 1 for visit in route if visit.is_client()] for route in found.best.routes()]
