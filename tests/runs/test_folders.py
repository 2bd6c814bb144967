"""No run overwrites another's files, and a folder's record describes what trained its weights."""

import math
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Callback, seed_everything
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import lit_rl
from helpers import same, small, task
from lit_rl import InputError, RunDir, learning_curves
from lit_rl.cli import main
from lit_rl.runs.callbacks import record
from lit_rl.runs.callbacks.keepers import Last
from lit_rl.runs.status import claim

SMALL = "--model.total_timesteps 64 --model.n_steps 16 --model.batch_size 16 --model.n_epochs 1 --data.num_envs 2"
FIT = f"fit --model PPO {SMALL} --data.env CartPole-v1 --data.eval_episodes 1 --data.eval_every 32"
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line: main([*line.split(), "--trainer.accelerator=cpu"])


def train(folder="run", ckpt_path=None, model=None, data=None, **options):
    """Cycles of 32 steps, each with a validation."""
    model = model or small()
    data = task(**{"eval_episodes": 1, "eval_every": 32} | (data or {}))
    RunDir(folder).trainer(**QUIET | options).fit(model, data, ckpt_path=ckpt_path)
    return model


def files(folder="run"):
    found = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith(("events", ".")))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def config(name="run/config.yaml"):
    return yaml.safe_load(Path(name).read_bytes())


