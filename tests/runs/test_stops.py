"""An error, a signal or a damaged file loses no work and hides nothing."""

import io
import json
import math
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import fsspec
import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

import lit_rl
from helpers import Memory, fit, rich, same, saved, small, task, task_for, trainer
from lit_rl import DDPG, DQN, POMO, PPO, SAC, TD3, EnvDataModule, InputError, RunDir
from lit_rl.checkpoints import writing as safe_io
from lit_rl.engine import Update
from lit_rl.runs import rescue, signals
from toys import Honest

LAST = "last.ckpt"


def keeping(*callbacks):
    saver = ModelCheckpoint(".", filename="last", enable_version_counter=False)
    return {"enable_checkpointing": True, "callbacks": [*callbacks, saver]}


def whole_run(model, data, **options):
    seed_everything(0)
    return fit(model, data, **options)


@pytest.fixture(autouse=True)
def short_cycles(monkeypatch):
    """However busy the machine is."""
    monkeypatch.setattr(rescue, "LONG_CYCLE_SECONDS", math.inf)


@pytest.fixture
def impatient(monkeypatch):
    """A signal waits for no cycle, and every cycle has a restore point."""
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.0)
    monkeypatch.setattr(signals, "STUCK_SECONDS", 60.0)
    monkeypatch.setattr(rescue, "POINT_SHARE", math.inf)


def hang(number=signal.SIGTERM):
    signal.raise_signal(number)
    threading.Event().wait(60)


def fail():
    raise ValueError("The simulator broke")


class Trap(Honest):
    """The step with the number `at`, over all its copies, does `action`, whose result is then the observation."""

    steps, at, action = 0, -1, None

    def step(self, action):
        Trap.steps += 1
        observation, *rest = super().step(action)
        return Trap.action() if Trap.steps == Trap.at else observation, *rest


def trap(at, action):
    Trap.steps, Trap.at, Trap.action = 0, at, action


def trapped(**kwargs):
    return task(partial(Trap, 7), **kwargs)


class In(Callback):
    """Does `action` in a hook, once the run has spent so much."""

    def __init__(self, hook, spent, action):
        self.actions = [action]

        def called(trainer, model, *args):
            if model.budget.spent >= spent and self.actions:
                self.actions.pop()()

        setattr(self, hook, called)


# Errors


@pytest.mark.parametrize("share", [math.inf, 1e-9], ids=["slow cycles", "quick cycles"])
@pytest.mark.parametrize(
    ("cls", "action", "spent"), [(PPO, fail, 192), (DQN, fail, 196), (PPO, lambda: np.float32([np.nan]), 192)]
)
def test_an_environments_error_leaves_the_last_whole_cycle(cls, action, spent, share, monkeypatch, messages):
    monkeypatch.setattr(rescue, "POINT_SHARE", share)
    make = partial(rich, cls, total_timesteps=280)
    trap(201, action)
    with pytest.raises(ValueError, match=rf"(?s)saved at {spent} steps.*--ckpt_path \S*last.ckpt.*new episodes"):
        fit(make(), trapped(), **keeping())
    assert lit_rl.load(LAST).env_steps == spent
    model = fit(make(), trapped(), LAST, **keeping())
    assert 280 <= model.env_steps < 312
    assert cls is PPO or len(model.replay) >= 280
    assert "saved after an error" in messages.text


def test_pomo_goes_on_after_an_error_in_its_environment():
    make = partial(small, POMO, total_timesteps=16, batch_size=2, group_size=2, attention=None)
    trap(6 * 28 + 3, fail)
    with pytest.raises(ValueError, match="saved at 12 instances"):
        fit(make(), trapped(), **keeping())
    assert fit(make(), trapped(), LAST, **keeping()).instances == 16


def test_each_attempt_after_an_error_has_other_episodes():
    seeds = []

    class Fails(Trap):
        def reset(self, seed=None, options=None):
            seeds.extend([seed] if seed else [])
            return super().reset(seed=seed)

    for path, at in ((None, 40), (LAST, 1), (LAST, 1)):
        seed_everything(0)
        trap(at, fail)
        with pytest.raises(ValueError, match="saved at 32 steps"):
            fit(small(), task(Fails, num_envs=1), path, **keeping())
    assert len(set(seeds)) == 3


