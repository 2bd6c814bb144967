"""What a run leaves for other programs: `metrics.jsonl`, `status.json`, snapshots and episodes."""

import json
import math
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import LearningRateMonitor

import lit_rl
from helpers import Memory, same, saved, small, task, trainer, weights
from lit_rl import RunDir
from lit_rl.cli import main
from lit_rl.curves.summary import learning_curves
from lit_rl.runs import rows as row_writer
from lit_rl.runs.callbacks import record
from lit_rl.runs.callbacks.episodes import SaveEpisodes
from lit_rl_datamodules import Collector
from lit_rl_datamodules.support.paths import read_bytes

SMALL = "--model.total_timesteps 64 --model.n_steps 16 --model.batch_size 16 --model.n_epochs 2 --data.num_envs 2"
FIT = f"fit --model PPO {SMALL} --data.env CartPole-v1 --data.eval_episodes 1 --data.eval_every 32"


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line: main([*line.split(), "--trainer.accelerator=cpu"])


@pytest.fixture
def clock(monkeypatch):
    """A callback in which each cycle takes `clock.cycle` seconds, and nothing else takes any."""

    class Clock(Callback):
        now, cycle = 0.0, 10.0

        def on_train_batch_start(self, *args):
            self.now += self.cycle

    made = Clock()
    for module in (record, row_writer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: made.now, time=record.time.time))
    return made


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def rows(path="run/metrics.jsonl"):
    return [strict(line) for line in read_bytes(path).splitlines()]


def train(*callbacks, folder="run", total=192, **options):
    """Cycles of 32 steps, and a validation after every second one."""
    place, model = RunDir(folder), small(total_timesteps=total)
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    stock = place.trainer(callbacks=list(callbacks), log_every_n_steps=1, **quiet | options)
    stock.fit(model, task(eval_episodes=1, eval_every=64), ckpt_path=place.last)
    return model


class At(Callback):
    def __init__(self, steps, action):
        self.steps, self.action = steps, action

    def on_train_batch_end(self, trainer, model, *args):
        if model.env_steps == self.steps:
            self.action()


def test_the_rows_hold_what_a_logger_gets_with_one_row_for_each_step():
    class Own(Callback):
        def on_train_batch_end(self, trainer, model, *args):
            model.log("mine", math.inf if model.env_steps == 64 else 2.0)

    model = train(Own(), LearningRateMonitor("step"), logger=(memory := Memory()))
    assert [row["env_steps"] for row in rows()] == list(range(0, 193, 32))
    rate = next(name for name in rows()[0] if name.startswith("lr-"))
    for name in ("val/return", "train/loss", rate):
        assert {row["env_steps"]: row[name] for row in rows() if name in row} == memory.series(name) != {}
    assert [row["mine"] for row in rows()[1:4]] == [2.0, None, 2.0]
    assert model.trainer.loggers == [memory]


@pytest.mark.parametrize("folder", ["run", "memory://records/run"])
def test_after_a_crash_the_rows_and_seconds_go_on_from_the_checkpoint(clock, folder):
    whole = train(clock, folder="whole")
    seed_everything(0)
    with pytest.raises(ZeroDivisionError):
        train(clock, At(160, lambda: 1 / 0), folder=folder)
    status = RunDir(folder).status()
    error, advice = status["error"].splitlines()
    assert (status["state"], error) == ("failed", "ZeroDivisionError: division by zero")
    assert advice.startswith("The run is saved at 160 steps.")
    assert rows(f"{folder}/metrics.jsonl")[-1]["env_steps"] == 160
    clock.now += 1000
    for _ in range(2):  # the second time, nothing is left to do
        assert same(train(clock, folder=folder), whole)
        ours, theirs = rows(f"{folder}/metrics.jsonl"), rows("whole/metrics.jsonl")
        assert [row["seconds"] for row in ours] == [10, 20, 30, 40, 50, 60]
        assert [row | {"train/steps_per_second": 0} for row in ours] == [
            row | {"train/steps_per_second": 0} for row in theirs
        ]


def test_a_torn_row_goes_and_the_checkpoint_brings_back_the_row_that_was_open():
    train(max_epochs=1)
    before, file = rows(), Path("run/metrics.jsonl")
    file.write_bytes(file.read_bytes()[:-40])
    train()
    assert rows()[:2] == before
    assert [row["env_steps"] for row in rows()] == list(range(32, 193, 32))


def test_a_checkpoint_without_a_record_continues_from_the_rows_time(clock):
    train(clock, max_epochs=1)
    checkpoint = torch.load(path := "run/checkpoints/last.ckpt")
    del checkpoint["lit_rl_record"]
    torch.save(checkpoint, path)
    train(clock, total=96)
    assert [row["seconds"] for row in rows()] == [10, 20, 30]


