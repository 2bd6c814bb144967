"""POMO encodes a set once, so it refuses one that changes."""

import pytest
from gymnasium import spaces

from helpers import fit, small, task
from lit_rl import POMO, InputError
from lit_rl_envs.routing.tsp import TSP
from toys import Sampler


class Drifting(TSP):
    def observe(self, instance, state):
        seen = super().observe(instance, state)
        return seen | {"nodes": seen["nodes"] + seen["action_mask"].unsqueeze(-1)}


class Restless(Sampler):
    def __init__(self):
        parts = {"nodes": spaces.Box(0, 1, (3, 2)), "action_mask": spaces.Box(1, 1, (3,), "int8")}
        super().__init__(spaces.Dict(parts), spaces.Discrete(3))


@pytest.mark.parametrize("env", [Drifting, Restless])
def test_nodes_that_change_during_an_episode_are_refused(env):
    with pytest.raises(InputError, match=r"changes observation\['nodes'\]"):
        fit(small(POMO, total_timesteps=8), task(env))