@pytest.mark.parametrize(("every", "cls"), [(64, PPO), (64, DQN), (96, PPO), (1000, PPO)])
def test_a_validation_that_fails_is_saved_and_made_up_for(cls, every):
    """The second validation after 96 steps comes as the run ends, in the middle of an epoch."""

    def data():
        return task(partial(Honest, 7), eval_env=partial(Trap, 7), eval_episodes=1, eval_every=every)

    trap(10 if every == 96 else 3, fail)
    with pytest.raises(ValueError, match="eval_seed"):
        fit(rich(cls), data(), logger=(first := Memory()), **keeping())
    assert lit_rl.load(LAST).env_steps == (64 if every == 64 else 128)
    resumed = fit(rich(cls), data(), LAST, logger=(second := Memory()), **keeping())
    assert same(resumed, whole_run(rich(cls), data(), logger=(log := Memory())))
    assert first.series("val/return") | second.series("val/return") == log.series("val/return")
    assert same(resumed, fit(rich(cls), data(), LAST, **keeping()))  # nothing is left to do


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end", "on_train_epoch_start"])
def test_a_run_that_a_callback_ends_goes_on_exactly(hook):
    data = partial(task_for, SAC, eval_episodes=1, eval_every=64)
    with pytest.raises(ValueError, match="The run is saved"):
        fit(rich(SAC), data(), **keeping(In(hook, 40, fail)))
    assert 40 <= lit_rl.load(LAST).env_steps <= 64
    assert same(fit(rich(SAC), data(), LAST, **keeping()), whole_run(rich(SAC), data()))


def test_a_dead_worker_leaves_the_last_whole_cycle():
    class Kills(Callback):
        def on_train_batch_start(self, trainer, model, *args):
            if model.env_steps == 64:
                os.kill(trainer.datamodule.get_attr("pid")[0], signal.SIGKILL)

    class Tells(Honest):
        pid = property(lambda self: os.getpid())

    with pytest.raises(RuntimeError, match=r"(?s)died.*saved at 96 steps"):
        fit(rich(PPO), task(Tells, num_workers=1), **keeping(Kills()))
    assert fit(rich(PPO), task(Tells), LAST, **keeping()).env_steps == 128


def test_a_run_that_diverges_or_never_began_is_not_saved():
    trap(1, fail)
    with pytest.raises(ValueError, match="broke"):
        fit(small(), trapped(), **keeping())
    assert not Path(LAST).exists()
    model = rich(PPO)
    ruin = In("on_train_batch_start", 96, lambda: next(model.parameters()).data.fill_(math.nan))
    with pytest.raises(InputError, match="diverged"):
        fit(model, task(eval_every=64), **keeping(ruin))
    assert lit_rl.load(LAST).env_steps == 64


def test_a_callback_need_have_no_state_before_the_first_save():
    class Late(Callback):
        def on_validation_end(self, trainer, model):
            self.steps = model.env_steps

        def state_dict(self):
            return {"steps": self.steps}

    fit(small(), task(eval_episodes=1), **keeping(Late()))
    assert torch.load(LAST)["callbacks"][Late().state_key] == {"steps": 64}


# Signals


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(("cls", "at"), [(PPO, 5), (PPO, 70), (DQN, 70)])
def test_a_signal_ends_a_hung_step_and_the_run_goes_on_exactly(cls, at, number, impatient):
    data = partial(trapped, eval_env=Honest, eval_episodes=1, eval_every=64)
    trap(at, partial(hang, number))
    with pytest.raises(SystemExit) as stop:
        fit(rich(cls), data(), **keeping())
    assert (stop.value.code, at - 32 <= lit_rl.load(LAST).env_steps < at) == (128 + number, True)
    assert same(fit(rich(cls), data(), LAST, **keeping()), whole_run(rich(cls), data()))


