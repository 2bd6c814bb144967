"""A signal on a graph, from a file or made up."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import fields, listed, need, number, opened, records, refuse_repeats, whole


class Signal(NamedTuple):
    edges: NDArray[np.int64]
    """[2, E] From source to target."""
    values: NDArray[np.float64]
    """[T, N]"""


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
    return Signal(np.array(edges, np.int64).reshape(-1, 2).T, np.array(values))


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
