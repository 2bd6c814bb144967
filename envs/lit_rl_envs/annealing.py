"""Simulated annealing (Kirkpatrick et al. 1983), for the tasks whose plans are orders of things to do."""

import math
from collections.abc import Callable
from random import Random
from typing import Protocol

from lit_rl_datamodules import Effort

MOVES = 20
"""In one iteration of an `Effort`."""


class Scored(Protocol):
    @property
    def cost(self) -> float: ...

    @property
    def energy(self) -> float:
        """What the search descends: the cost, and something that tells plans of equal cost apart."""


def anneal[S: Scored](start: S, move: Callable[[S], S], heats: tuple[float, float], effort: Effort, rng: Random) -> S:
    """The cheapest plan that was met.

    Args:
        start: The first plan.
        move: Gives a random neighbour of a plan.
        heats: The first and the last temperature, as shares of the first plan's energy.
        effort: Decides how fast it cools.
        rng: Decides which worse plans are taken.
    """
    best = present = start
    first, last = heats
    for spent in effort:
        heat = start.energy * first * (last / first) ** spent
        for _ in range(MOVES):
            if (moved := move(present)).energy <= present.energy - heat * math.log(1 - rng.random()):
                present, best = moved, moved if moved.cost < best.cost else best
            if not effort.seconds_left:
                break
    return best