@pytest.mark.parametrize("cls", [DQN, DDPG, TD3, SAC])
def test_a_long_cycle_with_replay_loses_no_step(cls, impatient, monkeypatch):
    class Hangs(gym.Wrapper):
        metadata = {"replayable": True}

        def step(self, action):
            Trap.steps += 1
            return hang() if Trap.steps == Trap.at else super().step(action)

    monkeypatch.setattr(rescue, "LONG_CYCLE_SECONDS", 0.0)
    data = partial(task_for, cls, wrappers=[Hangs], eval_episodes=1, eval_every=64)
    trap(39, None)
    with pytest.raises(SystemExit):
        fit(rich(cls), data(), **keeping())
    assert lit_rl.load(LAST).env_steps == 38
    resumed = fit(rich(cls), data(), LAST, logger=(ours := Memory()), **keeping())
    assert same(resumed, whole_run(rich(cls), data(), logger=(theirs := Memory())))
    assert ours.series("val/return") == theirs.series("val/return")


def test_a_signal_ends_a_long_update_and_the_same_fit_goes_on_exactly(algorithm, impatient, monkeypatch):
    """Also from memory, as in a notebook."""
    name, calls = "in_chunks" if algorithm is POMO else "__call__", iter(range(10**6))
    update = getattr(Update, name)

    def slow(*args, **kwargs):
        stats = update(*args, **kwargs)
        return hang(signal.SIGINT) if next(calls) == (5 if algorithm in (PPO, POMO) else 23) else stats

    monkeypatch.setattr(Update, name, slow)
    model, data = rich(algorithm), partial(task_for, algorithm, eval_every=96)
    with pytest.raises(SystemExit):
        fit(model, data(), **keeping())
    assert same(model, lit_rl.load(LAST))
    whole = whole_run(rich(algorithm), data())
    assert same(fit(rich(algorithm), data(), LAST), whole)
    assert same(fit(model, data()), whole)
    assert model.global_step == whole.global_step


def test_a_signal_ends_a_slow_validation_and_the_same_trainer_makes_up_for_it(impatient):
    model, data = rich(DQN), task(partial(Honest, 7), eval_env=partial(Trap, 7), eval_episodes=1, eval_every=32)
    trap(10, partial(hang, signal.SIGINT))
    same_trainer = trainer(logger=(log := Memory()))
    with pytest.raises(SystemExit):
        same_trainer.fit(model, data)
    assert model.env_steps == 64
    same_trainer.fit(model, data)
    assert list(log.series("val/return")) == [32, 64, 96, 132]
    assert same(model, whole_run(rich(DQN), data))


@pytest.mark.parametrize("from_file", [False, True])
def test_a_run_folder_is_the_same_after_stops_in_the_first_cycle_and_the_last_validation(from_file, impatient):
    def run(folder, model):
        data = task(partial(Trap, 7), eval_episodes=1, eval_every=64)
        place = RunDir(folder)
        stock = place.trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        stock.fit(model, data, ckpt_path=place.last if from_file else None)

    def scores(folder):
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return [(row["env_steps"], row["val/return"]) for row in rows if "val/return" in row]

    model = rich(PPO)
    for at, spent in ((5, 0), (128 + 7 + 3, 128)):
        trap(at, partial(hang, signal.SIGINT))
        with pytest.raises(SystemExit):
            run("stopped", model := rich(PPO) if from_file else model)
        assert lit_rl.load("stopped/checkpoints/last.ckpt").env_steps == spent
    run("stopped", rich(PPO) if from_file else model)
    seed_everything(0)
    run("whole", rich(PPO))
    assert scores("stopped") == scores("whole") != []
    for name in ("best", "last"):
        assert same(*(lit_rl.load(f"{folder}/checkpoints/{name}.ckpt") for folder in ("stopped", "whole")))


