"""What the routing problems share."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from gymnasium import spaces

from lit_rl_datamodules import InputError, Problem, TensorTask
from lit_rl_datamodules.tasks.base import Batch, Figure
from lit_rl_envs.plane import features, symmetries
from lit_rl_envs.routing.maps import degrees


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

    def plot(self, problem: Problem, solution: Any, figure: Figure) -> None:
        """Draw a tour, or routes from the depot in a colour each."""
        source, axes, on_globe = problem.source, figure.subplots(), problem.source.metric == "GEO"
        points = degrees(source.points)[:, ::-1] if on_globe else source.points
        size = 4 if len(points) <= 200 else 1.5
        for index, cycle in enumerate([[source.depot, *route] for route in solution] if source.demand else [solution]):
            axes.plot(*points[[*cycle, cycle[0]]].T, "o-", markersize=size, linewidth=1.2, color=f"C{index}")
        if source.demand:
            axes.plot(*points[source.depot], "ks", markersize=9, label="depot")
            axes.legend()
        for node, place in enumerate(points if len(points) <= 60 else ()):
            axes.annotate(str(node), place, xytext=(3, 3), textcoords="offset points", fontsize=7)
        axes.set(xlabel="longitude" if on_globe else "x", ylabel="latitude" if on_globe else "y")
        axes.set_aspect("equal", adjustable="datalim")


def check_visits(visits: Iterable[int], nodes: Iterable[int]) -> None:
    """Refuse a solution that does not visit each of the `nodes` once, or that visits another."""
    made, wanted = Counter(visits), Counter(nodes)
    if made != wanted:
        node = min((made - wanted) + (wanted - made))
        raise InputError(f"Node {node} is visited {made[node]} times, not {wanted[node]}.")
