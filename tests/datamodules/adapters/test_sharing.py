"""Lending environments to other processes changes no result."""

import math
import sys
import time
from functools import wraps
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv, pendulum
from gymnasium.wrappers import DtypeObservation, FlattenObservation

from lit_rl_datamodules.adapters import sharing
from lit_rl_datamodules.adapters.factory import EnvFactory
from lit_rl_datamodules.adapters.local import LocalEnvs
from lit_rl_datamodules.support.packing import map_tensors

ROWS = 5


class Twins:
    """The same environments with and without lending. Each step asserts that they agree."""

    def __init__(self, name):
        def make():
            return [gym.make(name, max_episode_steps=23) for _ in range(ROWS)]

        self.shared, self.local = sharing.SharedEnvs(name, make(), 3), LocalEnvs(name, make())
        self.local.action_space.seed(0)
        for envs in (self.shared, self.local):
            envs.reset(7)

    def step(self, count):
        for _ in range(count):
            actions = np.array([self.local.action_space.sample() for _ in range(ROWS)])
            np.testing.assert_equal(self.shared.step(actions), self.local.step(actions))
            assert torch.equal(self.shared.seen[0], self.local.seen[0])

    def step_until_lent(self):
        deadline = time.monotonic() + 60
        while not self.shared.lent:
            assert time.monotonic() < deadline
            self.step(1)
            time.sleep(0.01)


@pytest.fixture
def twins(request, monkeypatch):
    for name, value in {"FIRST_SECONDS": 0, "MIN_SHARE_SECONDS": 1e-9, "MAX_SHARE": math.inf}.items():
        monkeypatch.setattr(sharing, name, value)
    monkeypatch.setattr(sys, "path", [*sys.path, Path()])  # Python tolerates this
    before = set(psutil.Process().children())
    twins = Twins(getattr(request, "param", "CartPole-v1"))
    twins.step_until_lent()
    twins.helpers = set(psutil.Process().children()) - before
    yield twins
    twins.shared.close()
    assert not any(helper.is_running() for helper in twins.helpers)


@pytest.mark.parametrize("twins", ["CartPole-v1", "Hopper-v5"], indirect=True)
def test_steps_and_checkpoints_are_those_of_one_process(twins):
    twins.step(60)
    assert (twins.shared.lent, len(twins.helpers)) == (range(1, ROWS), 2)
    np.testing.assert_equal(*(map_tensors(torch.Tensor.numpy, envs.state()) for envs in (twins.shared, twins.local)))


def test_the_environments_come_back_when_a_users_code_asks_for_them(twins):
    twins.step(30)
    np.testing.assert_equal(twins.shared.get_attr("state"), twins.local.get_attr("state"))
    for envs in (twins.shared, twins.local):
        envs.set_attr("gravity", 1.0)
    twins.step(60)
    assert not twins.shared.lent


def test_they_come_back_for_a_look_at_the_list_too(twins):
    for env in (*twins.shared.envs, *twins.local.envs):
        env.unwrapped.gravity = 1.0
    twins.step(30)
    assert not twins.shared.lent


def test_a_helper_that_dies_costs_nothing(twins):
    twins.step(30)
    twins.helpers.copy().pop().kill()
    twins.step(60)
    assert not twins.shared.lent


def test_helpers_that_gain_nothing_are_dismissed(twins, monkeypatch):
    monkeypatch.setattr(sharing, "MAX_SHARE", 0)
    monkeypatch.setattr(sharing, "WINDOW_SECONDS", 0)
    twins.step(40)
    assert not twins.shared.lent


def test_only_gymnasiums_own_unchanged_code_is_lent(monkeypatch):
    class Own(gym.Wrapper):
        def step(self, action):
            return super().step(action)

    assert sharing.can_lend(gym.make("CartPole-v1"))
    assert not sharing.can_lend(Own(gym.make("CartPole-v1")))
    assert not sharing.can_lend(gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")))
    assert sharing.can_lend(gym.make("Pendulum-v1")) and sharing.can_lend(gym.make("Hopper-v5"))
    monkeypatch.setattr(CartPoleEnv, "step", wraps(CartPoleEnv.step)(lambda self, action: None))
    monkeypatch.setattr(pendulum, "angle_normalize", lambda angle: angle)
    assert not sharing.can_lend(gym.make("CartPole-v1"))
    assert not sharing.can_lend(gym.make("Pendulum-v1"))


def test_environments_with_masks_stay_here(monkeypatch):
    monkeypatch.setattr(sharing.SharedEnvs, "_judge", None)
    monkeypatch.setattr(sharing, "FIRST_SECONDS", 0)
    flat = [DtypeObservation(FlattenObservation(gym.make("Taxi-v4")), np.float32) for _ in range(2)]
    (envs := sharing.SharedEnvs("Taxi", flat, 2)).reset(0)
    assert envs.step(np.zeros(2, int))[0].tolist() == [-1, -1]


def test_environments_that_a_user_may_hold_are_not_lent():
    def kind(env):
        return type(EnvFactory(env, None, []).open(2, 0, cores=2))

    assert (kind("CartPole-v1"), kind(lambda: gym.make("CartPole-v1"))) == (sharing.SharedEnvs, LocalEnvs)
