"""Reads routing instances from TSPLIB files or JSON, and checks that they can be solved."""

from pathlib import Path
from typing import Any

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs.plane import MAX_NODES
from lit_rl_envs.reading import KNOWN_COSTS, fields, listed, need, opened, parse_records, point, whole
from lit_rl_envs.routing import tsplib
from lit_rl_envs.routing.maps import EARTH_RADIUS, METRICS, Map, check_kind

LEAST_GAP = 3.0
"""The least mean distance between neighbours. Rounding to whole numbers changes a shorter one by a tenth or more."""
STRAY_MINUTES = 0.05
"""The share of GEO coordinates that may have 60 minutes or more. Decimal degrees are told by having about 40%."""


def read(path: Path, kind: str) -> list[Map]:
    """The feasible instances of `kind`, "TSP" or "CVRP", in a file."""
    with opened(path) as text:
        if path.suffix.lower() != ".json" and not text.lstrip().startswith(("[", "{")):
            return [_checked(tsplib.parse(text, path.stem, kind))]
    return parse_records(path, lambda name, record: _checked(_from_json(name, record, kind)))


def _from_json(name: str, given: Any, kind: str) -> Map:
    record = fields(given, "the instance", ("coords", "demand", "capacity", "depot"), KNOWN_COSTS)
    check_kind("CVRP" if record.keys() & {"demand", "capacity"} else "TSP", kind)
    found = Map(name, np.array([point(each, "a point") for each in listed(need(record, "coords"), "`coords`")]))
    found.depot = whole(record.get("depot", 0), "`depot`")
    if kind == "CVRP":
        demands = listed(need(record, "demand"), "`demand`", len(found.points))
        found.demand = [whole(each, "a demand") for each in demands]
        found.capacity = whole(need(record, "capacity"), "`capacity`", 1)
    return found


def _checked(found: Map) -> Map:
    if not 2 <= len(found.points) <= MAX_NODES:
        raise InputError(f"there are {len(found.points):,} nodes. From 2 to {MAX_NODES:,} can be solved.")
    if found.depot >= len(found.points):
        raise InputError(f"the depot (index {found.depot}) must be one of the nodes.")
    if found.demand and found.demand[found.depot]:
        raise InputError(f"the depot (index {found.depot}) must be a node whose demand is 0.")
    if (most := max(found.demand, default=0)) > found.capacity:
        index = found.demand.index(most)
        raise InputError(f"infeasible: the node at index {index} demands {most}, over the capacity {found.capacity}.")
    if found.metric == "GEO":
        _check_degrees(found)
    if found.metric != "EXACT":
        _check_rounding(found)
    return found


def _check_degrees(found: Map) -> None:
    if (latitude := np.abs(found.points[:, 0]).max()) > 90:
        raise InputError(f"GEO has the latitude first, which cannot be {latitude:g}.")
    if (strays := np.abs(found.points) % 1 > 0.6 + 1e-9).mean() > STRAY_MINUTES:
        raise InputError(
            f"GEO reads a coordinate as degrees and minutes, DDD.MM, which {found.points[strays][0]:g} cannot be. "
            "Convert decimal degrees: 48.75 is 48.45."
        )


def _check_rounding(found: Map) -> None:
    """Refuse fractional coordinates, such as degrees, whose distances the format's rounding would drown."""
    points, rows = np.unique(found.points, axis=0, return_index=True)
    if len(points) < 2 or not (points % 1).any():
        return
    x, y = found.flat()[rows].T * (EARTH_RADIUS if found.metric == "GEO" else 1)
    gaps = np.hypot(x[:, None] - x, y[:, None] - y)
    np.fill_diagonal(gaps, np.inf)
    nearest, rounded = gaps.min(1), METRICS[found.metric](points, points[gaps.argmin(1)])
    if nearest.mean() < LEAST_GAP and not np.allclose(nearest, rounded):
        raise InputError(
            f"{found.metric} rounds each distance to a whole number, but neighbours are only {nearest.mean():.2g} "
            "apart, so the rounding would decide the cost. Give the coordinates in a smaller unit, such as metres in "
            "place of degrees, or set EDGE_WEIGHT_TYPE to EXACT."
        )
