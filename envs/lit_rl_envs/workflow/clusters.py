"""Reads the machines that a workflow runs on from YAML, JSON, CSV or a dict."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules import InputError
from lit_rl_envs import sheets
from lit_rl_envs.reading import Floats, fields, listed, located, need, number, opened, refuse_repeats, whole, yaml_data

MAX_CORES = 1024
KEYS = ("name", "type", "speed", "price", "count", "cores")


class Cluster(NamedTuple):
    """An entry for each core, each of which runs one task at a time. Cores of one machine are adjacent."""

    names: list[str]
    """Of the core's machine."""
    speeds: Floats
    prices: Floats
    """The core's share of its machine's price."""
    bandwidth: float
    """Bytes a second."""

    @property
    def hosts(self) -> NDArray[np.int64]:
        """For each core, the place of its machine's first."""
        first = {name: place for place, name in reversed([*enumerate(self.names)])}
        return np.array([first[name] for name in self.names])

    @property
    def has_cores(self) -> bool:
        return len(set(self.names)) < len(self.names)


DEFAULT_CLUSTER = Cluster(["m0", "m1", "m2", "m3"], np.array([1, 1.5, 2, 3]), np.array([1, 1.5, 2, 3]), 1e8)


def is_cluster(path: Path) -> bool:
    """Whether a file describes machines, and not a workflow."""
    with opened(path) as text:
        return _is_sheet(path) or ("machines" in text.lower() and '"workflow"' not in text.lower())


def read(given: str | Path | Mapping[str, Any]) -> Cluster:
    if isinstance(given, str | Path):
        with opened(path := Path(given)) as text:
            return _cluster(_from_sheet(text) if _is_sheet(path) else yaml_data(text), "the file")
    return _cluster(given, "`machines`")


def _is_sheet(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _from_sheet(text: str) -> dict[str, Any]:
    """A row for each type of machine, under a header of `KEYS`."""
    rows, separator = sheets.parse(text)
    first = next((line for line, row in rows.items() if "speed" in map(str.lower, row)), min(rows))
    header, body = [key.lower() for key in rows[first]], {line: row for line, row in rows.items() if line > first}
    refuse_repeats(header, "the column")
    numeric = [place for place, key in enumerate(header) if key in KEYS[2:]]
    cells = ((line, row[at]) for line, row in body.items() for at in numeric)
    mark = sheets.decimal_mark(cells, separator, "Write it with two decimals or four, or without the mark")
    return {
        "machines": [
            {
                header[at]: sheets.number(line, cell, mark) if at in numeric else cell
                for at, cell in enumerate(row)
                if cell
            }
            for line, row in body.items()
        ]
    }


def _cluster(given: Any, what: str) -> Cluster:
    record = fields(given, what, ("machines", "bandwidth"))
    cores: list[tuple[str, float, float]] = []
    machines = []
    for index, entry in enumerate(listed(need(record, "machines"), "`machines`")):
        kind = fields(entry, "a machine", KEYS)
        name = str(next((kind[key] for key in ("name", "id", "type") if key in kind), f"m{index}"))
        with located(re.sub(r"\s+", " ", name[:60])):
            speed, price = number(need(kind, "speed"), "`speed`", 1e-9), number(kind.get("price", 0), "`price`", 0)
            count, each = whole(kind.get("count", 1), "`count`"), whole(kind.get("cores", 1), "`cores`", 1)
        if len(cores) + count * each > MAX_CORES:
            raise InputError(f"there may be at most {MAX_CORES:,} cores in all.")
        machines += (names := [name] if count == 1 else [f"{name}-{place + 1}" for place in range(count)])
        cores += [(machine, speed, price / each) for machine in names for _ in range(each)]
    if not 1 <= len(set(machines)) == len(machines):
        raise InputError("there must be at least one machine, and no two with the same name.")
    bandwidth = number(record.get("bandwidth", DEFAULT_CLUSTER.bandwidth), "`bandwidth`, in bytes a second,", 1e3)
    hosts, speeds, prices = zip(*cores, strict=True)
    return Cluster([*hosts], np.array(speeds), np.array(prices), bandwidth)