def test_the_status_during_and_after_a_run(clock):
    seen = []
    assert RunDir("run").status() is None
    train(clock, At(160, lambda: seen.append(RunDir("run").status())))
    expected = {"state": "training", "env_steps": 160, "progress": 160 / 192, "seconds": 50, "seconds_left": 10}
    assert expected.items() | {("pid", os.getpid())} <= seen[0].items()
    status, scores = RunDir("run").status(), [row["val/return"] for row in rows() if "val/return" in row]
    assert (status["state"], status["progress"], status["error"], status["seconds_left"]) == (
        "completed",
        1,
        None,
        None,
    )
    assert (status["best"]["score"], status["metrics"]["val/return"]) == (max(scores), scores[-1])
    assert Path(status["best"]["path"]).samefile("run/checkpoints/best.ckpt")
    assert lit_rl.load(status["last"]).env_steps == 192


def test_quick_cycles_do_not_each_write(clock, monkeypatch):
    clock.cycle, written, write = 0.005, [], record.write_whole
    monkeypatch.setattr(record, "write_whole", lambda *args: written.append(write(*args)))
    train(clock)
    assert (len(written), len(rows())) == (3, 6)  # at set-up, at the first epoch's start and at the end


@pytest.mark.parametrize(("number", "steps"), [(signal.SIGTERM, 96), (signal.SIGINT, 128)])
def test_a_signal_interrupts(number, steps):
    with pytest.raises(SystemExit):
        train(At(steps, lambda: signal.raise_signal(number)))
    status = RunDir("run").status()
    assert (status["state"], status["error"], status["env_steps"]) == ("interrupted", number.name, steps)
    train()
    assert [(row["env_steps"], "val/return" in row) for row in rows()] == [(n, n % 64 == 0) for n in range(32, 193, 32)]


def test_a_reused_pid_is_not_taken_for_the_run_and_another_machines_is_not_judged():
    train(total=32)
    file = Path("run/status.json")
    old = strict(file.read_text()) | {"state": "training", "updated": 1.0}
    for host, state in ((old["host"], "killed"), ("another", "training")):
        file.write_text(json.dumps(old | {"host": host}))
        assert RunDir("run").status()["state"] == state


@pytest.mark.parametrize(
    ("flags", "folder"),
    [
        ("", "lightning_logs/version_0"),
        ("--trainer.logger false --trainer.enable_checkpointing false", "lightning_logs/version_0"),
        ("--trainer.logger helpers.Memory", "memory/version_0"),
        ("--trainer.logger CSVLogger --trainer.logger.save_dir elsewhere --run_dir run", "run"),
    ],
)
def test_the_files_are_together_whatever_the_logger(cli, flags, folder):
    cli(f"{FIT} {flags}")
    assert [row["env_steps"] for row in rows(f"{folder}/metrics.jsonl")] == [32, 64]
    assert RunDir(folder).status()["state"] == "completed"
    assert yaml.safe_load(Path(folder, "config.yaml").read_text())["data"]["env"] == "CartPole-v1"


def test_a_refused_start_keeps_the_status_and_the_rows(cli):
    cli(f"{FIT} --run_dir run")
    with pytest.raises(SystemExit, match="spaces do not match"):
        cli("fit --run_dir run --data.env MountainCar-v0")
    status = RunDir("run").status()
    assert (status["state"], status["error"], len(rows())) == ("completed", None, 2)


def test_a_refused_resume_keeps_the_progress_and_callbacks_may_write_to_every_logger():
    class Writes(Callback):
        def on_train_batch_end(self, trainer, *args):
            for logger in trainer.loggers:
                logger.experiment.add_text("note", "text")

    run = RunDir("run")
    run.trainer(accelerator="cpu", callbacks=[Writes()]).fit(small(), task())
    with pytest.raises(lit_rl.InputError):
        run.trainer(accelerator="cpu").fit(small(), task("Acrobot-v1"), ckpt_path=run.last)
    assert [run.status()[key] for key in ("state", "env_steps", "last")] == ["completed", 64, run.last]


def test_an_environment_that_cannot_be_made_is_a_failure():
    with pytest.raises(lit_rl.InputError, match="wings"):
        RunDir("run").trainer(accelerator="cpu").fit(small(), task(env_kwargs={"wings": 2}))
    status = RunDir("run").status()
    assert (status["state"], "wings" in status["error"]) == ("failed", True)


def test_a_python_runs_config_repeats_it_and_all_seeds_are_one_group_however_they_ran(cli):
    model = train(folder="runs/python", total=128)
    cli("fit --config runs/python/config.yaml --run_dir again")
    assert torch.equal(weights(model), weights(lit_rl.load("again/checkpoints/last.ckpt")))
    cli("fit --config runs/python/config.yaml --run_dir runs/resumed --seed_everything 1 --trainer.max_epochs 1")
    cli("fit --run_dir runs/resumed")
    (curve,) = learning_curves("runs")
    assert (curve.label, len(curve.runs), curve.x.tolist()) == ("PPO", 2, [64, 128])


