"""A run that stops and goes on ends as one that never stopped, or says why not."""

import copy
import pickle
import random
import shutil
from collections import deque
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

import lit_rl
from helpers import Memory, SaveEach, fit, rich, same, saved, slow, small, task, task_for, trainer
from lit_rl import A2C, DDPG, DQN, POMO, PPO, QRDQN, SAC, TD3, RunDir
from lit_rl_datamodules.adapters import journal
from lit_rl_datamodules.support.packing import pack, unpack
from toys import Counter, Honest, TensorCounter, vector

NEW_EPISODES = "New episodes begin"


def resumes_exactly(make_model, make_task, callbacks=list, every=3, **options):
    """Whether the run ends the same from each of several stops, even in a process that is seeded otherwise."""
    whole = fit(make_model(), make_task(), callbacks=[*callbacks(), saves := SaveEach()], **options)
    results = []
    for path in saves.paths[:-1][:: max(1, len(saves.paths) // every)]:
        seed_everything(99)
        results.append(same(whole, fit(make_model(), make_task(), path, callbacks=callbacks(), **options)))
    assert results
    return all(results)


@pytest.mark.parametrize("precision", ["32-true", slow("64-true"), slow("bf16-mixed")])
def test_resuming_is_exact(algorithm, precision, messages):
    make_task = partial(task_for, algorithm, eval_episodes=1, eval_every=64)
    assert resumes_exactly(partial(rich, algorithm), make_task, every=4, precision=precision)
    assert NEW_EPISODES not in messages.text


@pytest.mark.parametrize("cls", [PPO, *(slow(cls) for cls in (DQN, SAC, DDPG, TD3, POMO))])
def test_resuming_compiled_updates_is_exact(cls, traced):
    assert resumes_exactly(partial(rich, cls, compile=True), partial(task_for, cls), every=2)


@pytest.mark.parametrize("limit", [slow({"max_epochs": 1}), {"max_steps": 11}])
def test_a_run_saved_after_the_trainer_stopped_it_goes_on_exactly(algorithm, limit):
    data = partial(task_for, algorithm, eval_every=64)
    _, path = saved(rich(algorithm), data(), **limit)
    resumed = fit(rich(algorithm), data(), path)
    seed_everything(0)
    assert same(resumed, fit(rich(algorithm), data()))


def test_extending_a_finished_run_equals_a_longer_one(algorithm):
    steady = {"learning_rate": 1e-2, **({"priority_beta": 0.5} if algorithm in (DQN, QRDQN, SAC) else {})}
    steady |= {"exploration_fraction": 0} if issubclass(algorithm, DQN) else {}
    steady |= {"gamma": 0.9} if algorithm is SAC else {}
    steady |= {"n_steps": 4} if algorithm is A2C else {}  # so that its cycles are the same in both runs
    _, path = saved(rich(algorithm, total_timesteps=64, **steady), task_for(algorithm))
    extended = fit(rich(algorithm, **steady), task_for(algorithm), path)
    seed_everything(0)
    assert same(extended, fit(rich(algorithm, **steady), task_for(algorithm)))


def test_a_resume_halfway_has_half_the_rates_and_no_burst():
    settings = {"total_timesteps": 200, "exploration_fraction": 1, "exploration_final_eps": 0, "learning_starts": 20}
    make = partial(small, DQN, learning_rate={"kind": "linear", "start": 1e-3}, **settings)
    _, path = saved(make(), task(eval_every=100), max_epochs=1)
    seen = []

    class Look(Callback):
        def on_train_batch_start(self, trainer, model, *args):
            seen.append((model.scheduled["exploration_rate"].item(), trainer.optimizers[0].param_groups[0]["lr"]))

    assert fit(make(), task(eval_every=100), path, callbacks=[Look()]).global_step == 90
    assert seen[0] == (0.5, 5e-4)


def test_a_run_that_ends_in_the_warm_up_is_saved_and_goes_on():
    make = partial(small, SAC, learning_starts=100)
    model = fit(make(), task_for(SAC, eval_every=16), enable_checkpointing=True)
    path = model.trainer.checkpoint_callback.best_model_path
    assert (model.global_step, lit_rl.load(path).env_steps) == (0, 64)
    assert fit(make(total_timesteps=110), task_for(SAC), path).counters.updates == 5


def test_a_second_fit_keeps_the_replay_and_the_optimisers():
    model = fit(small(DQN, learning_starts=40))
    model.total_timesteps = 128
    assert (fit(model).global_step, len(model.replay)) == (32, 128)
    assert {int(state["step"]) for state in model.trainer.optimizers[0].state.values()} == {12 + 32}


def test_a_second_fit_on_another_task_refills_the_buffer_before_it_updates(messages):
    model = fit(small(DQN, learning_starts=40))
    model.total_timesteps = 128
    assert (fit(model, task(env_kwargs={"sutton_barto_reward": True})).global_step, len(model.replay)) == (12, 64)
    assert "The task has changed" in messages.text


@pytest.mark.parametrize("form", [partial, lambda cls: cls(), lambda cls: lambda: cls()])
def test_a_second_fit_takes_no_replay_from_another_class_of_environment(form):
    model = fit(small(DQN), task(Counter, num_envs=1))
    for cls, stored in ((Honest, 32), (Honest, 64)):
        model.total_timesteps += 32
        assert len(fit(model, task(form(cls), num_envs=1)).replay) == stored


def test_a_fitted_model_can_be_copied(algorithm):
    model = fit(rich(algorithm), task_for(algorithm))
    assert same(model, copy.deepcopy(model))
    assert len(pickle.dumps(model)) < 300_000


def test_validation_changes_nothing_even_where_the_environment_draws_global_numbers():
    class Greedy(Counter):
        def __init__(self):
            super().__init__(int(torch.randint(3, 9, ())))

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + random.random() + np.random.rand(), *rest

    models = []
    for episodes in (0, 3):
        seed_everything(0)
        models.append(fit(rich(PPO), task(Greedy, eval_episodes=episodes, eval_every=32)))
    assert same(*models)


class Cools(Callback):
    def on_train_epoch_end(self, trainer, model):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2
        model.scheduled["clip_range"] /= 2


def test_what_a_callback_does_at_an_epochs_end_survives_a_save_in_any_cycle():
    make, data = partial(small, total_timesteps=192), partial(task, eval_episodes=1, eval_every=64)
    saver = ModelCheckpoint("all", every_n_train_steps=1, save_top_k=-1)
    whole = fit(make(), data(), callbacks=[Cools(), saver], enable_checkpointing=True)
    assert len(paths := list(Path("all").iterdir())) == 6
    assert all(same(whole, fit(make(), data(), path, callbacks=[Cools()])) for path in paths)


def test_a_save_after_a_resume_that_ran_nothing_keeps_the_replay():
    _, path = saved(rich(DQN), task(eval_every=64), max_epochs=1)
    fit(rich(DQN), task(eval_every=64), path, max_epochs=1).trainer.save_checkpoint("again.ckpt")
    assert same(*(fit(rich(DQN), task(eval_every=64), source) for source in (path, "again.ckpt")))


def test_a_curriculum_by_call_that_cannot_be_restored_is_named():
    class Calls(Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.datamodule.call("scaled", 2)

    _, path = saved(data=task(Honest), callbacks=[Calls()])
    with pytest.warns(UserWarning, match="through scaled is not restored"):
        fit(small(total_timesteps=96), task(Honest), path)


# Environments


@pytest.mark.parametrize(
    "env",
    [
        *("Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
        *("Blackjack-v1", "CliffWalking-v1", "FrozenLake-v1", "Taxi-v4"),
        *("LunarLander-v3", "Ant-v5", "HalfCheetah-v5", "Hopper-v5", "Humanoid-v5", "Reacher-v5", "Walker2d-v5"),
    ],
)
def test_the_listed_environments_are_replayed(env):
    for module, part in (("Box2D", "box2d"), ("mujoco", "mujoco")):
        if part in gym.spec(env).entry_point:
            pytest.importorskip(module, reason=f"needs the extra `{part}`")
    assert resumes_exactly(partial(rich, PPO), partial(task, env, env_kwargs={"max_episode_steps": 21}), every=2)


def test_the_listed_wrappers_are_replayed():
    wrappers = [
        *("RecordEpisodeStatistics", "ClipAction", {"ClipReward": {"min_reward": -5}}),
        {"RescaleObservation": {"min_obs": np.float32(-1), "max_obs": np.float32(1)}},
        *({"FrameStackObservation": {"stack_size": 3}}, "FlattenObservation", "TimeAwareObservation"),
    ]
    assert resumes_exactly(partial(rich, PPO), partial(task_for, SAC, wrappers=wrappers))


class Drifting(Counter):
    """Its rewards depend on a level, on its generator, on the global one and on all its episodes so far."""

    level, episodes = 1.0, 0

    def __init__(self):
        super().__init__(length=100)

    def reset(self, **kwargs):
        self.episodes += 1
        return super().reset(**kwargs)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.level * action + self.episodes * self.np_random.random() + np.random.rand(), *rest


class Saving(Drifting):
    def state_dict(self):
        return {"state": self.state, "episodes": np.int64(self.episodes)}

    def load_state_dict(self, state):
        self.state, self.episodes = state["state"], state["episodes"]


class Harder(Callback):
    """Raises an attribute after each cycle, in the middle of episodes."""

    def __init__(self, name):
        self.name, self.history = name, deque(maxlen=3)

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self.history.append(np.float64(batch.reward.std()))
        trainer.datamodule.set_attr(self.name, trainer.datamodule.get_attr(self.name)[0] + np.mean(self.history) + 0.1)

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history = state["history"]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_environment_that_saves_itself_and_a_curriculum_go_on(workers):
    data = partial(task, Saving, wrappers=[{"TimeLimit": {"max_episode_steps": 11}}], num_workers=workers, num_envs=3)
    assert resumes_exactly(partial(rich, PPO, total_timesteps=192), data, lambda: [Harder("level")])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_replay_repeats_the_changes_of_a_curriculum_and_survives_a_second_stop(workers):
    data = partial(task, "Pendulum-v1", env_kwargs={"max_episode_steps": 40}, num_workers=workers)
    whole = fit(rich(PPO, total_timesteps=160), data(), callbacks=[Harder("g"), SaveEach()])
    fit(rich(PPO, total_timesteps=160), data(), "32.ckpt", callbacks=[Harder("g"), SaveEach()])
    for path in ("64.ckpt", "96.ckpt"):
        assert same(whole, fit(rich(PPO, total_timesteps=160), data(), path, callbacks=[Harder("g")]))


@pytest.mark.slow
def test_a_vector_environment_that_saves_itself_goes_on():
    class Saves(TensorCounter):
        def state_dict(self):
            return {"state": self.state}

        def load_state_dict(self, state):
            self.state = state["state"]

    for mode in gym.vector.AutoresetMode:
        assert resumes_exactly(partial(rich, DQN), lambda mode=mode: task(Saves(2, mode)), every=7)


class Robot(Drifting):
    moves = 0

    def step(self, action):
        Robot.moves += 1
        return super().step(action)


class Claims(Drifting):
    metadata = {"replayable": True}


def test_an_environment_can_opt_in_to_replay():
    assert resumes_exactly(partial(rich, PPO), partial(task, partial(Honest, 7)))


def test_actions_are_never_replayed_into_an_unknown_environment(messages):
    _, path = saved(small(), task(Robot), callbacks=[Harder("level")])
    Robot.moves, levels = 0, []

    class Look(Callback):
        def on_train_batch_start(self, trainer, *args):
            levels.extend(trainer.datamodule.get_attr("level"))

    fit(small(total_timesteps=96), task(Robot), path, callbacks=[Look()])
    assert Robot.moves == 32
    assert "Robot is not known to be safe to replay" in messages.text
    assert min(levels) > 1.2


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({"env": Claims}, {}, "gave other results"),
        ({"env": Honest, "wrappers": [gym.Wrapper]}, {}, "Wrapper is not known"),
        ({"wrappers": ["NormalizeReward"]}, {}, "NormalizeReward is not known"),
        ({"env": vector(Counter)}, {}, "has no `state_dict`"),
        ({}, {"num_envs": 3}, "number of environments"),
    ],
)
@pytest.mark.parametrize("cls", [PPO, DQN])
def test_new_episodes_begin_with_the_reason(cls, before, after, reason, messages):
    first, path = saved(rich(cls, total_timesteps=64), task(**before))
    model = fit(rich(cls), task(**before | after), path)
    assert NEW_EPISODES in messages.text
    assert reason in messages.text
    assert model.env_steps >= 128
    assert cls is PPO or len(model.replay) == model.env_steps > len(first.replay)


def test_the_stored_episodes_are_truncated_where_new_ones_begin():
    make = partial(small, DQN, n_steps=4, gamma=1.0)
    _, path = saved(make(total_timesteps=10), task(partial(Counter, 50), num_envs=1))
    batch = fit(make(total_timesteps=15), task(partial(Counter, 50), num_envs=1), path).minibatches.sample(
        999, np.random.default_rng(0)
    )
    start, end = batch.observation[:, 0], batch.next_observation[:, 0]
    assert torch.equal(batch.reward, (end * (end + 1) - start * (start + 1)) / 2)
    assert (end > start).all()
    assert (batch.discount == 1).all()


def test_the_journal_keeps_only_the_running_episodes(monkeypatch, messages):
    monkeypatch.setattr(journal, "_TRIM_EVERY", 4)
    assert resumes_exactly(partial(rich, PPO), partial(task_for, PPO))
    monkeypatch.setattr(journal, "MAX_STEPS", 20)
    assert not resumes_exactly(partial(rich, PPO), partial(task, "Pendulum-v1"))
    assert "longer than" in messages.text


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6, dtype=np.uint16).reshape(2, 3).T,
        np.zeros((0, 3)),
        np.array(1.5),
        [np.float32(2), np.bool_(True), np.str_("é"), np.datetime64("2020-01-02"), 2**100, None],
        {(1, 2): {3}, "a": deque([1], maxlen=2), "b": Path("x")},
        np.random.Generator(np.random.MT19937(1)),
    ],
)
def test_state_survives_a_safe_load(value):
    torch.save(pack(value), "state.pt")
    back = unpack(torch.load("state.pt", weights_only=True))
    assert back.random() == value.random() if isinstance(value, np.random.Generator) else repr(back) == repr(value)


