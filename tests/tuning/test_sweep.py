"""Sweeps: their trials, their pruning, and going on after an interruption."""

import json
import os
from pathlib import Path

import optuna
import pandas as pd
import pytest

import lit_rl
from lit_rl.algorithms import BUNDLED
from lit_rl.cli import main
from lit_rl.commands import sweep as command
from lit_rl.tuning.space import SearchSpace
from lit_rl.tuning.sweep import study
from lit_rl.tuning.sweep.spaces import default_space

CONFIG = """
model: {class_path: PPO, init_args: {total_timesteps: 16, n_steps: 4, batch_size: 4, n_epochs: 1, net_arch: []}}
data: {env: CartPole-v1, num_envs: 1, eval_episodes: 1, eval_every: 4}
"""
LIMITS = "{data.eval_max_steps: {choices: [5, 2, 0]}, model.learning_rate: {low: 1e-4, high: 1e-3}}"
"""An episode is cut off before the pole can fall, so its return is that limit. The limit 0 is refused."""


def sweep(capsys, *flags):
    Path("mine.yaml").write_text(CONFIG)
    main(["sweep", "--config=mine.yaml", f"--space={LIMITS}", "--seeds=1", "--run_dir=sweep", *flags])
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def in_turn(monkeypatch, *choices):
    """Make the trials take these of `LIMITS`' choices."""
    left = iter(choices)
    original = optuna.samplers.TPESampler.sample_independent
    monkeypatch.setattr(
        optuna.samplers.TPESampler,
        "sample_independent",
        lambda self, own, trial, name, kind: (
            next(left) if name.startswith("data") else original(self, own, trial, name, kind)
        ),
    )


def test_trials_are_completed_pruned_or_failed_and_the_winner_is_scored_afresh(capsys, monkeypatch):
    monkeypatch.setattr(study, "STARTUP_TRIALS", 1)
    in_turn(monkeypatch, 0, 1, 2)
    found = sweep(capsys, "--trials=3")
    assert [found[key] for key in ("score", "fresh_scores", "completed", "pruned", "failed")] == [5, [5], 1, 1, 1]
    table = pd.read_csv("sweep/trials.csv")
    assert table["state"].tolist() == ["completed", "pruned", "failed"]
    assert "eval_max_steps" in table["error"][2]
    assert [lit_rl.RunDir(f"sweep/trial_{n}/seed_0").status()["state"] for n in (0, 1)] == ["completed", "pruned"]
    assert lit_rl.RunDir("sweep/trial_2/seed_0").status()["state"] == "failed"
    main(["fit", "--config=sweep/best.yaml", "--run_dir=again"])
    assert lit_rl.load("again/checkpoints/last.ckpt").learning_rate == found["settings"]["model.learning_rate"]
    assert Path("sweep/sweep.png").exists()
    with pytest.raises(SystemExit, match="another config"):
        sweep(capsys, "--model.gamma=0.5")
    with pytest.raises(SystemExit, match="runs of another study"):
        sweep(capsys, "--study=other")


def test_an_interrupted_sweep_goes_on_and_repeats_no_finished_run(capsys, monkeypatch):
    folders, fit = [], vars(command)["_fit"]

    def counting(words, callbacks):
        folders.append("/".join(Path(words[-1]).parts[-2:]))
        if len(folders) == 2:
            raise KeyboardInterrupt
        fit(words, callbacks)

    monkeypatch.setattr(command, "_fit", counting)
    in_turn(monkeypatch, 0)
    with pytest.raises(KeyboardInterrupt):
        sweep(capsys, "--trials=1", "--seeds=2")
    assert sweep(capsys, "--trials=1", "--seeds=2")["completed"] == 1
    assert folders == ["trial_0/seed_0", "trial_0/seed_1", "trial_0/seed_1", "winner_1/seed_1000", "winner_1/seed_1001"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--space={model.lr: {low: 1, high: 2}}", "model.learning_rate"),
        ("--space={seed_everything: {low: 1, high: 2}}", "decides `seed_everything` itself"),
        ("--space=absent.yaml", "is neither"),
        ("--trainer={devices: 2}", "one device"),
        ("--storage=nosuch://", "--storage cannot be used"),
    ],
)
def test_a_mistake_is_named_before_any_trial(capsys, flag, message):
    with pytest.raises(SystemExit, match=message):
        sweep(capsys, flag)


@pytest.mark.parametrize("name", BUNDLED)
def test_each_algorithm_takes_both_ends_of_its_default_space(name):
    space = SearchSpace(default_space(BUNDLED[name]))
    for end in (-1, 1):
        settings = {
            key.removeprefix("model."): value for key, value in space.settings([end] * len(space.ranges)).items()
        }
        assert BUNDLED[name](**settings).arguments["learning_rate"] == settings["learning_rate"]


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_two_jobs_share_a_study(capsys, shared):
    """For PostgreSQL, set LIT_RL_TEST_STORAGE to the URL of an empty database."""
    if shared and not os.environ.get("LIT_RL_TEST_STORAGE"):
        pytest.skip("LIT_RL_TEST_STORAGE names no database")
    storage = [f"--storage={os.environ['LIT_RL_TEST_STORAGE']}"] if shared else []
    flags = ["--space={data.eval_max_steps: {choices: [5, 2]}}", *storage]
    assert sweep(capsys, "--trials=3", "--jobs=2", *flags)["completed"] == 3
    other = ["--run_dir=elsewhere", "--study=sweep"] if shared else []
    assert sweep(capsys, "--trials=4", *flags, *other)["completed"] == 4
