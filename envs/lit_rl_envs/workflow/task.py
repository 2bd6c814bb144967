"""Scheduling a task graph, one task at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl_datamodules import InputError, Problem, TensorTask, checks
from lit_rl_datamodules.tasks.base import Batch, Figure, Rule
from lit_rl_envs.plane import features, states_along
from lit_rl_envs.reading import Floats
from lit_rl_envs.workflow import clusters, graphs, schedules, timeline, view, workflows


class Workflow(TensorTask):
    """Place each task of a graph on a machine. The cost is the makespan, plus `weight` times the rent.

    An action is one of the ready tasks on offer and a machine. The last step earns 1 - cost / HEFT's cost.

    Args:
        tasks: How many a generated graph has.
        machines: A YAML or JSON file with `machines` and `bandwidth`, or the same as a dict. By default files are
            solved on four machines of speeds 1, 1.5, 2 and 3, as half of the generated graphs are.
        weight: How much the rent counts. That is the sum of each machine's price times its busy time.
        candidates: How many ready tasks are on offer, in the order of their ranks.
    """

    generator_keywords = ("tasks",)

    def __init__(
        self,
        tasks: checks.Count = 30,
        machines: str | Path | dict[str, Any] | None = None,
        weight: float = 0.0,
        candidates: checks.Count = 6,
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
        self._draws_speeds = machines is None

    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        speeds, prices = (np.tile(part, (count, 1)) for part in (self.cluster.speeds, self.cluster.prices))
        if self._draws_speeds:
            drawn = rng.uniform(1, rng.uniform(1, 5, (count, 1)), speeds.shape)
            speeds = prices = np.where(rng.random((count, 1)) < 0.5, speeds, drawn)
        return self.instance(*graphs.generate(count, self.tasks, speeds, rng), prices)[0]

    def instance(self, run: Floats, transfer: Floats, prices: Floats) -> tuple[Batch, Any]:
        """Graphs as `graphs.prepare` takes them with [B, M] prices, and the [B, N] former places of their tasks."""
        arrays, order = graphs.prepare(run, transfer)
        arrays["price"] = self.weight * prices
        return timeline.with_heft({key: torch.from_numpy(array) for key, array in arrays.items()}), order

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
        return lambda step, state: timeline.earliest_finish(instance, state)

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
        instance, order = self.instance(graph.run[None], graph.transfer[None], graph.cluster.prices[None])
        return Problem(graph.name, instance | {"place": torch.from_numpy(order.argsort(1))}, graph)

    def solution(self, problem: Problem, actions: Tensor) -> list[dict[str, Any]]:
        """Each task's `id`, `machine`, `start` and `end`, with parents before their children."""
        instance, graph = problem.instance, problem.source
        state = states_along(self, instance, actions)[-1]
        parts = (state[key][0, instance["place"][0]].tolist() for key in ("machine", "start", "end"))
        return [
            {"id": key, "machine": graph.cluster.names[machine], "start": start, "end": end}
            for key, machine, start, end in zip(graph.ids, *parts, strict=True)
        ]

    def check(self, problem: Problem, solution: Any) -> float:
        makespan, rent = schedules.makespan_and_rent(problem.source, solution)
        return makespan + self.weight * rent

    def details(self, problem: Problem, solution: Any) -> dict[str, float]:
        return dict(zip(("makespan", "rent"), schedules.makespan_and_rent(problem.source, solution), strict=True))

    def plot(self, problem: Problem, solution: Any, figure: Figure) -> None:
        schedules.draw(problem.source, solution, figure)
