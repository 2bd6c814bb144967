"""What the guides claim of their examples, beyond what these assert when test_docs.py runs them."""

import itertools
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

import lit_rl
from helpers import Batches, SaveEach, fit, same, saved, small, task, task_for, weights
from lit_rl import DDPG, DQN, PPO, SAC, TD3
from manual import DOCS, ROOT, blocks, importable, module_of, shortened

NEW_EPISODES = "New episodes begin"


@pytest.fixture(autouse=True)
def own_modules(tmp_path):
    with importable(tmp_path):
        yield


def shown(guide, language):
    return [block for block in blocks(DOCS / "guides" / f"{guide}.md") if block.language == language]


def run_example(guide, *changes):
    """The names that a guide's last Python block leaves, once each pair of `changes` is replaced in it."""
    code, names = shown(guide, "python")[-1].text, {"module": module_of(guide)}
    for old, new in changes:
        assert old in code
        code = code.replace(old, new)
    exec(code, names)
    return names


def stop_and_go(make_model, make_task, callbacks=list, **options):
    """A whole run, and one that went on from its middle in a process that is seeded otherwise."""
    whole = fit(make_model(), make_task(), callbacks=[*callbacks(), saves := SaveEach()], **options)
    seed_everything(99)
    return whole, fit(
        make_model(), make_task(), saves.paths[len(saves.paths) // 2 - 1], callbacks=callbacks(), **options
    )


# Environments


@pytest.mark.parametrize(("guide", "name"), [("environment", "Aisle"), ("curriculum", "Lock"), ("team", "Crew")])
def test_an_environment_follows_gymnasiums_rules(guide, name):
    check_env(getattr(module_of(guide), name)(), skip_render_check=True)


def test_the_robot_never_leaves_the_aisle_and_a_run_goes_on_within_its_episodes(messages):
    make_task, batches = partial(task, module_of("environment").Aisle), Batches()
    assert same(*stop_and_go(partial(small, total_timesteps=256), make_task, lambda: [batches]))
    assert NEW_EPISODES not in messages.text
    places = torch.cat([batch.observation[..., 0] for batch in batches.seen])
    assert (places.min(), places.max()) == (0, 5)


def test_the_lock_is_not_learned_without_the_curriculum():
    names = run_example("curriculum", ("[OneMoreDigit()]", "[]"), ('"digits": 1', '"digits": 8'), ("assert", "_ ="))
    assert names["trainer"].callback_metrics["val/return"] == 0


def test_a_continued_curriculum_is_at_its_level():
    lock, levels = module_of("curriculum"), {}

    class Note(Callback):
        def on_train_batch_start(self, trainer, model, *args):
            levels.setdefault(model.env_steps, []).append(trainer.datamodule.get_attr("digits")[0])

    make = partial(small, total_timesteps=512, learning_rate=0.02)
    assert same(
        *stop_and_go(make, partial(task, lock.Lock, env_kwargs={"digits": 1}), lambda: [lock.OneMoreDigit(), Note()])
    )
    before, after = levels[256]
    assert before == after > 1


def test_the_crew_comes_near_the_best_assignment():
    names = run_example("team")
    env, speeds, hours = names["Crew"](), np.array(names["module"].SPEEDS), []
    for seed in range(50):
        observation, spent, done = env.reset(seed=seed)[0], 0, False
        best = min((np.array(order) / speeds).sum() for order in itertools.permutations(env.jobs))
        selfish = (np.sort(env.jobs) / speeds).sum()
        while not done:
            observation, reward, done, *_ = env.step(names["model"].predict(observation))
            spent -= reward
        hours.append((spent, best, selfish))
    spent, best, selfish = np.mean(hours, 0)
    assert spent - best < 0.1 * (selfish - best)


# An off-policy algorithm


def test_soft_q_with_its_own_sampler_is_short_and_resumes_exactly():
    assert len(shown("replay", "python")[0].text.splitlines()) < 100
    make = partial(small, module_of("replay").SoftQ, total_timesteps=128, n_steps=3)
    assert same(*stop_and_go(make, partial(task_for, DQN)))


# A network


@pytest.mark.parametrize("cls", [PPO, DQN, SAC, TD3, DDPG])
def test_the_encoder_is_trained_by_each_algorithm(cls):
    history = module_of("network").History
    data = partial(task_for, cls, wrappers=[{"FrameStackObservation": {"stack_size": 4}}])
    encoders = []
    for rate in (0, 1e-2):
        seed_everything(0)
        encoders.append(fit(small(cls, total_timesteps=32, encoder=history, learning_rate=rate), data()).policy.encoder)
    assert type(encoders[1]) is history
    assert not torch.equal(*map(weights, encoders))


# A plugin


@pytest.mark.slow
def test_an_installed_plugin_is_found_by_its_entry_point(tmp_path):
    def shell(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (pip, _, source), train, validate = shown("plugin", "sh")[0].commands()
    offline = "--no-deps --no-build-isolation --no-index --no-cache-dir --disable-pip-version-check --target site"
    shell(sys.executable, "-m", pip, "install", *offline.split(), ROOT / source)
    assert train[train.index("--data.env") + 1] not in gym.registry
    script = Path(sys.executable).with_name("lit-rl")
    first, again = (
        re.search(r"val/return\W+?(-[\d.]+)", shell(script, *shortened(words))) for words in (train, validate)
    )
    assert float(again[1]) == pytest.approx(float(first[1]), rel=1e-5)
    assert shown("plugin", "toml")[0].text in (ROOT / source / "pyproject.toml").read_text(encoding="utf-8")


# An algorithm


@pytest.fixture
def a2c():
    return partial(module_of("algorithm").A2C, total_timesteps=120, n_steps=5)


def short_episodes(env="CartPole-v1"):
    return task(env, env_kwargs={"max_episode_steps": 13})


def test_the_algorithm_has_under_60_lines(a2c):
    lines = Path("a2c.py").read_text(encoding="utf-8").splitlines()
    assert len(lines) < 60
    assert max(map(len, lines)) <= 120


@pytest.mark.parametrize(
    ("precision", "dtype"), [("32-true", torch.float32), ("64-true", torch.float64), ("bf16-mixed", torch.bfloat16)]
)
def test_it_trains_and_resumes_exactly_at_each_precision(a2c, precision, dtype, messages):
    seen = set()

    class Look(Callback):
        def on_train_start(self, trainer, model):
            def note(layer, inputs, output):
                if output.requires_grad:
                    seen.add(output.dtype)

            self.first = weights(model)
            next(layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)).register_forward_hook(note)

        def on_train_end(self, trainer, model):
            assert not torch.equal(self.first, weights(model))

    assert same(*stop_and_go(a2c, short_episodes, lambda: [Look()], precision=precision))
    assert NEW_EPISODES not in messages.text
    assert seen == {dtype}


@pytest.mark.slow
def test_it_compiles_to_the_same_updates_and_resumes_exactly(a2c, traced):
    eager = fit(a2c(compile=False), short_episodes())
    seed_everything(0)
    whole, resumed = stop_and_go(partial(a2c, compile=True), short_episodes)
    assert (eager.compiled, whole.compiled, resumed.compiled) == (False, True, True)
    assert same(whole, resumed)
    torch.testing.assert_close(weights(whole), weights(eager), atol=1e-4, rtol=0)


class EachRank(Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        torch.save((batch.observation, weights(model), trainer.global_step), f"rank{trainer.global_rank}.pt")


@pytest.mark.slow
def test_two_ranks_collect_apart_learn_together_and_resume_exactly(a2c):
    two = {"strategy": "ddp_spawn", "devices": 2}
    saves = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=3)
    model = fit(a2c(), short_episodes(), callbacks=[EachRank(), saves], enable_checkpointing=True, **two)
    observations, learned, updates = zip(*(torch.load(f"rank{rank}.pt") for rank in (0, 1)), strict=True)
    assert not torch.equal(*observations)
    assert torch.equal(*learned)
    assert (model.env_steps, updates) == (120, (6, 6))
    assert same(model, fit(a2c(), short_episodes(), "step=3.ckpt", **two))


@pytest.mark.parametrize("env", ["Pendulum-v1", "Taxi-v4", "Blackjack-v1"])
def test_it_takes_other_spaces_and_loads_with_its_arguments(a2c, env):
    model, path = saved(a2c(learning_rate=0.01), short_episodes(env))
    loaded = lit_rl.load(path)
    assert (type(loaded), loaded.n_steps, loaded.hparams.learning_rate) == (type(model), 5, 0.01)
    assert same(loaded, model)
