"""WfCommons' WfFormat, versions 1.4 and 1.5, and descriptions of machines."""

from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import Floats, fields, listed, located, need, number, records, text_of
from lit_rl_envs.workflow.graphs import NO_EDGE

MAX_TASKS, MAX_MACHINES, MAX_BYTES = 5000, 256, 1e18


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


class _Task(NamedTuple):
    seconds: float
    parents: list[str]
    children: list[str]
    reads: set[str]
    writes: dict[str, float]


def is_cluster(path: Path) -> bool:
    """Whether a file describes machines, and not a workflow."""
    with located(path):
        text = text_of(path).lower()
    return "machines" in text and '"workflow"' not in text


def cluster(given: str | Path | Mapping[str, Any]) -> Cluster:
    if isinstance(given, str | Path):
        with located(given):
            try:
                return cluster(fields(yaml.safe_load(text_of(Path(given)).expandtabs(2)), "the file"))
            except (yaml.YAMLError, RecursionError) as error:
                raise InputError(f"the file is not valid YAML or JSON ({error}).") from None
    record = _only(given, "`machines`", "machines", "bandwidth")
    machines = [
        _only(each, "a machine", "name", "speed", "price") for each in listed(need(record, "machines"), "`machines`")
    ]
    names = [str(machine.get("name", f"m{index}")) for index, machine in enumerate(machines)]
    if not 1 <= len(set(names)) == len(names) <= MAX_MACHINES:
        raise InputError(f"there must be from 1 to {MAX_MACHINES} machines, with different names.")
    speeds = [number(need(machine, "speed"), "a machine's `speed`", 1e-9) for machine in machines]
    prices = [number(machine.get("price", 0), "a machine's `price`", 0) for machine in machines]
    bandwidth = number(record.get("bandwidth", DEFAULT_CLUSTER.bandwidth), "`bandwidth`, in bytes a second,", 1e3)
    return Cluster(names, np.array(speeds), np.array(prices), bandwidth)


def _only(value: Any, what: str, *keys: str) -> dict[str, Any]:
    record = fields(value, what)
    if unknown := record.keys() - keys:
        raise InputError(f"{what} has the key `{min(unknown)}`, which is none of {', '.join(keys)}.")
    return record


def read(path: Path, machines: Cluster) -> list[Graph]:
    with located(path):
        found = records(text_of(path), path.stem)
        return [_graph(path.stem if len(found) == 1 else name, _tasks(record), machines) for name, record in found]


def _tasks(record: dict[str, Any]) -> dict[str, _Task]:
    workflow = fields(need(record, "workflow"), "`workflow`")
    is_new = "specification" in workflow
    holder = fields(workflow["specification"], "`specification`") if is_new else workflow
    entries = _by_key(need(holder, "tasks"), "task", "id" if is_new else "name")
    if not 1 <= len(entries) <= MAX_TASKS:
        raise InputError(f"there are {len(entries):,} tasks. From 1 to {MAX_TASKS:,} can be scheduled.")
    files = _by_key(holder.get("files", []), "file", "id")
    runs = (
        _by_key(need(fields(need(workflow, "execution"), "`execution`"), "tasks"), "run", "id") if is_new else entries
    )
    tasks = {}
    for key, entry in entries.items():
        with located(f"task {key!r}"):
            parents, children, reads, outputs = (
                [str(each) for each in listed(entry.get(part.lower()) or [], f"`{part}`")]
                for part in ("parents", "children", "inputFiles", "outputFiles")
            )
            if unknown := set(outputs) - files.keys():
                raise InputError(f"its output {min(unknown)!r} is not among `files`.")
            writes = {name: _size(files[name]) for name in outputs}
            for file in (fields(each, "a file") for each in listed(entry.get("files") or [], "`files`")):
                name = f"{file.get('path', '')}{need(file, 'name')}"
                if str(need(file, "link")).lower() == "output":
                    writes[name] = _size(file)
                else:
                    reads.append(name)
            seconds = number(need(runs.get(key, {}), "runtimeInSeconds"), "`runtimeInSeconds`", 0)
            tasks[key] = _Task(seconds, parents, children, set(reads), writes)
    return tasks


def _size(file: dict[str, Any]) -> float:
    return number(need(file, "sizeInBytes"), "`sizeInBytes`", 0, MAX_BYTES)


def _by_key(items: Any, what: str, key: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for item in (fields(each, f"a {what}") for each in listed(items, f"the {what}s")):
        if found.setdefault(name := str(need(item, key)), item) is not item and (what == "task" or found[name] != item):
            raise InputError(f"the {what} {name!r} comes twice.")
    return found


def _graph(name: str, tasks: dict[str, _Task], machines: Cluster) -> Graph:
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
    return Graph(
        name, ids, np.array([tasks[key].seconds for key in ids])[:, None] / machines.speeds, transfer, machines
    )
