"""The classic control tasks, step by step against Gymnasium's."""

import ast
import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch

from lit_rl_datamodules.tasks.base import seeded
from lit_rl_envs.control.cartpole import CartPole
from lit_rl_envs.control.pendulum import Pendulum
from lit_rl_envs.control.pictures import ORANGE
from manual import DOCS, blocks


def balancing(observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("task", "name", "kwargs"),
    [(CartPole(), "CartPole-v1", {}), (Pendulum(), "Pendulum-v1", {}), (Pendulum(3.0), "Pendulum-v1", {"g": 3.0})],
)
def test_each_step_is_gymnasiums(task, name, kwargs, seed):
    theirs, instance = gym.make(name, **kwargs), seeded(task, [seed])
    assert (task.observation_space, task.action_space) == (theirs.observation_space, theirs.action_space)
    assert task.max_steps == theirs.spec.max_episode_steps
    theirs.action_space.seed(seed)
    (observation, _), state, ended = theirs.reset(seed=seed), task.reset(instance), False
    while not ended:
        np.testing.assert_allclose(task.observe(instance, state)[0], observation, atol=1e-5)
        state = dict(zip(state, torch.tensor(np.array(theirs.unwrapped.state))[:, None], strict=True))  # no drift
        action = theirs.action_space.sample()
        action = 1.5 * action if name == "Pendulum-v1" else balancing(observation) if seed % 2 else action
        observation, reward, terminated, truncated, _ = theirs.step(action)
        state, own_reward, own_end = task.step(instance, state, torch.tensor(np.array([action])))
        assert (own_reward.item(), own_end.item()) == (pytest.approx(reward, abs=1e-5), terminated)
        ended = terminated or truncated
    assert truncated == (name == "Pendulum-v1" or seed % 2 == 1)


@pytest.mark.parametrize(("task", "start"), [(CartPole(), [1.0, 0, 0.2, 0]), (Pendulum(), [-1.0, 0])])
def test_the_picture_shows_the_rod_up_and_to_the_right(task, start):
    instance = {"start": torch.tensor([start])}
    picture = task.render(instance, task.reset(instance))
    rows, columns = (picture == ORANGE).all(2).nonzero()
    assert columns.mean() > picture.shape[1] / 2 and np.corrcoef(rows, columns)[0, 1] < -0.8


def test_the_manuals_example_is_the_bundled_pendulum():
    def methods(text):
        found = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
        return {node.name: [*map(ast.dump, node.body)] for node in found}

    shown = methods(blocks(DOCS / "tensor_tasks.md")[0].text)
    del shown["observe"]  # the bundled one can also hide the spin
    assert len(shown) == 3 and shown.items() <= methods(inspect.getsource(Pendulum)).items()


@pytest.mark.parametrize(("cls", "kept"), [(CartPole, [0, 2]), (Pendulum, [0, 1])])
def test_velocities_can_be_hidden(cls, kept):
    whole, hidden = cls(), cls(velocities=False)
    state = whole.reset(instance := whole.generate(3, np.random.default_rng(0)))
    assert torch.equal(hidden.observe(instance, state), whole.observe(instance, state)[:, kept])
    assert np.array_equal(hidden.observation_space.high, whole.observation_space.high[kept])


@pytest.mark.parametrize("position", [-2.39, 2.39])
def test_the_track_ends(position):
    task, start = CartPole(), {"start": torch.tensor([[position, position / 2, 0, 0], [position, 0, 0, 0]])}
    assert task.step(start, task.reset(start), torch.tensor([0, 0]))[2].tolist() == [True, False]
