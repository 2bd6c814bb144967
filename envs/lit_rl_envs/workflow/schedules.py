"""Checking and drawing a workflow's schedule, without the simulator."""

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
    machine, start, end = _arrays(graph, schedule)
    slack = 1e-9 * end.max()

    def refuse(tasks: NDArray[np.intp], problem: str) -> None:
        if len(tasks):
            raise InputError(f"Task {graph.ids[tasks[0]]!r} {problem}.")

    run = graph.run[np.arange(len(start)), machine]
    refuse(np.flatnonzero(~((start >= 0) & (np.abs(end - start - run) <= slack))), "does not take its run time")
    parent, child = np.nonzero(graph.transfer >= 0)
    arrival = end[parent] + graph.transfer[parent, child] * (machine[parent] != machine[child])
    refuse(child[start[child] < arrival - slack], "starts before its data has arrived")
    order = np.lexsort((end, start, machine))
    first, second = order[:-1], order[1:]
    refuse(second[(machine[first] == machine[second]) & (start[second] < end[first] - slack)], "overlaps another")
    return float(end.max()), float(run @ graph.cluster.prices[machine])


def _arrays(graph: Graph, schedule: Schedule) -> tuple[NDArray[np.intp], Floats, Floats]:
    entries, names = {entry["id"]: entry for entry in schedule}, graph.cluster.names
    if len(schedule) != len(graph.ids) or entries.keys() != set(graph.ids):
        raise InputError("The schedule must have each task once.")
    if unknown := {entry["machine"] for entry in schedule}.difference(names):
        raise InputError(f"There is no machine {unknown.pop()!r}.")
    start, end = (np.array([entries[key][part] for key in graph.ids], float) for part in ("start", "end"))
    return np.array([names.index(entries[key]["machine"]) for key in graph.ids]), start, end


def draw(graph: Graph, schedule: Schedule, figure: Figure) -> None:
    """A Gantt chart, in one colour for each depth in the graph."""
    (machine, start, end), cluster = _arrays(graph, schedule), graph.cluster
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
    labels = [f"{name[:30]} (speed {speed:g})" for name, speed in zip(cluster.names, cluster.speeds, strict=True)]
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlabel="seconds (colours are depths in the graph)", ylim=(len(labels) - 0.5, -0.5))
