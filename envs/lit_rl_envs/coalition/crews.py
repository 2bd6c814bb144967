"""Plans that take the tasks in some order, and give each the crew that can start it soonest.

They serve any number of skills. The baseline chooses the order greedily, and the search anneals it.
"""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from lit_rl_datamodules import Effort
from lit_rl_envs.annealing import anneal
from lit_rl_envs.coalition.scenarios import Scenario

SKILL_BONUS, DURATION_BONUS = 0.2, 0.2
"""The baseline counts a start as earlier: by mean ways for each unit of skill, and by a share of the duration."""
LATEST_FREE, LATEST_THERE, NEAREST = PREFERENCES = range(3)
"""Which agents go, of those that can make a task's start."""
HEATS = (0.008, 0.002)
MEAN_WEIGHT = 0.5
"""The search also counts when the agents are home on average, since most moves leave the last one's time alone."""
REACH = 12
"""The most places by which a move shifts a task."""


class Stage(NamedTuple):
    """Where the agents are after a task, and since when. A place is a task, or after the `N` tasks a depot."""

    task: int
    preference: int
    crew: list[int]
    free: list[float]
    at: list[int]


class Plan(NamedTuple):
    stages: list[Stage]
    """The first has everyone at their depots, and no task."""
    cost: float
    energy: float

    def routes(self) -> list[list[int]]:
        agents = range(len(self.stages[0].at))
        return [[stage.task for stage in self.stages if agent in stage.crew] for agent in agents]


class Planner:
    """A scenario as plain lists, which Python reads faster than arrays."""

    def __init__(self, source: Scenario) -> None:
        places, count = np.concatenate([source.points, source.depots]), len(source.points)
        ways = np.linalg.norm(places[:, None] - places, axis=2) / source.speed
        self._way, self._duration = ways.tolist(), source.duration.tolist()
        for_skills = SKILL_BONUS * ways[:count, :count].mean() * source.requires.sum(1)
        self._bonuses = [(for_skills + share * source.duration).tolist() for share in (DURATION_BONUS, 0)]
        holders = [{int(agent): int(each[agent]) for agent in np.flatnonzero(each)} for each in source.skills.T]
        self._needs = [[(int(row[k]), holders[k]) for k in np.flatnonzero(row)] for row in source.requires]
        """For each skill that a task needs: how much, and how much each agent has who has any."""
        self._is_plain = bool((source.skills.sum(1) <= 1).all())
        """Whether no agent can stand in for two."""
        self._start = Stage(-1, 0, [], [0.0] * len(source.depots), [*range(count, len(places))])

    def greedy(self) -> Plan:
        """The better of the rule that favours large tasks, and the same rule favouring long ones too."""
        return min(map(self._by_rule, self._bonuses), key=lambda plan: plan.cost)

    def _by_rule(self, bonus: list[float]) -> Plan:
        """Take the task that can start soonest, less its bonus, and send the latest-free agents that make it."""
        stages, left = [self._start], [*range(len(self._needs))]
        while left:
            left.remove(task := min(left, key=lambda each: self._soonest(each, stages[-1]) - bonus[each]))
            stages.append(self._after(stages[-1], task, LATEST_FREE))
        return self._plan(stages)

    def search(self, order: Sequence[int], effort: Effort, rng: Random) -> Plan:
        """Anneal the order of the tasks, and each one's preference."""

        def move(plan: Plan) -> Plan:
            steps = [stage[:2] for stage in plan.stages[1:]]
            here, kind = rng.randrange(len(steps)), rng.random()
            there = rng.randint(max(0, here - REACH), min(len(steps) - 1, here + REACH))
            if kind < 0.2 or here == there:
                steps[there := here] = steps[here][0], rng.choice(PREFERENCES)
            elif kind < 0.5:
                steps[here], steps[there] = steps[there], steps[here]
            else:
                steps.insert(there, steps.pop(here))
            return self._continued(plan.stages[: min(here, there) + 1], steps[min(here, there) :])

        starts = [self._continued([self._start], [(task, each) for task in order]) for each in PREFERENCES]
        # A move changes about one task's time, which is a smaller share of a longer plan.
        first, last = (heat * min(1.0, 20 / len(order)) ** 2 for heat in HEATS)
        best = min(starts, key=lambda plan: plan.cost)
        return anneal(best, move, (first, last), effort.at_most(len(order) ** 4), rng)

    def _continued(self, stages: list[Stage], steps: Sequence[tuple[int, int]]) -> Plan:
        for task, preference in steps:
            stages.append(self._after(stages[-1], task, preference))
        return self._plan(stages)

    def _plan(self, stages: list[Stage]) -> Plan:
        agents = zip(stages[-1].free, stages[-1].at, self._start.at, strict=True)
        home = [free + self._way[at][depot] for free, at, depot in agents]
        return Plan(stages, max(home), max(home) + MEAN_WEIGHT * sum(home) / len(home))

    def _soonest(self, task: int, stage: Stage) -> float:
        """When enough of every skill can be at a task."""
        way, free, at, start = self._way[task], stage.free, stage.at, 0.0
        for lacking, holders in self._needs[task]:
            if lacking == 1:
                arrival = min([free[agent] + way[at[agent]] for agent in holders])
            else:
                arrivals = iter(sorted([(free[agent] + way[at[agent]], held) for agent, held in holders.items()]))
                while lacking > 0:
                    arrival, held = next(arrivals)
                    lacking -= held
            start = arrival if arrival > start else start
        return start

    def _after(self, stage: Stage, task: int, preference: int) -> Stage:
        way, free, at, start = self._way[task], stage.free.copy(), stage.at.copy(), self._soonest(task, stage)
        by_time, by_way = ((1, 0), (1, 1), (0, -1))[preference]
        crew: list[int] = []
        for lacking, holders in self._needs[task]:
            if not self._is_plain:
                lacking -= sum([holders.get(agent, 0) for agent in crew])
            able = [(by_time * free[a] + by_way * way[at[a]], a) for a in holders if free[a] + way[at[a]] <= start]
            able.sort()
            while lacking > 0:
                if (agent := able.pop()[1]) not in crew:
                    crew.append(agent)
                    lacking -= holders[agent]
        if not self._is_plain:
            self._drop_spare(task, crew)
            start = max([free[agent] + way[at[agent]] for agent in crew])
        for agent in crew:
            free[agent], at[agent] = start + self._duration[task], task
        return Stage(task, preference, crew, free, at)

    def _drop_spare(self, task: int, crew: list[int]) -> None:
        """A later member may bring all that an earlier one came for."""
        for agent in crew[:-1]:
            others = [each for each in crew if each != agent]
            if all(sum([held.get(each, 0) for each in others]) >= amount for amount, held in self._needs[task]):
                crew.remove(agent)
