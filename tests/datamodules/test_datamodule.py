"""The forms of `env`, evaluation, and reaching the training environments."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from lightning import Callback

from helpers import Batches, Memory, fit, small, task, trainer, weights
from lit_rl import EnvDataModule, InputError
from lit_rl_datamodules.support import names
from toys import Counter, Sampler, ShortOrLong, TensorCounter, vector


def validate(model, data, **kwargs):
    return trainer(**kwargs).validate(model, data, verbose=False)[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: EnvDataModule("toys:Counter"),
        lambda: EnvDataModule(Counter),
        lambda: EnvDataModule(lambda length: Counter(length), env_kwargs={"length": 3}),
        lambda: EnvDataModule(Counter(), eval_env=Counter()),
        lambda: EnvDataModule(SyncVectorEnv([Counter] * 3), eval_env=SyncVectorEnv([Counter] * 4)),
        lambda: EnvDataModule(TensorCounter),
        lambda: EnvDataModule(Counter, env_kwargs={"length": 9}, wrappers=[{"TimeLimit": {"max_episode_steps": 3}}]),
    ],
)
def test_every_form_of_env_trains_and_validates(make):
    metrics = fit(data=make()).trainer.callback_metrics
    assert (metrics["train/return"], metrics["val/return"], metrics["val/length"]) == (6, 6, 3)


def test_module_id_and_plugin_register_environments(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'toys:Counter')")
    (tmp_path / "plug.py").write_text("import gymnasium\ndef go(): gymnasium.register('plug/Task-v0', 'toys:Counter')")
    (info := tmp_path / "plug-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[lit_rl.envs]\nplug = plug:go\n")
    monkeypatch.syspath_prepend(tmp_path)
    names.load_plugins.cache_clear()
    for env in ("plug/Task-v0", "mine:Mine-v0", "Mine"):
        assert fit(data=task(env)).trainer.callback_metrics["train/return"] == 6
    assert "plug" in sys.modules


def test_a_ready_environment_is_neither_validated_nor_closed():
    env = Counter()
    env.close = pytest.fail
    assert "val/return" not in fit(data=EnvDataModule(env)).trainer.callback_metrics


class OldReset(Counter):
    def reset(self):
        return self.state


class OldStep(Counter):
    def step(self, action):
        return self.state, 0.0, False, {}


class WrongShape(Counter):
    observation_space = spaces.Box(0, 100, (4,))


class OutOfRange(Counter):
    observation_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 2, {}


ONE = Counter()


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: task("CartPol-v1"), "Did you mean CartPole-v1"),
        (lambda: task("nowhere:Env"), "No module named 'nowhere'"),
        (lambda: task("toys:Missing"), "Missing"),
        (lambda: task(env_kwargs={"gravty": 1}), "gravty"),
        (lambda: task(lambda: ONE), "make a new environment on each call"),
        (lambda: task(lambda: ONE, num_envs=1, eval_episodes=1), "make a new environment on each call"),
        (lambda: task(ONE), "`num_envs` is 2"),
        (lambda: task(ONE, num_envs=1, num_workers=1), "num_workers"),
        (lambda: task(OldReset), r"old Gym form.*\(observation, info\)"),
        (lambda: task(OldStep), "4 values, as in old Gym"),
        (lambda: task(object), "Subclass `gymnasium.Env`"),
        (lambda: task(WrongShape), r"shape \(1,\)"),
        (lambda: task(OutOfRange), r"outside Discrete\(2\)"),
        (lambda: task(lambda: Sampler(spaces.Text(3), spaces.Discrete(2))), "Text"),
        (lambda: task(lambda: Sampler(spaces.Discrete(2), spaces.Dict())), "action space Dict"),
        (lambda: task(eval_env="Acrobot-v1", eval_episodes=1), "spaces do not match"),
        (lambda: task(num_envs=1.5), "`num_envs` must be a whole number"),
        (lambda: task(num_envs=1e9), "`num_envs` must be between"),
    ],
)
def test_a_bad_task_gets_a_message_with_the_cause(make, text):
    with pytest.raises(InputError, match=text):
        fit(data=make())


@pytest.mark.parametrize("episodes", [2, 10, 14])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_short_episodes_are_not_over_counted(episodes, mode):
    env = ShortOrLong if mode is None else vector(ShortOrLong, 3, mode)
    assert validate(small(), EnvDataModule(env, eval_episodes=episodes))["val/length"] == 5.5


def test_validation_repeats_whatever_the_training_settings_and_test_has_other_seeds():
    model = fit(data=task("Pendulum-v1"))
    results = [validate(model, task("Pendulum-v1", num_envs=n, eval_episodes=3))["val/return"] for n in (1, 5)]
    tested = trainer().test(model, task("Pendulum-v1", eval_episodes=3), verbose=False)[0]["test/return"]
    assert results[0] == results[1] != tested


class Global(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.normal() + torch.randn(()).item(), *rest


def test_validation_changes_nothing_in_training():
    runs = []
    for episodes in (0, 3):
        np.random.seed(0)
        torch.manual_seed(0)
        runs.append(weights(fit(small(total_timesteps=128), task(Global, eval_episodes=episodes, eval_every=32))))
    assert torch.equal(*runs)


def test_an_endless_episode_stops_at_the_cap():
    result = validate(small(), task("CliffWalking-v1", eval_episodes=2, eval_max_steps=50))
    assert (result["val/length"], result["val/capped"]) == (50, 1)


def test_validation_follows_its_period_and_logs_info():
    log = Memory()
    data = task(Counter, eval_episodes=2, eval_every=64, eval_env_kwargs={"length": 2})
    fit(small(total_timesteps=150), data, logger=log)
    assert log.series("val/return") == {64: 3, 128: 3, 160: 3}
    assert (log.series("val/cost")[160], log.series("val/success_rate")[160]) == (7, 1)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"env": lambda: vector(Counter)}])
def test_a_curriculum_reaches_the_training_environments(options):
    class Longer(Callback):
        def on_train_start(self, trainer, module):
            data.set_attr("length", 4)
            assert (data.get_attr("length"), data.call("scaled", factor=2)) == ([4, 4], [8, 8])
            with pytest.raises((AttributeError, RuntimeError), match="lenght"):
                data.set_attr("lenght", 4)

    data, batches = task(**{"env": Counter, "eval_episodes": 1} | options), Batches()
    model = fit(data=data, callbacks=[Longer(), batches])
    assert {episode.length for batch in batches.seen for episode in batch.episodes} == {4}
    assert model.trainer.callback_metrics["val/length"] == 3


def test_a_native_vector_environment_counts_only_real_steps():
    batches = Batches()
    model = fit(small(total_timesteps=400), EnvDataModule(gym.make_vec("CartPole-v1", 4)), callbacks=[batches])
    assert model.env_steps == sum(batch.reward.sum() for batch in batches.seen) < 64 * len(batches.seen)


def test_validation_is_not_rescaled_by_reward_wrappers():
    data = task(Counter, wrappers=["NormalizeReward", {"ClipReward": {"max_reward": 1}}], eval_episodes=2)
    assert fit(data=data).trainer.callback_metrics["val/return"] == 6


def test_no_success_is_a_rate_of_zero():
    class Once(Counter):
        def step(self, action):
            *rest, _ = super().step(action)
            self.steps = getattr(self, "steps", 0) + 1
            return *rest, {"is_success": True} if self.steps == 3 else {}

    fit(data=task(Once, eval_episodes=1, eval_every=32), logger=(log := Memory()))
    assert log.series("val/success_rate") == {32: 1, 64: 0}