def test_state_that_is_not_plain_never_makes_a_save_fail(messages):
    class Odd(Counter, Callback):
        def state_dict(self):
            return {"lock": object()}

    with pytest.warns(UserWarning, match="left out of checkpoints"):
        _, path = saved(data=task(Odd), callbacks=[Odd()])
    assert fit(small(total_timesteps=96), task(Odd), path).env_steps == 96
    assert "cannot be saved" in messages.text


# The run's folder


def test_a_run_dir_starts_continues_and_keeps_its_best_even_if_moved():
    class Scores(Callback):
        def on_validation_end(self, trainer, model):
            trainer.callback_metrics["val/return"] = torch.tensor(-abs(model.env_steps - 64.0))

    def run(folder, **limit):
        place, model = RunDir(folder), rich(DQN, train_freq=1)
        stock = place.trainer(callbacks=Scores(), accelerator="cpu", logger=Memory(), **limit)
        stock.fit(model, task(eval_episodes=1, eval_every=32), ckpt_path=place.last)
        return model

    run("a", max_epochs=2)
    shutil.move("a", "b")
    resumed = run("b")
    seed_everything(0)
    assert same(resumed, run("c"))
    assert [lit_rl.load(f"b/checkpoints/{name}.ckpt").env_steps for name in ("best", "last")] == [64, 128]
    assert "lit_rl_run" not in torch.load("b/checkpoints/best.ckpt", weights_only=True)
    assert run("b").env_steps == 128


def test_a_checkpoint_saved_on_an_error_can_be_resumed(messages):
    class Breaks(Honest):
        def step(self, action):
            self.count = getattr(self, "count", 0) + 1
            assert self.count < 25
            return super().step(action)

    saver = ModelCheckpoint(save_on_exception=True, filename="error")
    with pytest.raises(AssertionError):
        trainer(enable_checkpointing=True, callbacks=[saver]).fit(rich(DQN), task(Breaks))
    assert fit(rich(DQN), task(lambda: Honest()), "checkpoints/error.ckpt").env_steps >= 128
    assert "saved after an error" in messages.text