def test_an_environment_that_swallows_the_stop_is_saved_from_another_thread(impatient, monkeypatch):
    def deaf():
        signal.raise_signal(signal.SIGINT)
        while not Path(LAST).exists():
            try:
                time.sleep(0.01)
            except SystemExit:
                continue
        raise KeyboardInterrupt

    monkeypatch.setattr(signals, "STUCK_SECONDS", 0.1)
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)  # so the process is left alive
    trap(70, deaf)
    with pytest.raises(SystemExit):
        fit(rich(DQN), trapped(), **keeping())
    assert same(fit(rich(DQN), trapped(), LAST, **keeping()), whole_run(rich(DQN), trapped()))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_signal_to_a_child_of_the_run_is_the_childs_alone(impatient):
    def fork_and_terminate():
        if not (pid := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        time.sleep(0.1)

    codes = []
    assert fit(callbacks=[In("on_train_batch_start", 0, fork_and_terminate)]).env_steps == 64
    assert codes == [-signal.SIGTERM]


def test_a_save_that_fails_is_told_and_hides_no_error():
    def fill_disk(*args):
        raise OSError("The disk is full")

    for action, raised in ((partial(signal.raise_signal, signal.SIGTERM), SystemExit), (fail, ValueError)):
        breaks = In("on_train_batch_start", 32, action)
        breaks.on_save_checkpoint = fill_disk
        with pytest.raises(raised, match="could not be saved: The disk is full"):
            fit(rich(PPO), **keeping(breaks))


def test_a_signal_ends_a_compiler_that_the_run_has_started(impatient):
    def compile_slowly():
        time.sleep(1.1)  # a process's age is known only to the second
        started.append(psutil.Popen([sys.executable, "-c", "import time; time.sleep(60)"]))
        hang()

    trap(40, compile_slowly)
    started = []
    with pytest.raises(SystemExit):
        fit(small(), trapped())
    assert started[0].wait(30) != 0


@pytest.mark.parametrize("early", [False, True])
def test_ctrl_c_works_again_after_one_that_lightning_has_handled(early):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    class Fails(Callback):
        def on_exception(self, *args):
            raise OSError("The disk is full")

    trap(40, interrupt)
    with pytest.raises(SystemExit if early else OSError):
        fit(small(), task(interrupt) if early else trapped(), callbacks=[] if early else [Fails()])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_sigterm_is_not_put_off_in_a_validation_of_its_own():
    seen = []
    look = In("on_validation_batch_end", 0, lambda: seen.append(signal.getsignal(signal.SIGTERM)))
    trainer(callbacks=[look]).validate(small(), task(eval_episodes=1), verbose=False)
    assert seen == [signal.getsignal(signal.SIGTERM)]


def test_cudnn_repeats_itself_during_a_run_unless_it_is_told_to_be_fastest(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    seen = []
    for options in ({}, {"benchmark": True}):
        fit(callbacks=[In("on_train_end", 0, lambda: seen.append(torch.backends.cudnn.deterministic))], **options)
    assert (seen, torch.backends.cudnn.deterministic) == ([True, False], False)


# Files


def test_a_wrong_crc_is_refused_however_the_checkpoint_is_loaded():
    class Own(TorchCheckpointIO):
        pass

    make = partial(small, net_arch=[64, 64], total_timesteps=32)
    model, path = saved(make())
    assert same(model, lit_rl.load(path))
    content = Path(path).read_bytes()
    start = content.index(max(model.parameters(), key=torch.numel).detach().numpy().tobytes())
    with Path(path).open("r+b") as file:
        file.seek(start + 100)
        file.write(bytes(4096))
    with fsspec.open("memory://damaged.ckpt", "wb") as file:
        file.write(content := Path(path).read_bytes())
    for load in (
        *(partial(lit_rl.load, source) for source in (path, "memory://damaged.ckpt", io.BytesIO(content))),
        partial(PPO.init_from, path),
        partial(EnvDataModule.load_from_checkpoint, path),
        partial(fit, make(), None, path),
        partial(fit, make(), None, path, plugins=[Own()]),
        partial(trainer().validate, make(), task(eval_episodes=1), path, weights_only=False),
    ):
        with pytest.raises(InputError, match="is damaged: the CRC"):
            load()


def test_a_checkpoint_that_was_written_without_sums_loads():
    torch.serialization.set_crc32_options(False)
    try:
        model, path = saved()
    finally:
        torch.serialization.set_crc32_options(True)
    assert same(model, lit_rl.load(path))


def test_a_double_colon_is_part_of_a_local_path():
    model, path = saved(path="exp::s1/model.ckpt")
    assert Path(path).is_file()
    assert same(model, lit_rl.load(path))


def test_on_windows_a_save_waits_for_the_files_reader(monkeypatch):
    refusals, replace = [PermissionError()] * 2, Path.replace

    def refusing(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refusing)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        safe_io.write_whole("status.json", b"{}")
    assert Path("status.json").read_bytes() == b"{}"
