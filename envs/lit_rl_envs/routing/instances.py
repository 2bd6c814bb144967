"""Reads routing instances from TSPLIB, JSON or CSV files, and checks that they can be solved."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs import sheets
from lit_rl_envs.plane import MAX_NODES
from lit_rl_envs.reading import (
    KNOWN_COSTS,
    MAX_NUMBER,
    Floats,
    fields,
    listed,
    located,
    need,
    number,
    opened,
    parse_records,
    point,
    refuse_repeats,
    whole,
)
from lit_rl_envs.routing import distances, stops, tsplib
from lit_rl_envs.routing.maps import EARTH_RADIUS, METRICS, Map, check_kind

LEAST_GAP = 3.0
"""The least mean distance between neighbours. Rounding to whole numbers changes a shorter one by a tenth or more."""
STRAY_MINUTES = 0.05
"""The share of GEO coordinates that may have 60 minutes or more. Decimal degrees are told by having about 40%."""


def read(paths: Sequence[Path], kind: str, form: stops.Format) -> list[Map]:
    """The feasible instances of `kind`, "TSP" or "CVRP". A sheet of stops takes the sheet of distances between them."""
    found: list[tuple[Path, Map]] = []
    listed_stops, tables = [], []
    for path in paths:
        with opened(path) as text:
            is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("[", "{"))
            if not is_json and (path.suffix.lower() in (".csv", ".tsv") or not tsplib.is_tsplib(text, path.suffix)):
                if line := stops.header_line(sheet := sheets.parse(text)):
                    listed_stops.append(each := stops.parse(sheet, line, path.stem, kind, form))
                else:
                    tables.append(each := distances.parse(sheet, path.stem, form.decimal))
                found.append((path, each))
            elif not is_json:
                found.append((path, tsplib.parse(text, path.stem, kind)))
        if is_json:
            found += [(path, each) for each in parse_records(path, lambda name, record: _from_json(name, record, kind))]
    used = [table for each in listed_stops if (table := _take_distances(each, tables)) is not None]
    kept = [(path, each) for path, each in found if each not in used]
    for path, each in kept:
        with located(path if each.name == path.stem else f"{path}: {each.name}"):
            if listed_stops and any(table not in used for table in tables):
                known = {name.lower() for table in tables for name in table.names}
                stray = next((name for own in listed_stops for name in own.names if name.lower() not in known), "")
                raise InputError(f"the stops and their distances have other names, such as {stray[:60]!r}.")
            _check(each, kind, form)
    return [each for _, each in kept]


def _take_distances(found: Map, tables: Sequence[Map]) -> Map | None:
    """Give listed stops their part of the table that has all their names, or that has no names and their number."""
    for table, given in product(tables, [found.names, *found.aliases]):
        names, place = [name.lower() for name in given], {name.lower(): at for at, name in enumerate(table.names)}
        if names and place.keys() >= set(names):
            refuse_repeats(names, f"in {found.name}, the stop")
            order = [place[name] for name in names]
        elif not place and len(table) == max(len(found), len(found.demand), len(names)):
            order = [*range(len(table))]
        else:
            continue
        assert table.matrix is not None
        found.matrix = table.matrix[np.ix_(order, order)]
        return table
    return None


def _from_json(name: str, given: Any, kind: str) -> Map:
    keys = ("coords", "distance_matrix", "names", "demand", "capacity", "depot")
    record, found = fields(given, "the instance", keys, KNOWN_COSTS), Map(name)
    check_kind("CVRP" if record.keys() & {"demand", "capacity"} else "TSP", kind)
    if "coords" in record or "distance_matrix" not in record:
        found.points = np.array([point(each, "a point") for each in listed(need(record, "coords"), "`coords`")])
    if "distance_matrix" in record:
        rows = listed(record["distance_matrix"], "`distance_matrix`", len(found) or None)
        rows = [listed(row, "a row of `distance_matrix`", len(rows)) for row in rows]
        found.matrix = np.array([[number(each, "a distance") for each in row] for row in rows])
    if "names" in record:
        found.names = [*map(str, listed(record["names"], "`names`"))]
        if len(found.names) != len(found):
            raise InputError(f"there are {len(found.names)} `names` for {len(found)} nodes.")
    found.depot = whole(record.get("depot", 0), "`depot`")
    if kind == "CVRP":
        found.demand = [whole(each, "a demand") for each in listed(need(record, "demand"), "`demand`", len(found))]
        found.capacity = whole(need(record, "capacity"), "`capacity`", 1)
    return found


def _check(found: Map, kind: str, form: stops.Format) -> None:
    if (found.demand or found.names) and not len(found):
        raise InputError("the stops have no coordinates. Add lat and lon, or give a sheet of their distances too.")
    if not 2 <= len(found) <= MAX_NODES:
        raise InputError(f"there are {len(found):,} nodes. From 2 to {MAX_NODES:,} can be solved.")
    if found.depot >= len(found):
        raise InputError(f"the depot (index {found.depot}) must be one of the nodes.")
    if kind == "CVRP":
        _check_loads(found, form)
    if found.matrix is not None:
        ways = found.distances()
        if len(odd := np.argwhere(~((ways >= 0) & (ways <= MAX_NUMBER)))):
            start, end = map(found.label, odd[0].tolist())
            raise InputError(f"the distance from {start!r} to {end!r} must be from 0 to {MAX_NUMBER:g}.")
    elif found.points is not None:
        if found.metric in ("GEO", "GREAT_CIRCLE"):
            _check_degrees(found.points, found.metric)
        if found.metric not in ("EXACT", "GREAT_CIRCLE"):
            _check_rounding(found, found.points)


def _check_loads(found: Map, form: stops.Format) -> None:
    if not found.demand:
        raise InputError("routes need demands too. Give a sheet of the stops, with the columns name and demand.")
    if found.demand[found.depot]:
        raise InputError(f"the depot (index {found.depot}) must be a node whose demand is 0.")
    most, capacity = max(found.demand), found.capacity * found.load_unit
    if form.vehicle_capacity and not np.isclose(form.vehicle_capacity, capacity):
        raise InputError(f"the file has the capacity {capacity:g}. Leave `vehicle_capacity` out.")
    if most > found.capacity:
        node = found.demand.index(most)
        where = repr(found.names[node]) if found.names else f"the node at index {node}"
        raise InputError(f"infeasible: {where} demands {most * found.load_unit:g}, over the capacity {capacity:g}.")


def _check_degrees(points: Floats, metric: str) -> None:
    if (latitude := np.abs(points[:, 0]).max()) > 90:
        raise InputError(f"{metric} has the latitude first, which cannot be {latitude:g}.")
    if metric == "GEO" and (strays := np.abs(points) % 1 > 0.6 + 1e-9).mean() > STRAY_MINUTES:
        raise InputError(
            f"GEO reads a coordinate as degrees and minutes, DDD.MM, which {points[strays][0]:g} cannot be. "
            "For decimal degrees, set EDGE_WEIGHT_TYPE to GREAT_CIRCLE."
        )


def _check_rounding(found: Map, given: Floats) -> None:
    """Refuse fractional coordinates, such as degrees, whose distances the format's rounding would drown."""
    points, rows = np.unique(given, axis=0, return_index=True)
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
