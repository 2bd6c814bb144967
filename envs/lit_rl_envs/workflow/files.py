"""Workflows and machines from files, as graphs of times."""

from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import Floats, fields, listed, located, need, number, records, text_of, yaml_data
from lit_rl_envs.workflow import wfformat
from lit_rl_envs.workflow.graphs import NO_EDGE

MAX_TASKS, MAX_MACHINES = 5000, 256


class Cluster(NamedTuple):
    names: list[str]
    speeds: Floats
    prices: Floats
    bandwidth: float
    """Bytes a second."""


DEFAULT_CLUSTER = Cluster(["m0", "m1", "m2", "m3"], np.array([1, 1.5, 2, 3]), np.array([1, 1.5, 2, 3]), 1e8)


@dataclass
class Graph:
    """`N` tasks on `M` machines, in seconds. Parents come before their children."""

    name: str
    ids: list[str]
    run: Floats
    """[N, M]"""
    transfer: Floats
    """[N, N] Negative where there is no edge."""
    cluster: Cluster


def is_cluster(path: Path) -> bool:
    """Whether a file describes machines, and not a workflow."""
    with located(path):
        text = text_of(path).lower()
    return "machines" in text and '"workflow"' not in text


def cluster(given: str | Path | Mapping[str, Any]) -> Cluster:
    if isinstance(given, str | Path):
        with located(given):
            return _cluster(yaml_data(text_of(Path(given))), "the file")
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


def read(path: Path, machines: Cluster) -> list[Graph]:
    with located(path):
        found = records(text_of(path), path.stem)
        return [_graph(path.stem if len(found) == 1 else name, wfformat.tasks(each), machines) for name, each in found]


def _graph(name: str, tasks: dict[str, wfformat.Task], machines: Cluster) -> Graph:
    if not 1 <= len(tasks) <= MAX_TASKS:
        raise InputError(f"there are {len(tasks):,} tasks. From 1 to {MAX_TASKS:,} can be scheduled.")
    parents = {key: dict.fromkeys(task.parents) for key, task in tasks.items()}
    for key, task in tasks.items():
        for kind, others in (("parent", task.parents), ("child", task.children)):
            if unknown := [other for other in others if other not in tasks]:
                raise InputError(f"task {key!r} has the unknown {kind} {unknown[0]!r}.")
        for child in task.children:
            parents[child][key] = None
    try:
        ids = list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        raise InputError(f"the tasks form a cycle: {' -> '.join(error.args[1][:20])}.") from None
    place, transfer = {key: index for index, key in enumerate(ids)}, np.full((len(ids), len(ids)), NO_EDGE)
    for key in ids:
        for parent in parents[key]:
            writes = tasks[parent].writes
            size = sum(sorted(writes[file] for file in writes.keys() & tasks[key].reads))
            transfer[place[parent], place[key]] = size / machines.bandwidth
    _add_distant_inputs([tasks[key] for key in ids], ids, transfer, machines.bandwidth)
    run = np.array([tasks[key].seconds for key in ids])[:, None] / machines.speeds
    return Graph(name, ids, run, transfer, machines)


def _add_distant_inputs(tasks: list[wfformat.Task], ids: list[str], transfer: Floats, bandwidth: float) -> None:
    """Give an edge to each file that a task gets from an ancestor other than its parents. `tasks` has parents first."""
    is_parent = transfer >= 0
    follows = np.eye(len(tasks), dtype=bool)
    writers: dict[str, list[int]] = {}
    for index, task in enumerate(tasks):
        follows[index] |= follows[is_parent[:, index]].any(0)
        for file in task.writes:
            writers.setdefault(file, []).append(index)
    for index, task in enumerate(tasks):
        for file in sorted(task.reads & writers.keys()):
            # The task itself, or one that follows it, can only overwrite the file.
            others = [writer for writer in writers[file] if not follows[writer, index]]
            if not others or is_parent[others, index].any():
                continue
            if not (ancestors := [writer for writer in others if follows[index, writer]]):
                raise InputError(
                    f"task {ids[index]!r} reads {file!r}, which {ids[others[0]]!r} writes. Add that to its `parents`."
                )
            last = ancestors[-1]
            transfer[last, index] = max(transfer[last, index], 0) + tasks[last].writes[file] / bandwidth
