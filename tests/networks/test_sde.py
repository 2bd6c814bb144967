"""State-dependent exploration."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.distributions import Normal

from helpers import fit, small, task
from lit_rl import A2C, PPO, SAC, TQC, InputError
from lit_rl.networks.mlp import MLP
from lit_rl.networks.sde import SdeGaussian

BOX = gym.spaces.Box(-1, 1, (1,))


def head(log_std):
    (made := SdeGaussian(BOX, log_std)).attach(MLP(1, [2], nn.Tanh, 1))
    return made


def test_the_noise_is_linear_in_the_features_and_has_the_density_that_is_learned_from():
    sde, outputs = head(math.log(0.1)), tensor([[0.5, 3.0, 4.0]])
    sample = sde.sample(outputs, None, tensor([[[1.0, -2.0]]]))
    assert sample.item() == pytest.approx(0.5 + 0.3 - 0.8, abs=1e-6)
    log_prob, entropy = sde.evaluate(outputs, None, sample)
    truth = Normal(0.5, 0.5)
    torch.testing.assert_close((log_prob[0], entropy[0]), (truth.log_prob(sample)[0, 0], truth.entropy()))


@pytest.mark.parametrize(("log_std", "feature"), [(1000, 1.0), (0, 1e12), (-1000, 0.0)])
def test_the_deviation_is_bounded_whatever_the_weights_and_the_features_do(log_std, feature):
    sde, outputs = head(log_std), tensor([0.0, feature, feature]).expand(4000, 3)
    samples = sde.sample(outputs, None, sde.noise((4000,))).detach()
    assert samples.std() < 1.05 * math.exp(2)
    sum(sde.evaluate(outputs, None, samples)).sum().backward()
    assert sde.log_std.grad.isfinite().all()


class Still(gym.Env):
    """Its observation never changes, so an action changes only with the noise."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), BOX

    def __init__(self, log):
        log.append(actions := [])
        self.actions = actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.actions.append(float(action[0]))
        return np.ones(1, np.float32), 0.0, len(self.actions) == 10, False, {}


@pytest.mark.parametrize(
    ("cls", "settings", "changes"),
    [
        (PPO, {"sde_sample_freq": 3, "n_steps": 8}, [3, 6, 8, 11, 14]),
        (A2C, {"n_steps": 4}, [4, 8, 12]),
        (SAC, {"sde_sample_freq": 4, "learning_starts": 0}, [4, 8, 10, 12]),
        (TQC, {"train_freq": 8, "learning_starts": 0}, [8, 10]),
    ],
)
def test_each_environment_keeps_its_own_noise_for_as_long_as_asked(cls, settings, changes):
    log, still = [], {"learning_rate": 0, "normalize_observations": False, "log_std_init": -4, "total_timesteps": 32}
    fit(small(cls, use_sde=True, **still | settings), task(lambda: Still(log)))
    first, second = (np.array(actions) for actions in log if actions)
    assert (np.flatnonzero(np.diff(first)) + 1).tolist() == changes
    assert (first != second).all()


@pytest.mark.parametrize("cls", [PPO, SAC])
def test_what_cannot_work_is_refused_by_name(cls):
    with pytest.raises(InputError, match="use_sde"):
        fit(small(cls, use_sde=True), task("CartPole-v1"))
    with pytest.raises(InputError, match="use_sde"):
        model = small(cls, use_sde=True, net_arch=None, actor=lambda space, n: nn.Linear(3, n))
        fit(model, task("Pendulum-v1"))
    with pytest.raises(InputError, match="sde_sample_freq"):
        cls(sde_sample_freq=4)
