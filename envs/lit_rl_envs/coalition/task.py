"""The coalition problem of HeteroMRTA (Dai et al., RA-L 2025) as a sequence of decisions."""

import math
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional as F

from lit_rl_datamodules import Effort, Problem, TensorTask, checks
from lit_rl_datamodules.tasks.base import Batch, Figure, Rule
from lit_rl_envs.coalition import scenarios, schedules, view
from lit_rl_envs.coalition.crews import Planner
from lit_rl_envs.coalition.view import FREE, HOME, legal
from lit_rl_envs.plane import distance, features, marks, pick, states_along, symmetries
from lit_rl_envs.reading import parse_records

START_WORK = 2**20
"""An episode's work grows with the agents and the square of the tasks. Solving does about this much in each version."""


class Coalition(TensorTask):
    """Agents meet at tasks that need their summed skills. The cost is the time at which the last one is home.

    The agent that is free soonest decides next: it joins a task, or with the last action goes home for good.
    Rewards are minus the growth of the time by which everyone could be home, so they sum to minus the cost.
    Inside an instance, times are the distances that an agent covers in them.

    Args:
        tasks: Uniform points in the unit square. Each needs each skill with a chance of a half, and at least one.
        species: Each has a depot of its own. Species `i` has skill `i`.
        agents_per_species: How many agents each species has.
        skills: The length of skill vectors. Tasks need only skills that some species has.
        extra_skills: The chance that a species has each further skill.
        max_requirement: Tasks need up to this much of a skill.
        speed: The distance that every agent covers in a unit of time.
        max_duration: Durations are uniform from 0 to this.
    """

    generator_keywords = (
        "tasks",
        "species",
        "agents_per_species",
        "extra_skills",
        "max_requirement",
        "speed",
        "max_duration",
    )

    def __init__(
        self,
        tasks: checks.Count = 20,
        species: checks.Count = 5,
        agents_per_species: checks.Count = 3,
        skills: checks.Count = 5,
        extra_skills: float = 0.0,
        max_requirement: checks.Count = 1,
        speed: float = 0.2,
        max_duration: float = 5.0,
    ) -> None:
        self.tasks = checks.count("tasks", tasks, high=scenarios.MAX_TASKS)
        self.skills = checks.count("skills", skills, high=100)
        self.species = checks.count("species", species, high=scenarios.MAX_AGENTS)
        most = scenarios.MAX_AGENTS // self.species
        self.agents_per_species = checks.count("agents_per_species", agents_per_species, high=most)
        self.extra_skills = checks.number("extra_skills", extra_skills, high=1)
        self.max_requirement = checks.count("max_requirement", max_requirement, high=self.agents_per_species)
        self.speed = checks.number("speed", speed, low=1e-9)
        self.max_duration = checks.number("max_duration", max_duration)
        nodes, agents = self.tasks + 1, self.species * self.agents_per_species
        self.action_space = spaces.Discrete(nodes)
        self.observation_space = spaces.Dict(
            nodes=features(nodes, self.skills + view.NODE_FEATURES),
            positions=features(nodes, 2),
            agents=features(agents, self.skills + 2),
            agent=spaces.Discrete(agents),
            node_state=features(nodes, view.STATE_FEATURES),
            context=features(view.CONTEXT_FEATURES),
            action_mask=spaces.MultiBinary(nodes),
        )

    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        own = np.arange(self.species)[:, None] % self.skills == np.arange(self.skills)
        skills = own | (rng.random((count, *own.shape)) < self.extra_skills)
        needed = np.zeros((count, self.tasks, self.skills), bool)
        while (empty := ~needed.any(2, keepdims=True)).any():
            needed |= empty & skills.any(1, keepdims=True) & (rng.random(needed.shape) < 0.5)
        arrays = {
            "depots": rng.random((count, self.species, 2)).repeat(self.agents_per_species, 1),
            "skills": skills.repeat(self.agents_per_species, 1),
            "points": rng.random((count, self.tasks, 2)),
            "requires": needed * rng.integers(1, self.max_requirement + 1, needed.shape),
            "duration": rng.random((count, self.tasks)) * self.max_duration * self.speed,
            "speed": np.full(count, self.speed),
        }
        return {key: torch.from_numpy(array.astype(np.float64)) for key, array in arrays.items()}

    def reset(self, instance: Batch) -> Batch:
        """The state of `M` agents and `N` tasks.

        at, time: [B, M, 2] and [B, M]. Where an agent is, and since when it is free or waiting there.
        waits: [B, M] The `rank` of the task that it waits at, or `FREE`, or `HOME`.
        missing: [B, N, skills] What a task's coalition still lacks.
        latest: [B, N] When its last member so far arrives.
        rank: [B, N] 0 until a task gets its first member, then 1, 2, ... in that order.
        """
        time, latest = torch.zeros_like(instance["depots"][..., 0]), torch.zeros_like(instance["duration"])
        state = {"at": instance["depots"], "time": time, "waits": time, "missing": instance["requires"]}
        return _next_turn(instance, state | {"latest": latest, "rank": latest, "bound": time[:, 0]})

    def step(self, instance: Batch, state: Batch, action: Tensor) -> tuple[Batch, Tensor, Tensor]:
        agent, count = state["agent"], instance["points"].shape[1]
        me, chosen = marks(agent, state["time"].shape[1]), marks(action, count)
        joins, task = (action < count).unsqueeze(1), action.clamp(max=count - 1)
        target = pick(instance["points"], task)
        arrival = (pick(state["time"], agent) + distance(pick(state["at"], agent), target)).unsqueeze(1)
        missing = (state["missing"] - chosen.unsqueeze(2) * pick(instance["skills"], agent).unsqueeze(1)).clamp(min=0)
        latest = torch.where(chosen, torch.maximum(state["latest"], arrival), state["latest"])
        rank = torch.where(chosen & (state["rank"] == 0), state["rank"].amax(1, keepdim=True) + 1, state["rank"])
        own_rank = pick(rank, task).unsqueeze(1)
        waits = torch.where(me, torch.where(joins, own_rank, HOME), state["waits"])
        released = joins & (waits == own_rank) & (pick(missing, task).sum(1, keepdim=True) == 0)
        end = (pick(latest, task) + pick(instance["duration"], task)).unsqueeze(1)
        time = torch.where(released, end, torch.where(me & joins, arrival, state["time"]))
        at = torch.where((me & joins).unsqueeze(2), target.unsqueeze(1), state["at"])
        bound = torch.maximum(state["bound"], (time + distance(at, instance["depots"])).amax(1))
        agents = {"at": at, "time": time, "waits": torch.where(released, FREE, waits)}
        stepped = _next_turn(instance, agents | {"missing": missing, "latest": latest, "rank": rank, "bound": bound})
        return stepped, (state["bound"] - bound) / instance["speed"], missing.sum((1, 2)) == 0

    def observe(self, instance: Batch, state: Batch) -> Batch:
        return view.constant(instance) | view.changing(instance, state) | {"action_mask": legal(instance, state)}

    def info(self, instance: Batch, state: Batch) -> Batch:
        return {"cost": state["bound"] / instance["speed"]}

    def baseline(self, instance: Batch) -> Rule:
        """`Planner.greedy`, whose crews may form in an order that the mask would not risk."""
        turns = torch.full((*instance["skills"].shape[:2], instance["points"].shape[1] + 1), math.inf)
        turns[..., -1] = turns.shape[2]  # the way home comes after all tasks
        for row, own in enumerate(turns):
            for agent, route in enumerate(Planner(scenarios.Scenario.of(instance, row)).greedy().routes()):
                own[agent, route] = torch.arange(len(route), dtype=own.dtype)
        turns = turns.to(instance["points"].device)

        def next_on_route(step: int, state: Batch) -> Tensor:
            is_done = F.pad(state["missing"].sum(2) == 0, (0, 1))
            return pick(turns, state["agent"]).masked_fill(is_done, math.inf).argmin(1)

        return next_on_route

    def augment(self, instance: Batch) -> Sequence[Batch]:
        return symmetries(instance, "points", "depots")

    def starts_to_try(self, instance: Batch) -> int:
        return START_WORK // (instance["points"].shape[1] ** 2 * instance["depots"].shape[1])

    def read(self, path: Path) -> Sequence[Problem]:
        return [Problem(each.name, each.scaled(self.skills), each) for each in parse_records(path, scenarios.parse)]

    def baselines(self, problem: Problem) -> dict[str, Any]:
        return {"greedy": Planner(problem.source).greedy().routes()}

    def improve(self, problem: Problem, solution: Any, effort: Effort, rng: Random) -> list[list[int]]:
        starts = {visit.task: visit.start for own in schedules.replay(problem.source, solution)[0] for visit in own}
        return Planner(problem.source).search(sorted(starts, key=starts.__getitem__), effort, rng).routes()

    def solution(self, problem: Problem, actions: Tensor) -> list[list[int]]:
        """For each agent, its tasks in order."""
        routes: list[list[int]] = [[] for _ in range(problem.instance["depots"].shape[1])]
        for task, state in zip(actions.tolist(), states_along(self, problem.instance, actions), strict=False):
            if task < problem.instance["points"].shape[1]:  # any other action is the way home
                routes[int(state["agent"])].append(task)
        return routes

    def check(self, problem: Problem, solution: Any) -> float:
        return max(schedules.replay(problem.source, solution)[1])

    def table(self, problem: Problem, solution: Any) -> list[dict[str, Any]]:
        return schedules.rows(problem.source, solution)

    def plot(self, problem: Problem, solution: Any, figure: Figure) -> None:
        schedules.draw(problem.source, solution, figure)


def _next_turn(instance: Batch, state: Batch) -> Batch:
    """Send home the free agents that no task needs any more, and let the soonest of the others decide."""
    needed = (instance["skills"] * state["missing"].sum(1, keepdim=True)).sum(2) > 0
    waits = torch.where((state["waits"] == FREE) & ~needed, HOME, state["waits"])
    return state | {"waits": waits, "agent": torch.where(waits == FREE, state["time"], math.inf).argmin(1)}
