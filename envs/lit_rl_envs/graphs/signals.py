"""A signal on a graph, from a file or made up."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules import InputError
from lit_rl_envs import matrices, sheets
from lit_rl_envs.reading import Floats, fields, listed, need, number, opened, records, refuse_repeats, whole

_TIMES = "time|date|hour|day|week|month|year|step|period"


class Signal(NamedTuple):
    edges: NDArray[np.int64]
    """[2, E] From source to target."""
    values: NDArray[np.float64]
    """[T, N]"""
    weights: NDArray[np.float64] | None = None
    """[E] By default all are 1."""
    names: Sequence[str] = ()


def of(data: str | Path | None, adjacency: str | Path | None, decimal: str | None = None) -> Signal:
    """From a JSON file or a pair of CSV files, or else made up."""
    if (data is not None and Path(data).suffix.lower() in (".csv", ".tsv")) if adjacency is None else data is None:
        raise InputError("A CSV file of values, as `data`, and one of edges, as `adjacency`, go together. Give both.")
    if decimal and adjacency is None:
        raise InputError("`decimal` is for CSV files.")
    if data is None:
        return generate(0)
    return read(Path(data)) if adjacency is None else read_pair(Path(data), Path(adjacency), decimal)


def generate(seed: int, nodes: int = 20, steps: int = 500) -> Signal:
    """Each node follows its own past, its three nearest neighbours' and a season, with noise."""
    rng = np.random.default_rng(seed)
    places = rng.random((nodes, 2))
    nearest = np.linalg.norm(places[:, None] - places, axis=2).argsort(1)[:, 1:4]
    values, phases = np.zeros((steps, nodes)), 2 * np.pi * places[:, 0]
    for step in range(2, steps):
        own, pull = 0.4 * values[step - 1] - 0.3 * values[step - 2], np.tanh(2 * values[step - 1][nearest]).mean(1)
        values[step] = own + 0.7 * pull + 0.4 * np.sin(step / 4 + phases) + rng.normal(0, 0.3, nodes)
    return Signal(np.stack([nearest.ravel(), np.arange(nodes).repeat(3)]), values)


def read(path: Path) -> Signal:
    """JSON with `FX`, a row of values for each time, and `edges`, pairs of columns or of names in `node_ids`."""
    with opened(path) as text:
        (_, given), *others = records(text, path.stem)
        record = fields(given, "the graph", ("FX", "edges", "node_ids"))
        rows = listed(need(record, "FX"), "`FX`")
        if others or not rows or not listed(rows[0], "a row of `FX`"):
            raise InputError("the file must hold one graph, with some values in `FX`.")
        count, values = len(rows[0]), []
        for step, row in enumerate(rows):
            cells = listed(row, f"row {step} of `FX`", count)
            values.append([number(cell, f"each value in row {step} of `FX`") for cell in cells])
        names = _named_columns(record.get("node_ids") or {}, count)
        pairs = [listed(edge, "an edge", 2) for edge in listed(need(record, "edges"), "`edges`")]
        ends = {str(end) for pair in pairs for end in pair}
        if ends - names.keys() and any(str(names[end]) != end for end in ends & names.keys() if end.isdecimal()):
            raise InputError(f"`node_ids` are numbers, so edges must use them, but {min(ends - names.keys())} is none.")
        edges = [[_column(end, names, count) for end in pair] for pair in pairs]
    by_column = {column: name for name, column in names.items()}
    return Signal(
        np.array(edges, np.int64).reshape(-1, 2).T,
        np.array(values),
        None,
        [by_column.get(at, str(at)) for at in range(count)],
    )


