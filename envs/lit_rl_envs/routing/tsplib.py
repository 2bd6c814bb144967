"""TSPLIB and CVRPLIB files (Reinelt 1995), parsed by `vrplib`.

That library takes only one spelling, keeps the last of two equal keywords and drops the nodes' numbers. So the text is
checked and respelled first.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from vrplib.parse import parse_vrplib

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import KNOWN_COSTS, NOTES, Floats, advice_on, located, number, whole
from lit_rl_envs.routing.maps import METRICS, Map, check_kind

SPECIFICATIONS = ("TYPE", "DIMENSION", "EDGE_WEIGHT_TYPE", "CAPACITY")
SECTIONS = ("NODE_COORD_SECTION", "DEMAND_SECTION", "DEPOT_SECTION")
MATRIX = ("EDGE_WEIGHT_FORMAT", "EDGE_WEIGHT_SECTION")
"""`vrplib` knows only two of the nine formats, so these are read here."""
HARMLESS = (*map(str.upper, (*NOTES, *KNOWN_COSTS)), "DISPLAY_DATA_TYPE", "DISPLAY_DATA_SECTION")

_KNOWN = {*SPECIFICATIONS, *SECTIONS, *MATRIX, "NODE_COORD_TYPE", *HARMLESS, "EOF"}
_KEYWORD = re.compile(r"([a-z]\w*)(?:[:=\s;,]+(.*))?", re.IGNORECASE)
_NO_TITLE = re.compile(r".*[:=].*|\w+[\s;,]+[\d.,]+|\w+_section|[-\d\s.,;]*\d", re.IGNORECASE)


def is_tsplib(text: str, suffix: str) -> bool:
    """Whether a file is meant to be one, and not a sheet."""
    has_keyword = re.search(r"(?im)^\W*(\w+_section|(name|type|dimension) *[:=])", text[:100_000])
    return suffix.lower() in (".tsp", ".atsp", ".vrp") or bool(has_keyword)


def parse(text: str, stem: str, kind: str) -> Map:
    """The instance of `kind`, "TSP" or "CVRP"."""
    values, respelled, weights = _respelled(text, kind)
    data = parse_vrplib(respelled, compute_edge_weights=False)
    if kind == "TSP" and (loads := data.keys() & {"demand", "capacity"}):
        raise InputError(f"{min(loads).upper()} belongs to a CVRP instance, but the checkpoint solves TSP.")
    if not data.keys() & {"type", "demand", "capacity"}:
        check_kind("TSP", kind)
    found = Map(values.get("NAME") or stem)
    _read_ways(found, data, weights, values.get("EDGE_WEIGHT_FORMAT", "").upper())
    if depots := [int(index) + 1 for index in data.get("depot", ())]:  # vrplib has subtracted 1
        if len(depots) > 1 or depots[0] not in found.numbers:
            raise InputError(f"DEPOT_SECTION must name one of the nodes, not {depots}.")
        found.depot = found.numbers.index(depots[0])
    if kind == "CVRP":
        demands = _by_node(data.get("demand", []), 1)
        if odd := demands.keys() ^ set(found.numbers):
            other = "EDGE_WEIGHT_SECTION" if weights else "NODE_COORD_SECTION"
            raise InputError(f"node {min(odd)} must be in both {other} and DEMAND_SECTION.")
        found.demand = [whole(row[0], f"line {line}: a demand") for line, row in demands.values()]
        found.capacity = whole(data.get("capacity", "missing"), "CAPACITY", 1)
    return found


def _read_ways(found: Map, data: dict[str, Any], weights: list[float], form: str) -> None:
    """Give a map its nodes, and their coordinates, their matrix or both."""
    metric = str(data.get("edge_weight_type", "EXPLICIT" if weights else "")).upper()
    if "node_coord" not in data and not weights:
        raise InputError("the file has no NODE_COORD_SECTION or EDGE_WEIGHT_SECTION.")
    if metric not in (*METRICS, "EXPLICIT"):
        raise InputError(f"EDGE_WEIGHT_TYPE must be one of {', '.join(METRICS)}, EXPLICIT, not {metric or 'missing'}.")
    if len({metric == "EXPLICIT", bool(weights), bool(weights) or form not in ("", "FUNCTION")}) > 1:
        raise InputError("EDGE_WEIGHT_SECTION, the EDGE_WEIGHT_TYPE EXPLICIT and a matrix's format go together.")
    nodes = _by_node(data.get("node_coord", []), 2)
    count = whole(data.get("dimension", len(nodes) or "missing"), "DIMENSION")
    if nodes and count != len(nodes):
        raise InputError(f"DIMENSION is {count}, but {len(nodes)} nodes have coordinates.")
    if nodes:
        found.points = np.array(
            [[number(x, f"line {line}: a coordinate") for x in row] for line, row in nodes.values()]
        )
    if weights:
        found.matrix = _matrix(weights, form, count)
    else:
        found.metric = metric
    found.numbers = [*nodes] or [*range(1, count + 1)]


def _matrix(weights: list[float], form: str, count: int) -> Floats:
    if not (parts := re.fullmatch("FULL_MATRIX|(UPPER|LOWER)(_DIAG)?_(ROW|COL)", form)):
        raise InputError(f"EDGE_WEIGHT_FORMAT must be such as FULL_MATRIX or LOWER_DIAG_ROW, not {form or 'missing'}.")
    side, diagonal, order = parts.groups()
    if len(weights) != (size := count * (count + (1 if diagonal else -1)) // 2 if side else count**2):
        raise InputError(f"EDGE_WEIGHT_SECTION has {len(weights):,} numbers, but {count} nodes need {size:,}.")
    if not side:
        return np.reshape(weights, (count, count))
    # The columns of one triangle are the rows of the other.
    is_upper, matrix = (side == "UPPER") == (order == "ROW"), np.zeros((count, count))
    rows, columns = np.triu_indices(count, not diagonal) if is_upper else np.tril_indices(count, -(not diagonal))
    matrix[rows, columns] = matrix[columns, rows] = weights
    return matrix


def _respelled(text: str, kind: str) -> tuple[dict[str, str], str, list[float]]:
    """Each keyword's value, what is used of the text as `vrplib` takes it, and a matrix's numbers.

    Values are put in lower case, so that none is taken for EOF or a section.
    """
    values: dict[str, str] = {}
    rows, weights, section = [], [], None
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
            if content and section == "EDGE_WEIGHT_SECTION":
                weights += [number(word, "a distance", -math.inf, math.inf) for word in _words(content)]
    header = [f"{key}: {values[key].lower()}" for key in SPECIFICATIONS if values.get(key)]
    return values, "\n".join(header + rows), weights


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The numbered lines, without empty ones, comments and the title above the first keyword."""
    begun = False
    for line, raw in enumerate(text.splitlines(), 1):
        if (content := raw.strip(" \t\xa0;,\x1a\ufeff")) and not content.startswith("#"):
            keyword = _KEYWORD.fullmatch(content)
            if begun := begun or bool(_NO_TITLE.fullmatch(content) or (keyword and keyword[1].upper() in _KNOWN)):
                yield line, content


def _check_keyword(key: str, value: str, kind: str) -> None:
    if key not in _KNOWN:
        advice = advice_on(key, (*SPECIFICATIONS, *SECTIONS))
        raise InputError(f"{key[:60]} is a constraint that solutions would not keep, or no keyword at all. {advice}")
    if key == "NODE_COORD_TYPE" and value.upper() not in ("TWOD_COORDS", "NO_COORDS"):
        raise InputError(f"{key} must be TWOD_COORDS or NO_COORDS, not {value[:60]!r}.")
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