class Scores(Callback):
    def __init__(self, scores):
        self.scores = scores

    def on_validation_end(self, trainer, model):
        trainer.callback_metrics["val/return"] = torch.tensor(self.scores[model.env_steps // 32 - 1])


@pytest.mark.parametrize("source", [None, "older.ckpt", "other/checkpoints/last.ckpt"])
def test_only_the_latest_state_of_its_own_run_goes_on_in_a_folder(source):
    train(max_epochs=1)
    shutil.copy(RunDir("run").last, "older.ckpt")
    train(ckpt_path=RunDir("run").last)
    train("other", model=small(total_timesteps=96))
    before = files()
    with pytest.raises(InputError, match="already holds a run"):
        train(ckpt_path=source, model=small(total_timesteps=128))
    assert files() == before


def test_a_copy_of_the_latest_state_and_the_model_itself_go_on():
    model = train(model=small(total_timesteps=128), max_epochs=1)
    model.trainer.save_checkpoint("copy.ckpt")
    model = train(ckpt_path="copy.ckpt", model=small(total_timesteps=128), max_epochs=2)
    train(model=model)
    assert learning_curves("run")[0].x.tolist() == [32, 64, 96, 128]
    assert "ckpt_path" not in config()


def test_another_runs_file_in_the_place_of_the_last_is_refused():
    train(), train("other")
    shutil.copy(RunDir("other").last, RunDir("run").last)
    with pytest.raises(InputError, match="not of the run whose logs"):
        train(ckpt_path=RunDir("run").last, model=small(total_timesteps=96))


def test_a_folder_without_its_last_checkpoint_is_left_alone(cli):
    train(data={"eval_episodes": 0})
    Path(RunDir("run").last).unlink()
    before = files()
    with pytest.raises(SystemExit, match="cannot continue without"):
        cli(f"{FIT} --run_dir run")
    with pytest.raises(InputError, match="cannot continue without"):
        train(ckpt_path=RunDir("run").last)
    assert files() == before


@pytest.mark.parametrize("folder", ["run", "a[1]*{x}"])
def test_what_a_run_left_before_its_first_save_is_set_aside(folder):
    train(folder, snapshot_every=32)
    Path(RunDir(folder).last).unlink()
    killed = RunDir(folder).status() | {"state": "training", "last": None, "updated": 1.0}
    Path(folder, "status.json").write_bytes(record.strict_json(killed))
    before = files(folder)
    train(folder, model=small(gamma=0.5))
    assert files(f"{folder}/earlier/1") == before
    assert not list(Path(folder).glob("snapshots/*"))
    assert [len(curve.runs) for curve in learning_curves(folder)] == [1]


def test_a_users_own_config_in_the_folder_is_kept(cli):
    Path("run").mkdir()
    Path("run/config.yaml").write_text(text := "seed_everything: 3  # my note\n")
    cli(f"{FIT} --config run/config.yaml --run_dir run")
    assert (Path("run/earlier/1/config.yaml").read_text(), config()["seed_everything"]) == (text, 3)


def test_a_finished_run_keeps_its_record(cli):
    cli(f"{FIT} --run_dir run")
    before = files()
    for flags, text in [
        ("--seed_everything 1", "began with the seed 0"),
        ("--model.gamma 0.5", "`gamma` would train nothing"),
        ("--init_from run/checkpoints/best.ckpt", "did not begin with"),
        ("--ckpt_path elsewhere.ckpt", "did not begin with"),
    ]:
        with pytest.raises(SystemExit, match=text):
            cli(f"{FIT} --run_dir run {flags}")
    cli(f"{FIT} --run_dir run --seed_everything true --model.total_timesteps 32")
    with pytest.raises(InputError, match="`gamma`"):
        train(ckpt_path=RunDir("run").last, model=small(n_epochs=1, gamma=0.5))
    assert files() == before


def test_a_run_that_goes_on_with_other_settings_keeps_both_and_its_seed():
    train("runs/same", max_epochs=1), train("runs/changed", max_epochs=1)
    first = config("runs/changed/config.yaml")
    seed_everything(5)
    train("runs/same", RunDir("runs/same").last)
    train("runs/changed", RunDir("runs/changed").last, small(gamma=0.5))
    now = config("runs/changed/config.yaml")
    assert (now["seed_everything"], now["model"]["init_args"]["gamma"]) == (0, 0.5)
    assert [config(path) for path in Path("runs").glob("*/config_until_000000032.yaml")] == [first]
    assert [curve.label for curve in learning_curves("runs")] == [
        "PPO, gamma=0.5, gamma until 32=0.99",
        "PPO, gamma=0.99",
    ]


def test_the_loggers_arguments_follow_the_config(cli):
    cli(f"{FIT} --run_dir run --trainer.max_epochs 1")
    cli("fit --run_dir run --model.gamma 0.5")
    assert "\ngamma: 0.5\n" in Path("run/hparams.yaml").read_text()


def test_a_start_that_is_refused_late_changes_nothing():
    class Refuses(Callback):
        def on_train_start(self, *args):
            raise InputError("no")

    train(max_epochs=1)
    before = files()
    with pytest.raises(InputError, match="no"):
        train(ckpt_path=RunDir("run").last, model=small(gamma=0.5), callbacks=Refuses())
    assert files() == before


def test_a_new_folder_says_from_which_checkpoint_it_goes_on():
    train("first", max_epochs=1)
    seed_everything(5)
    train(ckpt_path="first/checkpoints/last.ckpt")
    assert (config()["ckpt_path"], config()["seed_everything"]) == ("first/checkpoints/last.ckpt", 0)


@pytest.mark.parametrize(("mode", "steps"), [("max", 96), ("min", 64)])
def test_a_first_score_of_nan_is_beaten_after_a_stop(mode, steps):
    options = {"mode": mode, "callbacks": Scores([math.nan, 1.0, 2.0])}
    train(model=small(total_timesteps=96), max_epochs=1, **options)
    train(ckpt_path=RunDir("run").last, model=small(total_timesteps=96), **options)
    assert lit_rl.load("run/checkpoints/best.ckpt").env_steps == steps


@pytest.mark.parametrize(
    "change", [{"data": {"eval_seed": 7}}, {"data": {"eval_max_steps": 7}}, {"monitor": "val/length"}]
)
def test_a_best_by_another_measure_is_kept_and_is_no_rival(change):
    scores = Scores([1e6, 1.0])
    first = train(max_epochs=1, callbacks=scores)
    train(ckpt_path=RunDir("run").last, callbacks=scores, **change)
    assert lit_rl.load("run/checkpoints/best.ckpt").env_steps == 64
    assert same(lit_rl.load("run/checkpoints/best_until_000000032.ckpt"), first)


@pytest.mark.parametrize("flags", ["", "--trainer.logger false"])
def test_a_number_that_another_run_has_just_taken_is_passed_over(cli, monkeypatch, flags):
    for logger in (CSVLogger, TensorBoardLogger):  # as when both look before either has made its folder
        monkeypatch.setattr(logger, "_get_next_version", lambda self: 0)
    cli(f"{FIT} {flags}"), cli(f"{FIT} {flags}")
    assert [RunDir(f"lightning_logs/version_{n}").status()["state"] for n in (0, 1)] == ["completed"] * 2


@pytest.mark.parametrize("name", ["exp::s1", "exp::base", "exp::zip", "lr=[1e-3]?", "{epoch}$PATH"])
def test_a_folder_has_the_name_that_it_is_given(cli, name):
    cli(f"{FIT} --run_dir {name} --trainer.max_epochs 1")
    cli(f"fit --run_dir {name}")
    assert os.listdir() == [name]  # noqa: PTH208
    assert learning_curves(name)[0].x.tolist() == [32, 64]
    assert lit_rl.load(RunDir(name).status()["last"]).env_steps == 64


def test_a_second_run_in_the_same_process_is_kept_out_too():
    with claim("run"), pytest.raises(InputError, match="is training in"):
        train()
    assert train().env_steps == 64


def test_a_reader_that_holds_the_status_does_not_end_the_run(monkeypatch):
    class Reader(Callback):
        def on_train_start(self, *args):
            monkeypatch.setattr(record, "write_whole", refuse)

        def on_train_end(self, *args):
            monkeypatch.setattr(record, "write_whole", write)

    def refuse(*args):
        raise PermissionError

    write = record.write_whole
    train(callbacks=Reader())
    assert RunDir("run").status()["state"] == "completed"


def test_a_change_of_task_that_is_meant_is_not_allowed_for_good(cli):
    cli(f"{FIT} --run_dir run --trainer.max_epochs 1")
    cli("fit --run_dir run --data.env_kwargs.sutton_barto_reward true --data.task_changed true")
    assert RunDir("run").status()["best"]["score"] == -1
    assert "task_changed" not in config()["data"]
    assert lit_rl.load("run/checkpoints/best_until_000000032.ckpt").env_steps == 32


def test_rows_past_a_checkpoint_that_was_put_back_are_kept():
    train(max_epochs=1)
    shutil.copy(RunDir("run").last, "older.ckpt")
    train(ckpt_path=RunDir("run").last)
    _, later = files()["metrics.jsonl"].splitlines(keepends=True)
    shutil.copy("older.ckpt", RunDir("run").last)
    train(ckpt_path=RunDir("run").last, model=small(gamma=0.5))
    assert files()["metrics_undone.jsonl"] == later
    assert learning_curves("run")[0].x.tolist() == [32, 64]


def test_a_command_whose_config_is_in_the_folder_can_be_repeated_after_an_early_end(cli, monkeypatch):
    Path("run").mkdir()
    Path("run/config.yaml").write_text("seed_everything: 3\n")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(record.Record, "on_train_start", lambda *args: 1 / 0)
        cli(f"{FIT} --config run/config.yaml --run_dir run")
    cli(f"{FIT} --config run/config.yaml --run_dir run")
    assert (RunDir("run").status()["state"], config()["seed_everything"]) == ("completed", 3)


def test_a_default_size_that_was_saved_as_a_number_is_no_change():
    train(model=small(batch_size=256))
    before = files()
    train(ckpt_path=RunDir("run").last, model=small(batch_size=None))
    assert files() == before


@pytest.mark.parametrize("total", [64, 96])
def test_a_start_from_another_folders_checkpoint_can_be_repeated_before_it_has_saved(cli, monkeypatch, total):
    cli(f"{FIT} --run_dir first")
    line = f"fit --ckpt_path first/checkpoints/last.ckpt --run_dir run --model.total_timesteps {total}"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Last, "on_train_start", lambda *args: 1 / 0)
        cli(line)
    assert RunDir("run").status()["last"] is None
    cli(line), cli(line)
    assert RunDir("run").status()["env_steps"] == total
