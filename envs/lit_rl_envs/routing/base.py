"""What the routing problems share."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gymnasium import spaces

from lit_rl_datamodules import InputError, Problem, TensorTask, checks
from lit_rl_datamodules.tasks.base import MAX_STARTS, Batch, Figure
from lit_rl_envs.plane import features, symmetries
from lit_rl_envs.reading import MAX_NUMBER
from lit_rl_envs.routing import plans, stops

MIN_STARTS, START_WORK = 8, 2**23
"""The starts of a large instance are limited to about so many logits in all."""


class Routing(TensorTask):
    """An action is the next of `count` nodes, and a reward minus the way there. The state's `cost` sums the ways.

    The other arguments are the lengths of the observation's parts of these names, which the attention policy reads.
    """

    distinct_starts = True

    def __init__(self, count: int, nodes: int, focus: int, node_state: int, context: int) -> None:
        self.action_space = spaces.Discrete(count)
        self.observation_space = spaces.Dict(
            nodes=features(count, nodes),
            positions=features(count, 2),
            focus=spaces.MultiDiscrete([count] * focus),
            node_state=features(count, node_state),
            context=features(context),
            action_mask=spaces.MultiBinary(count),
        )

    def info(self, instance: Batch, state: Batch) -> Batch:
        return {"cost": state["cost"]}

    def augment(self, instance: Batch) -> Sequence[Batch]:
        return symmetries(instance, "points")

    def starts_to_try(self, instance: Batch) -> int:
        return min(MAX_STARTS, max(MIN_STARTS, START_WORK // instance["points"].shape[1] ** 2))

    @abstractmethod
    def cycles(self, problem: Problem, solution: Any) -> list[list[int]]:
        """Each vehicle's nodes, beginning with the depot."""

    def read(self, path: Path) -> Sequence[Problem]:
        return self.read_all([path])

    def details(self, problem: Problem, solution: Any) -> dict[str, Any]:
        names = problem.source.names
        return {"names": [[names[node] for node in cycle] for cycle in self.cycles(problem, solution)]} if names else {}

    def table(self, problem: Problem, solution: Any) -> list[dict[str, Any]]:
        return plans.rows(problem.source, self.cycles(problem, solution))

    def plot(self, problem: Problem, solution: Any, figure: Figure) -> None:
        plans.draw(problem.source, self.cycles(problem, solution), figure)


def sheet_format(
    ignore_columns: str | Sequence[str], decimal: str | None, capacity: float | None = None
) -> stops.Format:
    """The checked keywords that tell how to read a sheet."""
    ignored = [*map(str, [ignore_columns] if isinstance(ignore_columns, str) else ignore_columns)]
    capacity = None if capacity is None else checks.number("vehicle_capacity", capacity, 1e-6, MAX_NUMBER)
    return stops.Format(ignored, checks.choice("decimal", decimal, None, ".", ","), capacity)


def check_visits(visits: Iterable[int], nodes: Iterable[int]) -> None:
    """Refuse a solution that does not visit each of the `nodes` once, or that visits another."""
    made, wanted = Counter(visits), Counter(nodes)
    if made != wanted:
        node = min((made - wanted) + (wanted - made))
        raise InputError(f"Node {node} is visited {made[node]} times, not {wanted[node]}.")