def test_snapshots_hold_weights_and_go_on_after_a_resume(cli):
    cli(f"{FIT} --run_dir run --snapshot_every 5e1")
    at_64 = lit_rl.load("run/checkpoints/last.ckpt")
    cli("fit --run_dir run --model.total_timesteps 192")
    files = sorted(Path("run/snapshots").iterdir())
    assert [file.name for file in files] == [f"step_{steps:09d}.ckpt" for steps in (64, 128, 160)]
    assert same(lit_rl.load(files[0]), at_64)
    assert "optimizer_states" not in torch.load(files[0])


def test_episodes_come_in_seed_order(cli):
    saved(data=task("toys:ShortOrLong"))
    evaluate = "--ckpt_path model.ckpt --data.env toys:ShortOrLong --data.eval_episodes 3 --data.eval_seed 4"
    cli(f"validate {evaluate} --data.eval_max_steps 5 --episodes_file out/val.jsonl")
    short = {"return": 1, "length": 1, "capped": False, "info": {"cost": 7, "is_success": 1}}
    capped = {"return": 15, "length": 5, "capped": True, "info": {}}
    assert rows("out/val.jsonl") == [{"seed": 4} | short, {"seed": 5} | capped, {"seed": 6} | short]
    cli(f"test {evaluate} --episodes_file test.json")
    tested = strict(Path("test.json").read_text())
    assert [row["length"] for row in tested] == [10 if row["seed"] % 2 else 1 for row in tested]
    assert tested[0]["seed"] > 6


@pytest.mark.parametrize(("path", "text"), [(".", "is a folder"), ("model.ckpt/val.json", "is not a folder")])
def test_an_episodes_file_that_cannot_be_written_is_refused_before_they_are_played(cli, monkeypatch, path, text):
    saved()
    monkeypatch.delattr(Collector, "play")
    with pytest.raises(SystemExit, match=text):
        cli(f"validate --ckpt_path model.ckpt --data.eval_episodes 1 --episodes_file {path}")


@pytest.fixture
def forking(monkeypatch):
    """Forked ranks start at once, but would hang in threads that this process has used."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield {"devices": 2, "strategy": "ddp_fork"}
    torch.set_num_threads(threads)


def test_the_parent_of_two_ranks_says_how_they_ended(forking):
    def stop():
        if torch.distributed.get_rank() == 0:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(torch.multiprocessing.ProcessExitedException):
        train(At(64, stop), **forking)
    status = RunDir("run").status()
    assert (status["state"], status["error"], status["ranks"]) == ("interrupted", "SIGTERM", 2)


def test_two_ranks_write_what_one_does(forking):
    model, data = small(), task(eval_episodes=5, eval_every=64)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    two = RunDir("run").trainer(snapshot_every=64, callbacks=SaveEpisodes("two.jsonl"), **forking, **quiet)
    two.fit(model, data)
    trainer(callbacks=SaveEpisodes("one.jsonl")).validate(lit_rl.load("run/snapshots/step_000000064.ckpt"), data)
    assert [row["seed"] for row in rows("two.jsonl")] == [0, 1, 2, 3, 4]
    assert rows("two.jsonl") == rows("one.jsonl")
    (row,) = rows()
    assert row["val/return"] == pytest.approx(sum(episode["return"] for episode in rows("one.jsonl")) / 5)
    assert (RunDir("run").status()["state"], RunDir("run").status()["ranks"]) == ("completed", 2)


@pytest.mark.parametrize("given", ["--model ppo", "--model=Ppo", "--config path.yaml", "--config name.yaml"])
def test_an_algorithms_name_may_be_in_any_case(cli, capsys, given):
    Path("path.yaml").write_text("model: {class_path: ppo}")
    Path("name.yaml").write_text("model: pPO\ndata: {num_envs: 2}")
    with pytest.raises(SystemExit):
        cli(f'fit {given} --data.env ppo --data.env_kwargs {{"model":"sac"}} --print_config')
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["model"]["class_path"].endswith(".PPO")
    assert (config["data"]["env"], config["data"]["env_kwargs"]) == ("ppo", {"model": "sac"})


@pytest.mark.parametrize(
    ("flags", "text"), [("--snapshot_every 0", "`snapshot_every` must be"), ("--episodes_file a", "is for `validate`")]
)
def test_a_mistake_gets_a_message(cli, flags, text):
    with pytest.raises(SystemExit, match=text):
        cli(f"{FIT} {flags}")


def test_both_ranks_refuse_a_used_folder_and_leave_its_status(forking):
    train(total=32)
    before = Path("run/status.json").read_bytes()
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="already holds a run"):
        RunDir("run").trainer(accelerator="cpu", **forking).fit(small(), task())
    assert Path("run/status.json").read_bytes() == before
