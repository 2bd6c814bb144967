"""TSPLIB and CVRPLIB files (Reinelt 1995), parsed by `vrplib`.

That library takes only one spelling, keeps the last of two equal keywords and drops the nodes' numbers. So the text is
checked and respelled first.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from vrplib.parse import parse_vrplib

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import KNOWN_COSTS, NOTES, advice_on, located, number, whole
from lit_rl_envs.routing.maps import METRICS, Map, check_kind

SPECIFICATIONS = ("TYPE", "DIMENSION", "EDGE_WEIGHT_TYPE", "CAPACITY")
SECTIONS = ("NODE_COORD_SECTION", "DEMAND_SECTION", "DEPOT_SECTION")
FIXED = {"EDGE_WEIGHT_FORMAT": "FUNCTION", "NODE_COORD_TYPE": "TWOD_COORDS"}
"""Keywords that are allowed only with this value, which says what is assumed anyway."""
HARMLESS = (*map(str.upper, (*NOTES, *KNOWN_COSTS)), "DISPLAY_DATA_TYPE", "DISPLAY_DATA_SECTION")

_KNOWN = {*SPECIFICATIONS, *SECTIONS, *FIXED, *HARMLESS, "EOF"}
_KEYWORD = re.compile(r"([a-z]\w*)(?:[:=\s;,]+(.*))?", re.IGNORECASE)
_NO_TITLE = re.compile(r".*[:=].*|\w+[\s;,]+[\d.,]+|\w+_section|[-\d\s.,;]*\d", re.IGNORECASE)


def parse(text: str, stem: str, kind: str) -> Map:
    """The instance of `kind`, "TSP" or "CVRP"."""
    name, respelled = _respelled(text, kind)
    data = parse_vrplib(respelled, compute_edge_weights=False)
    if kind == "TSP" and (loads := data.keys() & {"demand", "capacity"}):
        raise InputError(f"{min(loads).upper()} belongs to a CVRP instance, but the checkpoint solves TSP.")
    if not data.keys() & {"type", "demand", "capacity"}:
        check_kind("TSP", kind)
    if "node_coord" not in data:
        raise InputError("the file has no NODE_COORD_SECTION, but the policy needs coordinates.")
    if (metric := str(data.get("edge_weight_type", "")).upper()) not in METRICS:
        raise InputError(f"EDGE_WEIGHT_TYPE must be one of {', '.join(METRICS)}, not {metric or 'missing'}.")
    coordinates = _by_node(data["node_coord"], 2)
    if "dimension" in data and whole(data["dimension"], "DIMENSION") != len(coordinates):
        raise InputError(f"DIMENSION is {data['dimension']}, but {len(coordinates)} nodes have coordinates.")
    points = [[number(value, f"line {line}: a coordinate") for value in row] for line, row in coordinates.values()]
    found = Map(name or stem, np.array(points), metric)
    if depots := [int(index) + 1 for index in data.get("depot", ())]:  # vrplib has subtracted 1
        if len(depots) > 1 or depots[0] not in coordinates:
            raise InputError(f"DEPOT_SECTION must name one of the nodes, not {depots}.")
        found.depot = list(coordinates).index(depots[0])
    if kind == "CVRP":
        demands = _by_node(data.get("demand", []), 1)
        if odd := demands.keys() ^ coordinates.keys():
            raise InputError(f"node {min(odd)} must be in both NODE_COORD_SECTION and DEMAND_SECTION.")
        found.demand = [whole(row[0], f"line {line}: a demand") for line, row in demands.values()]
        found.capacity = whole(data.get("capacity", "missing"), "CAPACITY", 1)
    return found


def _respelled(text: str, kind: str) -> tuple[str, str]:
    """The instance's name, and what is used of the text as `vrplib` takes it.

    Values are put in lower case, so that none is taken for EOF or a section.
    """
    values: dict[str, str] = {}
    rows, section = [], None
    for line, content in _lines(text):
        with located(f"line {line}"):
            if keyword := _KEYWORD.fullmatch(content):
                key, value = keyword[1].upper(), keyword[2] or ""
                _check_keyword(key, value, kind)
                if key in values and key not in ("COMMENT", "EOF"):
                    raise InputError(f"{key} comes twice. Give it once, and each instance a file of its own.")
                values[key] = value
                if key.endswith("_SECTION") or key == "EOF":
                    section = None if key == "EOF" else key
                rows += [key] if key in SECTIONS else []
                content = value if key.endswith("_SECTION") else ""
            if content and section is None:
                raise InputError(f"{content[:60]!r} is neither a keyword nor in a section.")
            if content and section in SECTIONS:
                rows += _rows(content, line, section)
    header = [f"{key}: {values[key].lower()}" for key in SPECIFICATIONS if values.get(key)]
    return values.get("NAME", ""), "\n".join(header + rows)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The numbered lines, without empty ones, comments and the title above the first keyword."""
    begun = False
    for line, raw in enumerate(text.splitlines(), 1):
        if (content := raw.strip(" \t\xa0;,\x1a\ufeff")) and not content.startswith("#"):
            keyword = _KEYWORD.fullmatch(content)
            if begun := begun or bool(_NO_TITLE.fullmatch(content) or (keyword and keyword[1].upper() in _KNOWN)):
                yield line, content


def _check_keyword(key: str, value: str, kind: str) -> None:
    if key == "EDGE_WEIGHT_SECTION" or (key, value.upper()) == ("EDGE_WEIGHT_TYPE", "EXPLICIT"):
        raise InputError(
            f"the file gives distances as a matrix ({key}), but the policy needs the coordinates that they come from."
        )
    if key not in _KNOWN:
        advice = advice_on(key, (*SPECIFICATIONS, *SECTIONS))
        raise InputError(f"{key[:60]} is a constraint that solutions would not keep, or no keyword at all. {advice}")
    if key in FIXED and value.upper() != FIXED[key]:
        raise InputError(f"{key} must be {FIXED[key]}, not {value[:60]!r}.")
    if key == "TYPE" and value:
        check_kind(value.split()[0].upper(), kind)


def _rows(content: str, line: int, section: str) -> list[str]:
    """`vrplib` drops a row's first value, so a 0 goes before the line's number and the node's."""
    words = _words(content)
    if section == "DEPOT_SECTION":
        return [str(whole(word, "a depot", -1)) for word in words]
    if ":" in content or "" in words or len(words) == 1:
        raise InputError(f"{content[:60]!r} is no row of a node's number and its values.")
    return [f"0 {line} {' '.join(words).lower()}"]


def _words(content: str) -> list[str]:
    """Where something else separates the values, a comma is a decimal one, unless it may mark thousands."""
    words = re.split(r",?[\s;]+", content)
    if len(words) == 1:
        return content.split(",")
    return [word if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", word) else word.replace(",", ".") for word in words]


def _by_node(section: Any, width: int) -> dict[int, tuple[int, list[Any]]]:
    """Each node's line number and `width` values, in the order of the nodes' numbers."""
    found = {}
    for first, given, *values in section.tolist() if isinstance(section, np.ndarray) else section:
        line = int(first)
        if len(values) != width:
            raise InputError(f"line {line} must hold a node's number and {width} more, with spaces between them.")
        if (node := whole(given, f"line {line}: a node's number")) in found:
            raise InputError(f"line {line}: node {node} comes twice.")
        found[node] = line, values
    return dict(sorted(found.items()))
