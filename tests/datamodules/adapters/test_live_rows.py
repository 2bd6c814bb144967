"""Which rows each adapter counts as live."""

from contextlib import closing
from functools import partial

import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper

from helpers import always
from lit_rl_datamodules import Collector
from lit_rl_datamodules.adapters.factory import EnvFactory
from toys import Counter, TensorCounter, vector


class FromOne(Counter):
    """No observation is 0."""

    observation_space = spaces.Discrete(2, start=1)

    def reset(self, **kwargs):
        return 1, super().reset(**kwargs)[1]

    def step(self, action):
        return 2, *super().step(action)[1:]


def wrapped_vector(mode):
    """The wrapper keeps the members from being stepped one by one."""
    return VectorWrapper(vector(FromOne, 3, mode))


ADAPTERS = {"local": (FromOne, 0), "workers": (FromOne, 2), "tensor": (TensorCounter, 0)}
ADAPTERS |= {mode.name: (partial(wrapped_vector, mode), 0) for mode in AutoresetMode}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_only_the_wanted_rows_play_and_training_then_has_them_all(adapter):
    env, workers = ADAPTERS[adapter]
    with closing(EnvFactory(env, None, []).open(3, workers)) as envs:
        collector, act = Collector(envs, torch.device("cpu"), torch.float32), always(0, 3)
        collector.reset(0, [1])
        assert (envs.live, [episode.length for episode in collector.play(act, 9)], envs.live) == ([1], [3], [])
        collector.reset(0)
        idle = [collector.step(act).idle for _ in range(5)]
    assert idle == [[], [], [], [0, 1, 2] if adapter == "NEXT_STEP" else [], []]
