"""Reads workflows from WfFormat files, as graphs of run times and transfer times on given machines."""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import Floats, opened, records
from lit_rl_envs.workflow import wfformat
from lit_rl_envs.workflow.clusters import Cluster
from lit_rl_envs.workflow.graphs import NO_EDGE

MAX_TASKS = 5000


class Graph(NamedTuple):
    """`N` tasks on `M` cores, in seconds. Parents come before their children."""

    name: str
    ids: list[str]
    run: Floats
    """[N, M]"""
    transfer: Floats
    """[N, N] Negative where there is no edge."""
    cluster: Cluster
    weight: float = 0.0
    """How much the rent counts."""


def read(path: Path, machines: Cluster) -> list[Graph]:
    with opened(path) as text:
        found = records(text, path.stem)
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
