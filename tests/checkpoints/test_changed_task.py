"""A run continues on another task only if the user says that this is meant."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from helpers import fit, saved, small, task
from lit_rl import DQN, EnvDataModule, InputError
from lit_rl.cli import main
from lit_rl_datamodules.adapters.fingerprints import EVALUATION, TRAINING, changes


class Pays(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, sign=1):
        self.sign = float(np.sum(sign))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.sign, True, False, {}


class Other(Pays):
    pass


def limit(steps, name="TimeLimit"):
    return {"wrappers": [{name: {"max_episode_steps": steps}}]}


def rewards(function):
    return {"wrappers": [{"TransformReward": {"func": function}}]}


def scaled(factor):
    return rewards(lambda reward: factor * reward)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ({}, {"env_kwargs": {"sign": -1}}, ["env_kwargs"]),
        ({"env_kwargs": {"sign": np.ones(2)}}, {"env_kwargs": {"sign": -np.ones(2)}}, ["env_kwargs"]),
        ({"env_kwargs": {"sign": np.ones(2)}}, {"env_kwargs": {"sign": np.ones(2)}}, []),
        ({"env_kwargs": {"sign": (1, 2)}}, {"env_kwargs": {"sign": [1.0, 2.0]}}, []),
        ({"env": partial(Pays, sign=1)}, {"env": partial(Pays, sign=-1)}, ["env"]),
        ({"env": partial(Pays, sign=1)}, {"env": partial(Other, sign=1)}, ["env"]),
        ({"env": Pays()}, {"env": Other()}, ["env"]),
        ({"env": Pays()}, {"env": Pays()}, []),
        ({"env": lambda: Pays(1)}, {"env": lambda: Pays(-1)}, ["env"]),
        ({"env": lambda: Pays(1)}, {"env": lambda: Pays(1)}, []),
        (rewards(lambda reward: reward), rewards(lambda reward: -reward), ["wrappers"]),
        (scaled(1), scaled(-1), ["wrappers"]),
        (scaled(2), scaled(2), []),
        ({}, {"env_kwargs": {}, "wrappers": [], "num_envs": 3, "eval_episodes": 7}, []),
        ({}, limit(5), ["wrappers"]),
        (limit(5), limit(6), ["wrappers"]),
        (limit(5), limit(5, gym.wrappers.TimeLimit), []),
        (limit(5), {"wrappers": [partial(gym.wrappers.TimeLimit, max_episode_steps=5)]}, []),
        ({}, {"eval_env_kwargs": {"sign": -1}}, ["eval_env_kwargs"]),
    ],
)
def test_a_change_is_told_from_another_spelling(old, new, changed):
    old, new = (EnvDataModule(**{"env": Pays} | arguments).fingerprints for arguments in (old, new))
    assert changes(old, new, (*TRAINING, *EVALUATION)) == changed


@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_a_change_is_refused(has_fingerprints):
    checkpoint = torch.load(path := saved(data=task(Pays))[1])
    if not has_fingerprints:
        del checkpoint["lit_rl"]["fingerprints"]
    torch.save(checkpoint, path)
    for change in ({"env_kwargs": {"sign": -1}}, limit(5)):
        with pytest.raises(InputError, match=f"`{next(iter(change))}`.*task_changed"):
            fit(data=task(Pays, **change), ckpt_path=path)


@pytest.mark.parametrize(
    "change", [{"env_kwargs": {"sign": -1}, "task_changed": True}, {"eval_env_kwargs": {"sign": -1}}]
)
def test_scores_and_replay_of_the_old_task_do_not_carry_over(change):
    def monitors():
        best = ModelCheckpoint("best", monitor="val/return", mode="max")
        return {"callbacks": [best, EarlyStopping("val/return", mode="max")], "enable_checkpointing": True}

    first, path = saved(small(DQN, total_timesteps=32), task(Pays, eval_episodes=1), **monitors())
    model = fit(small(DQN), task(Pays, eval_episodes=1, **change), path, **(options := monitors()))
    best, stop = options["callbacks"]
    assert best.best_model_score == stop.best_score == -1
    assert model.env_steps == 64
    assert model.global_step > first.global_step
    rewards = set(model.minibatches.sample(256, model.rng).reward.tolist())
    assert rewards == ({-1} if "env_kwargs" in change else {1})


def test_on_the_command_line_the_switch_lasts_for_one_call():
    def run(total, *flags):
        sizes = [f"--model.total_timesteps={total}", "--model.n_steps=2", "--data.eval_episodes=1"]
        main(["fit", "--model=PPO", "--data.env=test_changed_task:Pays", "--run_dir=run", *sizes, *flags])

    run(16)
    run(32, "--data.env_kwargs={sign: -1}", "--data.task_changed=true")
    assert torch.load("run/checkpoints/best.ckpt")["lit_rl"]["metrics"]["val/return"] == -1
    with pytest.raises(SystemExit):
        run(48, "--data.env_kwargs={sign: 1}")
