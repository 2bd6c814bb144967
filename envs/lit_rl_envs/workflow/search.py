"""Annealing a schedule's order of tasks and their cores."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from lit_rl_datamodules import Effort
from lit_rl_envs.annealing import anneal
from lit_rl_envs.workflow.workflows import Graph

HEATS = (0.1, 0.002)
"""In mean tasks' shares of the first cost."""
MEAN_WEIGHT = 0.05
"""The search also counts the tasks' mean end, since most moves leave the makespan alone."""


class Plan(NamedTuple):
    """Each task runs as soon as it can, after those that come before it in the `order` and have its core."""

    order: list[int]
    core: list[int]
    start: list[float]
    end: list[float]
    cost: float
    energy: float


class Search:
    """A graph as plain lists, which Python reads faster than arrays."""

    def __init__(self, graph: Graph, rng: Random) -> None:
        edges, self._rng = graph.transfer >= 0, rng
        self._run, self._host = graph.run.tolist(), graph.cluster.hosts.tolist()
        self._rent = (graph.weight * graph.run * graph.cluster.prices).tolist()
        self._parents = [
            [(int(parent), float(graph.transfer[parent, task])) for parent in np.flatnonzero(column)]
            for task, column in enumerate(edges.T)
        ]
        self._children = [set(np.flatnonzero(row).tolist()) for row in edges]
        self._critical: tuple[Plan | None, list[int]] = None, []

    def improve(self, cores: Sequence[int], starts: Sequence[float], ends: Sequence[float], effort: Effort) -> Plan:
        """Go on from the schedule in which each task has these."""
        order = sorted(range(len(cores)), key=lambda task: (starts[task], ends[task], task))
        first, last = (heat / max(10, len(order)) for heat in HEATS)
        return anneal(
            self._plan(order, [*cores]), self._move, (first, last), effort.at_most(len(order) ** 3), self._rng
        )

    def _plan(self, order: list[int], core: list[int]) -> Plan:
        start, end, free, rent = [0.0] * len(order), [0.0] * len(order), [0.0] * len(self._host), 0.0
        host = [self._host[each] for each in core]
        for task in order:
            own, time = core[task], free[core[task]]
            for parent, transfer in self._parents[task]:
                if (arrival := end[parent] + transfer) > time:
                    time = arrival if host[parent] != host[task] else max(time, end[parent])
            start[task] = time
            end[task] = free[own] = time + self._run[task][own]
            rent += self._rent[task][own]
        return Plan(order, core, start, end, max(free) + rent, max(free) + rent + MEAN_WEIGHT * sum(end) / len(end))

    def _move(self, plan: Plan) -> Plan:
        """Give a task another core or place in the order, or swap it with one that is near it there."""
        rng, core = self._rng, plan.core.copy()
        order = sorted(plan.order, key=plan.start.__getitem__)  # it is stable, so parents still come first
        task = rng.choice(self._critical_tasks(plan, order) if rng.random() < 0.6 else order)
        here, kind = order.index(task), rng.random()
        if kind < 0.5:
            there = min(len(order) - 1, max(0, here + round(rng.gauss(0, 3 + len(self._host)))))
            other = order[there]
            core[task], core[other] = core[other], core[task]
            if kind < 0.35:
                self._shift(order, task, there)
                self._shift(order, other, here)
        else:
            core[task] = rng.randrange(len(self._host)) if kind < 0.85 else core[task]
            if kind > 0.65:
                self._shift(order, task, here + round(rng.gauss(0, 5 + len(self._host))))
        return self._plan(order, core)

    def _shift(self, order: list[int], task: int, goal: int) -> None:
        """Move a task towards a place in the order, as far as its parents and children allow."""
        order.pop(place := order.index(task))
        while place > max(0, goal) and task not in self._children[order[place - 1]]:
            place -= 1
        while place < min(len(order), goal) and order[place] not in self._children[task]:
            place += 1
        order.insert(place, task)

    def _critical_tasks(self, plan: Plan, order: list[int]) -> list[int]:
        """A chain of tasks that ends last, each of which waits for the one before it."""
        if self._critical[0] is not plan:
            chain = [task := max(order, key=plan.end.__getitem__)]
            for other in reversed(order[: order.index(task)]):
                is_apart = self._host[plan.core[other]] != self._host[plan.core[task]]
                if plan.core[other] == plan.core[task] or task in self._children[other]:
                    transfer = dict(self._parents[task]).get(other, 0.0) * is_apart
                    if plan.end[other] + transfer >= plan.start[task]:
                        chain.append(task := other)
            self._critical = plan, chain
        return self._critical[1]