def read_pair(series: Path, adjacency: Path, decimal: str | None) -> Signal:
    """CSV files: a row of values for each time, and a row of weights for the edges from each node, 0 for none."""
    with opened(adjacency) as text:
        labels, matrix = matrices.square(sheets.parse(text), decimal)
        if not (matrix := np.nan_to_num(matrix)).min() >= 0:
            raise InputError("the weights of edges cannot be negative.")
    with opened(series) as text:
        names, values = _table(sheets.parse(text), len(matrix), decimal)
        if labels and names and (set(labels) == set(names) or not all(map(sheets.is_number, labels))):
            place = {label.lower(): at for at, label in enumerate(labels)}
            if strays := [name for name in names if name.lower() not in place]:
                raise InputError(f"the node {strays[0][:60]!r} is not in {adjacency}.")
            matrix = matrix[np.ix_(*[[place[name.lower()] for name in names]] * 2)]
    edges = np.stack(matrix.nonzero())
    return Signal(edges, values, matrix[*edges], names or labels)


def _table(sheet: sheets.Sheet, count: int, decimal: str | None) -> tuple[list[str], Floats]:
    """The names and the [T, count] values. A further first column has the times."""
    if (width := len(next(iter(sheet.rows.values())))) not in (count, count + 1):
        raise InputError(f"the table has {width} columns, but the adjacency matrix has {count} nodes.")
    rows = {line: row[-count:] for line, row in sheet.rows.items()}
    first, corner = rows[min(rows)], sheet.rows[min(rows)][0]
    has_header = any(not sheets.is_number(cell) and cell.lower() not in sheets.MISSING for cell in first)
    has_header |= width > count and not re.search(r"\d", corner)
    body = dict([*rows.items()][1:]) if has_header else rows
    values = np.array(sheets.numbers(body, sheet.separator, decimal))
    if not has_header and _are_ids(first, values[1:]):
        has_header, values, body = True, values[1:], dict([*rows.items()][1:])
    if np.isnan(values).any():
        raise InputError(f"line {[*body][np.isnan(values).any(1).argmax()]} lacks a value.")
    if width > count:
        values = values[_time_order([sheet.rows[line][0] for line in body], corner)]
    return first if has_header else [], values


def _are_ids(cells: list[str], others: Floats) -> bool:
    """Whether a first row of numbers counts the nodes, or has sensors' ids, which are far from all values."""
    if not all(map(str.isdecimal, cells)) or len(set(cells)) < len(cells):
        return False
    ids = [*map(int, cells)]
    return ids in ([*range(len(ids))], [*range(1, len(ids) + 1)]) or bool(np.median(ids) > 10 * np.abs(others).max())


def _time_order(times: list[str], header: str) -> Any:
    """ISO dates, and numbers that only fall, show the order of the rows. With other times, the file's holds."""
    if all(map(sheets.is_number, times)):
        signs = set(np.sign(np.diff([*map(int, times)]))) if all(map(str.isdecimal, times)) else set()
        if signs not in ({1}, {-1}) and not re.search(_TIMES, header.lower()):
            raise InputError("the table has a column more than the adjacency matrix has nodes, which is not of times.")
        return slice(None, None, -1 if signs == {-1} else 1)
    is_iso = all(re.fullmatch(r"\d{4}-\d\d(-\d\d)?([ T]\d\d:[\d:.]+)?", time) for time in times)
    return np.argsort(times, kind="stable") if is_iso else slice(None)


def _named_columns(given: Any, count: int) -> dict[str, int]:
    """From a list with a name for each column, or from an object of names and their columns."""
    if isinstance(given, dict):
        columns = {name: whole(column, f"the column of {name!r} in `node_ids`") for name, column in given.items()}
        refuse_repeats(map(str, columns.values()), "in `node_ids`, the column")
    else:
        names = [str(name) for name in listed(given, "`node_ids`")]
        refuse_repeats(names, "in `node_ids`, the name")
        columns = {name: column for column, name in enumerate(names)}
    if (isinstance(given, list) and len(given) != count) or max(columns.values(), default=0) >= count:
        raise InputError(f"`node_ids` names {max(columns.values()) + 1} columns, but `FX` has {count}.")
    return columns


def _column(end: Any, names: dict[str, int], count: int) -> int:
    column = names.get(str(end), int(end) if str(end).isdecimal() else end)
    if isinstance(column, bool) or column not in range(count):
        raise InputError(f"an edge names {end!r}, which is neither in `node_ids` nor a column from 0 to {count - 1}.")
    return int(column)
