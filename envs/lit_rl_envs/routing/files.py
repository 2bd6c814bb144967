"""TSPLIB and CVRPLIB files (Reinelt 1995), and JSON lists of coordinates."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules import InputError
from lit_rl_envs.plane import MAX_NODES
from lit_rl_envs.reading import listed, located, need, number, point, records, text_of, whole
from lit_rl_envs.routing.metrics import METRICS, degrees

Rows = list[tuple[int, list[str]]]
"""A section's line numbers and words."""

_SECTIONS = ("node_coord", "demand", "depot", "display_data", "edge_weight")
_CONSTRAINTS = ("distance", "service_time", "vehicles")
_KEYWORD = re.compile(r"([a-z]\w*)\s*(?:[:=\s]\s*(.*))?", re.IGNORECASE)


@dataclass
class Map:
    """An instance in its file's units. Nodes count from 0 in the order of their numbers."""

    name: str
    points: NDArray[np.float64]
    metric: str = "EXACT"
    demand: list[int] = field(default_factory=list)
    capacity: int = 0
    depot: int = 0

    def flat(self) -> NDArray[np.float64]:
        """[N, 2] The points in a plane. Places on the globe keep their distance and bearing from their middle."""
        if self.metric != "GEO":
            return self.points
        latitude, longitude = np.radians(degrees(self.points)).T
        places = np.stack(
            [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
        )
        x, y, z = places.mean(1)
        middle, turn = np.arctan2(z, np.hypot(x, y)), longitude - np.arctan2(y, x)
        east = np.cos(latitude) * np.sin(turn)
        north = np.cos(middle) * np.sin(latitude) - np.sin(middle) * np.cos(latitude) * np.cos(turn)
        up = np.sin(middle) * np.sin(latitude) + np.cos(middle) * np.cos(latitude) * np.cos(turn)
        arc, bearing = np.arctan2(np.hypot(east, north), up), np.arctan2(north, east)
        return np.stack([arc * np.cos(bearing), arc * np.sin(bearing)], 1)


def read(path: Path, kind: str) -> list[Map]:
    """The feasible instances of `kind`, "TSP" or "CVRP", in a file."""
    with located(path):
        text = text_of(path)
        if not text.lstrip().startswith(("[", "{")):
            return [_feasible(_from_tsplib(text, path.stem, kind), kind)]
        maps = []
        for name, record in records(text, path.stem):
            with located(name):
                maps.append(_feasible(_from_json(name, record, kind), kind))
        return maps


def _from_json(name: str, record: dict[str, Any], kind: str) -> Map:
    _check_kind("CVRP" if "demand" in record else "TSP", kind)
    if extra := [key for key in (*_CONSTRAINTS, "time_windows") if record.get(key)]:
        raise InputError(f"`{extra[0]}` is a constraint that solutions would not keep. Remove it to go without.")
    found = Map(name, np.array([point(each, "a point") for each in listed(need(record, "coords"), "`coords`")]))
    if kind == "CVRP":
        found.demand = [whole(each, "a demand") for each in listed(record["demand"], "`demand`", len(found.points))]
        found.capacity = whole(need(record, "capacity"), "`capacity`", 1)
        found.depot = whole(record.get("depot", 0), "`depot`")
    return found


def _from_tsplib(text: str, stem: str, kind: str) -> Map:
    header, sections = _parse(text)
    _check_kind((header.get("type") or ("CVRP" if "demand" in sections else "TSP")).split()[0].upper(), kind)
    metric = header.get("edge_weight_type", "").upper()
    if metric == "EXPLICIT" or "node_coord" not in sections:
        cause = "gives distances as a matrix" if "edge_weight" in sections else "has no NODE_COORD_SECTION"
        raise InputError(f"the file {cause}, but the policy needs the coordinates that distances come from.")
    if metric not in METRICS:
        raise InputError(f"EDGE_WEIGHT_TYPE must be one of {', '.join(METRICS)}, not {metric or 'missing'}.")
    extra = [f"{name}_SECTION" for name in sections if name not in _SECTIONS] + [*filter(header.get, _CONSTRAINTS)]
    if extra:
        raise InputError(f"{extra[0].upper()} is a constraint that solutions would not keep. Remove it to go without.")
    coordinates = _by_node(sections["node_coord"], 2)
    if "dimension" in header and whole(header["dimension"], "DIMENSION") != len(coordinates):
        raise InputError(f"DIMENSION is {header['dimension']}, but {len(coordinates)} nodes have coordinates.")
    points = [[number(word, f"line {line}: a coordinate") for word in words] for line, words in coordinates.values()]
    found = Map(header.get("name") or stem, np.array(points), metric)
    if kind == "CVRP":
        demands = _by_node(sections.get("demand", []), 1)
        if odd := demands.keys() ^ coordinates.keys():
            raise InputError(f"node {min(odd)} must be in both NODE_COORD_SECTION and DEMAND_SECTION.")
        found.demand = [whole(words[0], f"line {line}: a demand") for line, words in demands.values()]
        found.capacity = whole(header.get("capacity", "missing"), "CAPACITY", 1)
        depots = [whole(word, f"line {at}: a depot", -1) for at, words in sections.get("depot", []) for word in words]
        depots = [node for node in depots if node != -1] or list(coordinates)[:1]
        if len(depots) != 1 or depots[0] not in coordinates:
            raise InputError(f"DEPOT_SECTION must name one of the nodes, not {depots}.")
        found.depot = list(coordinates).index(depots[0])
    return found


def _parse(text: str) -> tuple[dict[str, str], dict[str, Rows]]:
    header: dict[str, str] = {}
    sections: dict[str, Rows] = {}
    rows: Rows | None = None
    for line, raw in enumerate(text.splitlines(), 1):
        content = raw.strip(" \t\xa0;,\x1a")
        keyword = _KEYWORD.fullmatch(content)
        key = keyword[1].lower() if keyword else ""
        if key == "eof":
            rows = None
        elif key.endswith("_section"):
            if (name := key.removesuffix("_section")) in sections:
                raise InputError(f"line {line}: {key.upper()} comes twice. Give each instance a file of its own.")
            rows = sections[name] = []
        elif keyword:
            header[key] = (keyword[2] or "").strip()
        elif rows is not None and content and not content.startswith("#"):
            rows.append((line, _words(content)))
    return header, sections


def _words(content: str) -> list[str]:
    """Where something else separates the values, a comma is a decimal one, unless it may mark thousands."""
    words = re.split(r",?[\s;]+", content)
    if len(words) == 1:
        return content.split(",")
    return [word if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", word) else word.replace(",", ".") for word in words]


def _by_node(rows: Rows, width: int) -> dict[int, tuple[int, list[str]]]:
    """Each node's line number and `width` values, in the order of the nodes' numbers."""
    found = {}
    for line, words in rows:
        if len(words) != 1 + width:
            raise InputError(f"line {line} must hold a node's number and {width} more, with spaces between them.")
        if (node := whole(words[0], f"line {line}: a node's number")) in found:
            raise InputError(f"line {line}: node {node} comes twice.")
        found[node] = line, words[1:]
    return dict(sorted(found.items()))


def _check_kind(found: str, wanted: str) -> None:
    if found != wanted:
        raise InputError(f"this is a {found} instance, but the checkpoint solves {wanted}.")


def _feasible(found: Map, kind: str) -> Map:
    if not 2 <= len(found.points) <= MAX_NODES:
        raise InputError(f"there are {len(found.points):,} nodes. From 2 to {MAX_NODES:,} can be solved.")
    if kind == "CVRP":
        if found.depot >= len(found.points) or found.demand[found.depot]:
            raise InputError(f"the depot (index {found.depot}) must be a node whose demand is 0.")
        if (most := max(found.demand)) > found.capacity:
            index = found.demand.index(most)
            raise InputError(
                f"infeasible: the node at index {index} demands {most}, over the capacity {found.capacity}."
            )
    return found
