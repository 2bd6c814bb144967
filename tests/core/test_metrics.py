"""What is logged under which name, and monitors of values that do not exist yet."""

import gymnasium as gym
import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from helpers import Memory, fit, small, task
from lit_rl import DQN, PPO

KEYS = ("loss", "critic_loss", "grad_norm", "return", "length", "capped", "learning_rate", "steps_per_second", "cost")


class Tells(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, length=1):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, 1.0, self.steps == self.length, False, dict.fromkeys(KEYS, -7.0)


@pytest.mark.parametrize(("cls", "loss"), [(PPO, "loss"), (DQN, "critic_loss")])
def test_a_key_of_info_and_our_metric_of_that_name_are_both_kept(cls, loss):
    fit(small(cls), task(Tells, eval_episodes=1, eval_every=8), logger=(log := Memory()))
    ours = [f"train/{key}" for key in (loss, "grad_norm", "return", "length", "learning_rate", "steps_per_second")]
    for name in (*ours, "val/return", "val/length"):
        assert min(log.series(name).values()) >= 0
        assert set(log.series(name.replace("/", "/info_")).values()) == {-7}
    for name in ("train/cost", "val/loss", "val/info_capped"):
        assert set(log.series(name).values()) == {-7}


def test_monitors_wait_for_the_first_episode():
    stop = EarlyStopping("train/return", mode="max", stopping_threshold=39, patience=1)
    best = ModelCheckpoint(".", monitor="train/return", mode="max")
    data, log = task(Tells, env_kwargs={"length": 40}, eval_episodes=1, eval_every=32), Memory()
    model = fit(small(total_timesteps=999), data, callbacks=[stop, best], enable_checkpointing=True, logger=log)
    assert (model.env_steps, best.best_model_score, log.series("train/return")) == (96, 40, {96: 40})
    assert (stop.strict, best.save_top_k) == (True, 1)


def test_monitors_wait_for_the_first_update_but_a_wrong_name_is_an_error():
    data = task(Tells, eval_every=8)
    assert fit(small(DQN), data, callbacks=[EarlyStopping("train/q_value", patience=99)]).env_steps == 64
    with pytest.raises(RuntimeError, match="train/retrun"):
        fit(small(DQN), data, callbacks=[EarlyStopping("train/retrun")])
