"""The schedule that routes stand for, found without the simulator, and its picture."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lit_rl_datamodules import InputError
from lit_rl_datamodules.tasks.base import Figure
from lit_rl_envs.coalition.scenarios import Scenario

_LABEL: dict[str, Any] = {"fontsize": 7, "parse_math": False}


class Visit(NamedTuple):
    task: int
    arrival: float
    start: float
    end: float


def replay(source: Scenario, routes: Sequence[Sequence[int]]) -> tuple[list[list[Visit]], list[float]]:
    """Each agent's visits, and the time at which each is back at its depot.

    An agent leaves as soon as it can, and a task starts when all who have it on their route are there.
    """
    members = _members(source, routes)
    visits: list[list[Visit]] = [[] for _ in routes]

    def arrival(agent: int, place: Sequence[float]) -> float:
        last = visits[agent][-1] if visits[agent] else None
        start = source.points[last.task] if last else source.depots[agent]
        return (last.end if last else 0.0) + math.dist(start, place) / source.speed

    pending = [route[0] for route in routes if route]
    while pending:
        task = pending.pop()
        if all(list(routes[agent][len(visits[agent]) :][:1]) == [task] for agent in members[task]):
            arrivals = {agent: arrival(agent, source.points[task]) for agent in members[task]}
            start = max(arrivals.values())
            for agent, time in arrivals.items():
                visits[agent].append(Visit(task, time, start, start + float(source.duration[task])))
                pending += routes[agent][len(visits[agent]) :][:1]
    if stuck := [agent for agent, route in enumerate(routes) if len(visits[agent]) < len(route)]:
        raise InputError(f"The routes deadlock: agents {stuck} wait for each other.")
    return visits, [arrival(agent, depot) for agent, depot in enumerate(source.depots)]


def _members(source: Scenario, routes: Sequence[Sequence[int]]) -> dict[int, list[int]]:
    """The agents of each task. Routes that leave a task short of a skill are refused."""
    if len(routes) != len(source.depots):
        raise InputError(f"There are {len(routes)} routes for {len(source.depots)} agents.")
    members: dict[int, list[int]] = {task: [] for task in range(len(source.points))}
    for agent, route in enumerate(routes):
        for task in route:
            if task not in members or agent in members[task]:
                raise InputError(f"Agent {agent} has task {task} twice, or there is no such task.")
            members[task].append(agent)
    for task, agents in members.items():
        if (source.skills[agents].sum(0) < source.requires[task]).any():
            raise InputError(f"The agents {agents} lack skills that task {task} requires.")
    return members


def rows(source: Scenario, routes: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
    """A row for each visit, and one without a task for each agent's return to its depot."""
    found = []
    for agent, (visits, home) in enumerate(zip(*replay(source, routes), strict=True)):
        name = source.agent_names[agent]
        found += [{"agent": name, **visit._asdict(), "task": source.task_names[visit.task]} for visit in visits]
        found.append({"agent": name, "task": "", "arrival": home})
    return found


def draw(source: Scenario, routes: Sequence[Sequence[int]], figure: Figure) -> None:
    """The routes beside a Gantt chart, in one colour for each set of skills."""
    figure.set_figwidth(2 * figure.get_figwidth())
    (visits, home), (plane, chart) = replay(source, routes), figure.subplots(1, 2, width_ratios=[1, 1.3])
    species, labelled = np.unique(-source.skills, axis=0, return_inverse=True)[1].ravel(), len(source.points) <= 60
    names = [name[:12] for name in source.task_names]
    for agent, route in enumerate(routes):
        colour, depot = f"C{species[agent]}", source.depots[agent]
        plane.plot(*np.array([depot, *source.points[list(route)], depot]).T, color=colour, alpha=0.6, linewidth=1)
        plane.plot(*depot, "s", color=colour, markersize=8, markeredgecolor="black", zorder=3)
        chart.plot([0, home[agent]], [agent, agent], color=colour, linewidth=1, zorder=0)
        for task, arrival, start, end in visits[agent]:
            chart.barh(agent, start - arrival, 0.7, arrival, color="lightgrey")
            chart.barh(agent, end - start, 0.7, start, color=colour, edgecolor="white", linewidth=0.5)
            if labelled:
                chart.text((start + end) / 2, agent, names[task], ha="center", va="center", **_LABEL)
    plane.plot(*source.points.T, "ko", markersize=3)
    for task, place in enumerate(source.points if labelled else ()):
        plane.annotate(names[task], place, xytext=(3, 3), textcoords="offset points", **_LABEL)
    plane.set(title="Routes (squares are depots)", xlabel="x", ylabel="y")
    plane.set_aspect("equal", adjustable="datalim")
    chart.set(title="Work (grey is waiting, lines are travel)", xlabel="time", ylabel="agent")
    ticks = range(0, len(routes), math.ceil(len(routes) / 20))
    chart.set_yticks(ticks, [source.agent_names[agent][:20] for agent in ticks], parse_math=False)
    chart.invert_yaxis()
