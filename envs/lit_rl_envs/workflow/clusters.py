"""Reads the machines that a workflow runs on from YAML, JSON or a dict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import Floats, fields, listed, need, number, opened, yaml_data

MAX_MACHINES = 256


class Cluster(NamedTuple):
    names: list[str]
    speeds: Floats
    prices: Floats
    bandwidth: float
    """Bytes a second."""


DEFAULT_CLUSTER = Cluster(["m0", "m1", "m2", "m3"], np.array([1, 1.5, 2, 3]), np.array([1, 1.5, 2, 3]), 1e8)


def is_cluster(path: Path) -> bool:
    """Whether a file describes machines, and not a workflow."""
    with opened(path) as text:
        return "machines" in text.lower() and '"workflow"' not in text.lower()


def read(given: str | Path | Mapping[str, Any]) -> Cluster:
    if isinstance(given, str | Path):
        with opened(Path(given)) as text:
            return _cluster(yaml_data(text), "the file")
    return _cluster(given, "`machines`")


def _cluster(given: Any, what: str) -> Cluster:
    record = fields(given, what, ("machines", "bandwidth"))
    entries = listed(need(record, "machines"), "`machines`")
    machines = [fields(each, "a machine", ("name", "speed", "price")) for each in entries]
    names = [str(machine.get("name", machine.get("id", f"m{index}"))) for index, machine in enumerate(machines)]
    if not 1 <= len(set(names)) == len(names) <= MAX_MACHINES:
        raise InputError(f"there must be from 1 to {MAX_MACHINES} machines, with different names.")
    speeds = [number(need(machine, "speed"), "a machine's `speed`", 1e-9) for machine in machines]
    prices = [number(machine.get("price", 0), "a machine's `price`", 0) for machine in machines]
    bandwidth = number(record.get("bandwidth", DEFAULT_CLUSTER.bandwidth), "`bandwidth`, in bytes a second,", 1e3)
    return Cluster(names, np.array(speeds), np.array(prices), bandwidth)
