"""Scheduling a task graph, one task at a time."""

from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl_datamodules import Effort, InputError, Problem, TensorTask, checks
from lit_rl_datamodules.tasks.base import Batch, Figure, Rule
from lit_rl_envs.plane import features
from lit_rl_envs.reading import Floats
from lit_rl_envs.workflow import clusters, graphs, schedules, timeline, view, workflows
from lit_rl_envs.workflow.search import Search

EXCHANGE_RATES = (0.1, 0.2, 0.4, 0.7, 1, 1.5, 2.5, 4, 8, 1000)
"""The weights of a front, in units of the one at which all the rent that can be saved is worth HEFT's makespan."""


class Workflow(TensorTask):
    """Place each task of a graph on a machine. The cost is the makespan, plus `weight` times the rent.

    An action is one of the ready tasks on offer and a machine. The last step earns 1 - cost / the baseline's.

    Args:
        tasks: How many a generated graph has.
        machines: A file with `machines` and `bandwidth`, or the same as a dict. By default files are
            solved on four machines of speeds 1, 1.5, 2 and 3, as half of the generated graphs are.
        weight: How much the rent counts. That is the sum of each machine's price times its busy time.
        candidates: How many ready tasks are on offer, in the order of their ranks.
        mixed: Shape half of the generated graphs like recorded ones. Each also draws prices, unless there are
            `machines`, and a weight, unless there is one. A policy then learns the range from fastest to cheapest.
    """

    generator_keywords = ("tasks", "mixed")
    objectives = ("makespan", "rent")

    def __init__(
        self,
        tasks: checks.Count = 30,
        machines: str | Path | dict[str, Any] | None = None,
        weight: float = 0.0,
        candidates: checks.Count = 6,
        mixed: bool = False,
    ) -> None:
        self.tasks = checks.count("tasks", tasks, high=workflows.MAX_TASKS)
        self.weight = checks.number("weight", weight)
        self.candidates = checks.count("candidates", candidates, high=workflows.MAX_TASKS)
        self.cluster = clusters.DEFAULT_CLUSTER if machines is None else clusters.read(machines)
        count = len(self.cluster.names)
        self.action_space = spaces.MultiDiscrete([self.candidates, count])
        self.observation_space = spaces.Dict(
            pair_state=features(self.candidates, count, view.PAIR_FEATURES),
            context=features(view.CONTEXT_FEATURES),
            action_mask=spaces.MultiBinary(self.candidates + count),
        )
        self.mixed, self._draws_speeds = checks.flag("mixed", mixed), machines is None

    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        speeds, prices = (np.tile(part, (count, 1)) for part in (self.cluster.speeds, self.cluster.prices))
        if self._draws_speeds:
            drawn = rng.uniform(1, rng.uniform(1, 5, (count, 1)), speeds.shape)
            speeds = prices = np.where(rng.random((count, 1)) < 0.5, speeds, drawn)
        run, transfer = graphs.generate(count, self.tasks, speeds, rng)
        weight = np.full((count, 1), self.weight)
        if self.mixed:
            is_recorded = rng.random((count, 1, 1)) < 0.5
            pairs = zip(graphs.generate(count, self.tasks, speeds, rng, recorded=True), (run, transfer), strict=True)
            run, transfer = (np.where(is_recorded, *pair) for pair in pairs)
            if self._draws_speeds:  # faster machines cost more for the same work
                prices = speeds ** rng.uniform(1, 2.5, (count, 1)) * rng.lognormal(0, 0.2, speeds.shape)
            if not self.weight:
                rate = np.exp(rng.uniform(np.log(0.1), np.log(10), (count, 1))) * (rng.random((count, 1)) < 0.6)
                weight = rate / np.maximum(prices.sum(1, keepdims=True), 1e-12)
        return _instance(run, transfer, weight * prices, self.cluster)[0]

    def reset(self, instance: Batch) -> Batch:
        return timeline.begin(instance, self.candidates)

    def step(self, instance: Batch, state: Batch, action: Tensor) -> tuple[Batch, Tensor, Tensor]:
        state = timeline.place(instance, state, action[:, :1], action[:, 1:])
        ends, heft = ~state["offered"][:, 0], instance["heft_cost"]
        return state, ends * (heft - timeline.cost(instance, state)) / heft.clamp(min=1e-12), ends

    def observe(self, instance: Batch, state: Batch) -> Batch:
        return view.observe(instance, state)

    def info(self, instance: Batch, state: Batch) -> Batch:
        return {"cost": timeline.cost(instance, state), "makespan": state["free"].amax(1)}

    def baseline(self, instance: Batch) -> Rule:
        return lambda step, state: timeline.as_heft(instance, state)

    def read(self, path: Path) -> Sequence[Problem]:
        return self.read_all([path])

    def read_all(self, paths: Sequence[Path]) -> Sequence[Problem]:
        """One of the files may describe the machines, in place of `machines`."""
        described = [path for path in paths if clusters.is_cluster(path)]
        if len(described) > 1 or len(described) == len(paths):
            raise InputError(f"Give workflows and at most one file of machines, as {described[-1]} is.")
        cluster = clusters.read(described[0]) if described else self.cluster
        return [self.problem(each) for path in paths if path not in described for each in workflows.read(path, cluster)]

    def problem(self, graph: workflows.Graph) -> Problem:
        return _problem(graph._replace(weight=self.weight))

    def trade_offs(self, problem: Problem) -> list[Problem]:
        graph: workflows.Graph = problem.source
        makespan, rent = schedules.makespan_and_rent(graph, self._heft(problem))
        if (spare := rent - (graph.run * graph.cluster.prices).min(1).sum()) <= 1e-9 * rent:
            return [_weighted(problem, 0.0)]
        return [_weighted(problem, float(f"{rate * makespan / spare:.3g}")) for rate in (0, *EXCHANGE_RATES)]

    def solution(self, problem: Problem, actions: Tensor) -> list[dict[str, Any]]:
        """Each task's `id`, `machine`, `start` and `end`, with parents before their children."""
        instance, state = problem.instance, self.reset(problem.instance)
        for action in actions:
            state = self.step(instance, state, action[None])[0]
        parts = (state[key][0, instance["place"][0]].tolist() for key in ("machine", "start", "end"))
        return schedules.entries(problem.source, *parts)

    def baselines(self, problem: Problem) -> dict[str, Any]:
        found = {"heft": self._heft(problem)}
        if problem.instance["price"].any():
            found["priced_heft"] = self.solution_by(problem, self.baseline(problem.instance))
        return found

    def _heft(self, problem: Problem) -> Any:
        return self.solution_by(problem, lambda step, state: timeline.earliest_finish(problem.instance, state))

    def improve(self, problem: Problem, solution: Any, effort: Effort, rng: Random) -> list[dict[str, Any]]:
        cores, starts, ends = (part.tolist() for part in schedules.arrays(problem.source, solution))
        plan = Search(problem.source, rng).improve(cores, starts, ends, effort)
        return schedules.entries(problem.source, plan.core, plan.start, plan.end)

    def check(self, problem: Problem, solution: Any) -> float:
        makespan, rent = schedules.makespan_and_rent(problem.source, solution)
        return float(makespan + problem.source.weight * rent)

    def details(self, problem: Problem, solution: Any) -> dict[str, float]:
        makespan, rent = schedules.makespan_and_rent(problem.source, solution)
        return {"makespan": makespan, "rent": rent, "weight": problem.source.weight}

    def table(self, problem: Problem, solution: Any) -> list[dict[str, Any]]:
        return sorted(solution, key=itemgetter("start"))

    def plot(self, problem: Problem, solution: Any, figure: Figure) -> None:
        schedules.draw(problem.source, solution, figure)


def _instance(run: Floats, transfer: Floats, prices: Floats, cluster: clusters.Cluster) -> tuple[Batch, Any]:
    """Graphs as `graphs.prepare` takes them with [B, M] weighted prices, and their tasks' [B, N] former places."""
    arrays, order = graphs.prepare(run, transfer)
    arrays["price"] = prices
    if cluster.has_cores:
        arrays["host"] = np.tile(cluster.hosts, (len(run), 1))
    return timeline.with_heft({key: torch.from_numpy(array) for key, array in arrays.items()}), order


def _problem(graph: workflows.Graph) -> Problem:
    prices = graph.weight * graph.cluster.prices[None]
    instance, order = _instance(graph.run[None], graph.transfer[None], prices, graph.cluster)
    return Problem(graph.name, instance | {"place": torch.from_numpy(order.argsort(1))}, graph)


def _weighted(problem: Problem, weight: float) -> Problem:
    """It shares the graph's large arrays."""
    graph = problem.source._replace(name=f"{problem.name}, weight {weight:g}", weight=weight)
    prices = torch.from_numpy(weight * graph.cluster.prices[None])
    return Problem(graph.name, timeline.with_heft(problem.instance | {"price": prices}), graph)
