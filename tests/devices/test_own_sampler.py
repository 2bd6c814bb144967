"""A user's sampler works in NumPy, wherever the replay and the networks are."""

import numpy as np
import pytest
import torch

from helpers import fit, small, task
from lit_rl import DQN
from lit_rl_datamodules import Sampler
from lit_rl_datamodules.replay import storage


class Weighted(Sampler):
    def __init__(self, replay):
        super().__init__(replay)
        self.priorities = replay.keep_priorities()

    def choose(self, count, generator):
        return np.concatenate([self.replay.newest(1), self.priorities.draw(count - 1, generator)])

    def weights(self, ids):
        return np.ones(len(ids)) / self.priorities[ids]

    def feedback(self, ids, errors):
        self.priorities[ids] = self.priorities[ids] / 2 + np.sqrt(errors)


class OwnSampler(DQN):
    def sampler(self, replay):
        return Weighted(replay)


@pytest.mark.parametrize("on_device", [True, False])
def test_it_chooses_weighs_and_gets_errors(on_device, device, monkeypatch):
    monkeypatch.setattr(storage, "place_buffer", lambda *args: torch.device(device.name if on_device else "cpu"))
    model = fit(small(OwnSampler, total_timesteps=24, n_steps=2), task(), **device.trainer)
    assert np.ptp(model.minibatches.sampler.priorities[model.replay.newest(24)]) > 0
