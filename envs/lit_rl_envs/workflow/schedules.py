"""Checking and drawing a workflow's schedule, without the simulator."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules import InputError
from lit_rl_datamodules.tasks.base import Figure
from lit_rl_envs.reading import Floats
from lit_rl_envs.workflow.workflows import Graph

Schedule = Sequence[Mapping[str, Any]]


def makespan_and_rent(graph: Graph, schedule: Schedule) -> tuple[float, float]:
    machine, start, end = arrays(graph, schedule)
    slack = 1e-9 * end.max()

    def refuse(tasks: NDArray[np.intp], problem: str) -> None:
        if len(tasks):
            raise InputError(f"Task {graph.ids[tasks[0]]!r} {problem}.")

    run = graph.run[np.arange(len(start)), machine]
    refuse(np.flatnonzero(~((start >= 0) & (np.abs(end - start - run) <= slack))), "does not take its run time")
    parent, child = np.nonzero(graph.transfer >= 0)
    host = graph.cluster.hosts[machine]
    arrival = end[parent] + graph.transfer[parent, child] * (host[parent] != host[child])
    refuse(child[start[child] < arrival - slack], "starts before its data has arrived")
    order = np.lexsort((end, start, machine))
    first, second = order[:-1], order[1:]
    refuse(second[(machine[first] == machine[second]) & (start[second] < end[first] - slack)], "overlaps another")
    return float(end.max()), float(run @ graph.cluster.prices[machine])


def entries(graph: Graph, cores: Sequence[int], starts: Sequence[float], ends: Sequence[float]) -> list[dict[str, Any]]:
    """The schedule that gives each task these. It names a `core` only if some machine has several."""
    names, hosts, has_cores = graph.cluster.names, graph.cluster.hosts.tolist(), graph.cluster.has_cores
    return [
        {
            "id": key,
            "machine": names[core],
            **({"core": core - hosts[core]} if has_cores else {}),
            "start": start,
            "end": end,
        }
        for key, core, start, end in zip(graph.ids, cores, starts, ends, strict=True)
    ]


def arrays(graph: Graph, schedule: Schedule) -> tuple[NDArray[np.intp], Floats, Floats]:
    """The inverse of `entries`."""
    by_id, cluster = {entry["id"]: entry for entry in schedule}, graph.cluster
    if len(schedule) != len(graph.ids) or by_id.keys() != set(graph.ids):
        raise InputError("The schedule must have each task once.")
    places = {
        (name, core - host): core for core, (name, host) in enumerate(zip(cluster.names, cluster.hosts, strict=True))
    }
    wanted = [(by_id[key]["machine"], by_id[key].get("core", 0)) for key in graph.ids]
    if unknown := set(wanted) - places.keys():
        raise InputError("There is no machine {!r} with a core {}.".format(*unknown.pop()))
    start, end = (np.array([by_id[key][part] for key in graph.ids], float) for part in ("start", "end"))
    return np.array([places[each] for each in wanted]), start, end


def draw(graph: Graph, schedule: Schedule, figure: Figure) -> None:
    """A Gantt chart, in one colour for each depth in the graph."""
    (machine, start, end), cluster = arrays(graph, schedule), graph.cluster
    figure.set_size_inches(12, min(20, 2 + 0.5 * len(cluster.names)))
    axes, depth = figure.subplots(), np.zeros(len(start), int)
    for task, edges in enumerate(graph.transfer.T >= 0):
        depth[task] = depth[edges].max(initial=-1) + 1
    colours = [f"C{level % 10}" for level in depth]
    axes.barh(machine, end - start, 0.7, start, color=colours, edgecolor="white", linewidth=0.5 * (len(start) < 300))
    for task, key in enumerate(graph.ids):
        if (room := int(150 * (end[task] - start[task]) / (end.max() or 1))) >= 4:
            label = key if len(key) <= room else f"\u2026{key[1 - room :]}"
            middle = (start[task] + end[task]) / 2
            axes.text(middle, machine[task], label, ha="center", va="center", fontsize=7, parse_math=False)
    firsts = np.unique(cluster.hosts)
    firsts = firsts[:: math.ceil(len(firsts) / 80)]
    labels = [f"{cluster.names[core][:30]} (speed {cluster.speeds[core]:g})" for core in firsts]
    axes.set_yticks(firsts, labels, parse_math=False)
    for core in firsts[1:] if cluster.has_cores else ():
        axes.axhline(core - 0.5, color="lightgrey", linewidth=0.8)
    axes.set(xlabel="seconds (colours are depths in the graph)", ylim=(len(cluster.names) - 0.5, -0.5))
