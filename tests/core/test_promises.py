"""What a Lightning user expects of the Trainer, for every algorithm."""

import csv
import functools
import http.server
import os
import signal
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils._python_dispatch import TorchDispatchMode

import lit_rl
from helpers import (
    ALGORITHMS,
    VARIANTS,
    Memory,
    SaveEach,
    Send,
    fit,
    rich,
    same,
    saved,
    scaler,
    slow,
    small,
    task,
    task_for,
    trainer,
)
from lit_rl import A2C, DQN, POMO, PPO, SAC, TD3, CrossQ, InputError
from lit_rl.engine import Update
from lit_rl.runs.callbacks import saving
from toys import Reach

# Precision


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "64-true"])
@pytest.mark.slow
def test_every_precision_learns(algorithm, precision):
    settings = {"learning_starts": 400, "net_arch": [32, 32], "tau": 0.1, "batch_size": 32, "total_timesteps": 1400}
    if algorithm is PPO:
        settings = {"total_timesteps": 2048, "n_steps": 64, "batch_size": 64, "n_epochs": 8, "log_std_init": -1}
    if algorithm is POMO:
        settings = {"total_timesteps": 256, "batch_size": 4, "attention": None, "log_std_init": -1}
    if algorithm is A2C:
        settings = {"total_timesteps": 2048, "log_std_init": -1}
    own = {DQN: {"target_update_interval": 50}, SAC: {"ent_coef": 0.02}, TD3: {"action_noise": 0.3}}
    settings |= next((own[base] for base in algorithm.__mro__ if base in own), {})
    settings = {name: value for name, value in settings.items() if name != "tau" or algorithm is not CrossQ}
    run = trainer(**scaler() if precision == "16-mixed" else {"precision": precision})
    data = task(functools.partial(Reach, issubclass(algorithm, DQN)), eval_episodes=10)
    run.fit(small(algorithm, learning_rate=3e-3, **settings), data)
    assert run.callback_metrics["val/return"] > 0.7


def test_the_scaler_resumes_exactly(algorithm):
    whole = fit(rich(algorithm), task_for(algorithm), callbacks=[saves := SaveEach()], **scaler())
    assert same(whole, fit(rich(algorithm), task_for(algorithm), saves.paths[len(saves.paths) // 2], **scaler()))


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ({"gradient_clip_val": 1}, "max_grad_norm"),
        ({"accumulate_grad_batches": 2}, "batch_size"),
        ({"reload_dataloaders_every_n_epochs": 1}, "set_attr"),
        ({"val_check_interval": 500}, "eval_every"),
        ({"overfit_batches": 1}, "fast_dev_run"),
        ({"precision": "bf16-true"}, "bf16-mixed"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_with_the_alternative(setting, advice):
    with pytest.raises(InputError, match=advice):
        fit(**setting)


# The rest of Lightning


def test_early_stopping_and_the_monitors_use_environment_steps(algorithm):
    stop = EarlyStopping("val/return", mode="max", min_delta=1e9, patience=1)
    data = task_for(algorithm, eval_episodes=1, eval_every=32)
    model = fit(rich(algorithm), data, logger=CSVLogger("."), callbacks=[stop, LearningRateMonitor()])
    assert model.budget.spent == 64
    with Path("lightning_logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    rate = next(name for name in rows[0] if name.startswith("lr-"))
    first, second = (row["step"] for row in rows if row["val/return"])
    assert (second, first == "32" or algorithm is POMO) == (str(model.env_steps), True)
    assert {"0", first} <= {row["step"] for row in rows if row[rate]}


@pytest.mark.filterwarnings("ignore:You're using the WeightAveraging")
def test_averaged_weights_are_validated_saved_and_resumed():
    def run(*callbacks, **options):
        data = task("Taxi-v4", eval_episodes=1, eval_max_steps=5, eval_every=32)
        return fit(small(SAC), data, callbacks=[EMAWeightAveraging(decay=0.7), *callbacks], **options)

    whole = run(ModelCheckpoint(".", "{epoch}", save_top_k=-1), enable_checkpointing=True)
    loaded = lit_rl.load("epoch=1.ckpt")
    assert (loaded.env_steps, loaded.policy.needs_mask, same(whole, loaded)) == (64, True, True)
    assert same(whole, run(ckpt_path="epoch=0.ckpt"))


def test_a_callbacks_own_values_are_logged_at_environment_steps():
    class Logs(Callback):
        def on_train_batch_end(self, trainer, model, *args):
            self.log("mine", 1.0)

    fit(logger=(log := Memory()), callbacks=[Logs()])
    assert list(log.series("mine")) == [32, 64]


def test_model_checkpoint_fires_on_steps_that_a_cycle_jumps_over(algorithm):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=7, save_top_k=-1, auto_insert_metric_name=False)
    cycles = []

    class Steps(Callback):
        def on_train_batch_end(self, trainer, *args):
            cycles.append(trainer.global_step)

    fit(rich(algorithm), task_for(algorithm), callbacks=[saver, Steps()], enable_checkpointing=True)
    expected = {now for before, now in zip([0, *cycles], cycles, strict=False) if now // 7 > before // 7}
    assert {int(path.stem) for path in Path().glob("*.ckpt")} == expected != set()


def test_model_checkpoint_fires_on_its_time_interval():
    saver = ModelCheckpoint(".", train_time_interval=timedelta(microseconds=1), save_top_k=-1)
    fit(callbacks=[saver], enable_checkpointing=True)
    assert sorted(lit_rl.load(path).env_steps for path in Path().glob("*.ckpt")) == [32, 64]


def test_fast_dev_run_reaches_an_update_and_a_validation(algorithm):
    run = Trainer(accelerator="cpu", fast_dev_run=True)
    run.fit(algorithm(), task_for(algorithm, eval_episodes=1))
    assert run.global_step > 0
    assert "val/return" in run.callback_metrics
    assert not list(Path().rglob("*.ckpt"))


def test_the_trainers_limits(algorithm):
    endless = rich(algorithm, total_timesteps=10**9, compile=False)
    assert 0 < fit(endless, task_for(algorithm, eval_every=64), max_time={"milliseconds": 200}).env_steps < 10**5
    assert fit(rich(algorithm), task_for(algorithm), min_steps=10**6, min_epochs=50).budget.spent < 140


@pytest.mark.parametrize("profiler", ["simple", "advanced", "pytorch"])
def test_profilers_report(profiler, messages):
    fit(small(SAC, total_timesteps=24), task_for(SAC), profiler=profiler)
    assert "Profiler Report" in messages.text


def test_one_trainer_fits_validates_tests_and_fits_another_model(algorithm):
    run, data = trainer(enable_checkpointing=True), task_for(algorithm, eval_episodes=2)
    run.fit(first := rich(algorithm), data)
    score = run.callback_metrics["val/return"]
    assert run.validate(first, data, "best", verbose=False)[0]["val/return"] == score
    assert "test/return" in run.test(first, data, verbose=False)[0]
    seed_everything(0)
    run.fit(second := rich(algorithm), data)
    assert same(first, second)


@pytest.mark.parametrize("compile", [False, slow(True)])
def test_an_optimiser_hook_sees_every_step_with_its_gradients(algorithm, compile, traced):
    norms = []

    class Hook(Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            norms.append(sum(p.grad.norm() for p in optimizer.param_groups[0]["params"]))

    model = fit(rich(algorithm, total_timesteps=32, compile=compile), task_for(algorithm), callbacks=[Hook()])
    assert len(norms) == model.global_step > 0
    assert (min(norms) > 0, model.compiled) == (True, compile)


def test_an_update_reads_no_value_back_from_the_device(algorithm, monkeypatch):
    name = "in_chunks" if algorithm is POMO else "__call__"
    operations, call = set(), getattr(Update, name)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.add(function.__name__.split(".")[0])
            return function(*args, **kwargs or {})

    def watched(*args, **kwargs):
        with Watch():
            return call(*args, **kwargs)

    monkeypatch.setattr(Update, name, watched)
    fit(rich(algorithm, total_timesteps=32), task_for(algorithm))
    assert "_fused_adam_" in operations
    assert not operations & {"_local_scalar_dense", "nonzero", "masked_select", "equal"}


def test_habits_from_stable_baselines3_get_a_message(algorithm):
    with pytest.raises(InputError, match=rf"Trainer\(\).fit\({algorithm.__name__}\(total_"):
        rich(algorithm).learn(total_timesteps=1000)
    vector = type("DummyVecEnv", (), {"env_method": print})
    for env in (vector(), vector):
        with pytest.raises(InputError, match="DummyVecEnv is a Stable-Baselines3 `VecEnv`"):
            fit(rich(algorithm), task(env))


# Nothing lost


@pytest.mark.parametrize("number", [signal.SIGTERM, slow(signal.SIGINT)])
def test_a_signal_finishes_the_cycle_saves_and_exits(algorithm, number):
    handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)]
    run, model = trainer(callbacks=[Send(number)], enable_checkpointing=True), rich(algorithm)
    with pytest.raises(SystemExit) as stop:
        run.fit(model, task_for(algorithm))
    assert (stop.value.code, 32 < model.budget.spent <= 64) == (128 + number, True)
    assert [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)] == handlers
    resumed = fit(rich(algorithm), task_for(algorithm), run.checkpoint_callback.best_model_path)
    seed_everything(0)
    assert same(resumed, fit(rich(algorithm), task_for(algorithm)))


@pytest.mark.parametrize("steps", [32, 96])
def test_a_signal_in_an_epochs_last_cycle_leaves_time_for_its_validation(steps):
    best = ModelCheckpoint(".", "best", monitor="val/return", save_weights_only=True)
    run = trainer(callbacks=[Send(signal.SIGTERM, steps), best], enable_checkpointing=True, logger=(log := Memory()))
    with pytest.raises(SystemExit):
        run.fit(rich(PPO), task(eval_episodes=1, eval_every=64))
    assert max(log.series("val/return")) == lit_rl.load("resume.ckpt").env_steps == steps + 32


def test_a_second_ctrl_c_does_not_wait():
    model = rich(PPO)
    with pytest.raises(SystemExit):
        fit(model, callbacks=[Send(signal.SIGINT, times=2)])
    assert model.env_steps == 32


@pytest.mark.parametrize("hook", ["on_save_checkpoint", "on_exception"])
def test_the_signal_handlers_return_even_if_a_hook_fails_after_an_exception(hook):
    def full(*args):
        raise OSError("The disk is full")

    class Fail(Callback):
        def on_train_batch_end(self, *args):
            raise RuntimeError

    setattr(Fail, hook, full)
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
    handlers, callbacks = [*map(signal.getsignal, numbers)], [Fail(), ModelCheckpoint(".", save_on_exception=True)]
    with pytest.raises(OSError, match="disk is full"):
        fit(rich(PPO), callbacks=callbacks, plugins=[SLURMEnvironment()], enable_checkpointing=True)
    assert [*map(signal.getsignal, numbers)] == handlers


def test_slurms_signal_waits_for_the_cycles_end(monkeypatch, tmp_path):
    (script := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    whole = fit(rich(PPO), plugins=[SLURMEnvironment()], callbacks=[Send(signal.SIGUSR1)])
    assert Path("requeued").read_text() == "requeue 12\n"
    assert lit_rl.load("hpc_ckpt_1.ckpt").env_steps == 64
    assert same(whole, fit(rich(PPO), ckpt_path="hpc_ckpt_1.ckpt"))


@pytest.mark.parametrize("options", [{}, {"monitor": "train/return", "save_last": True}])
def test_a_long_epoch_is_saved_on_a_timer(monkeypatch, options):
    monkeypatch.setattr(saving, "SAVE_SECONDS", 0.0)
    found = []

    class Look(Callback):
        def on_train_batch_start(self, *args):
            found.append([lit_rl.load(path).env_steps for path in Path().glob("*.ckpt")])

    fit(rich(PPO), callbacks=[Look(), ModelCheckpoint(".", **options)], enable_checkpointing=True)
    assert found == [[], [32], [64], [96]]


def test_diverged_weights_never_replace_a_good_checkpoint(algorithm):
    class Spoil(Callback):
        def on_train_batch_end(self, trainer, model, *args):
            if model.budget.spent == 64:
                next(model.policy.parameters()).data[...] = torch.nan

    saver = ModelCheckpoint(".", "last", enable_version_counter=False, save_on_exception=True)
    with pytest.raises(InputError, match="diverged"):
        fit(rich(algorithm), task_for(algorithm, eval_every=32), callbacks=[Spoil(), saver], enable_checkpointing=True)
    assert lit_rl.load("last.ckpt").budget.spent == 32


# Safe loading


@pytest.fixture
def url(tmp_path):
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_url_loads_and_runs_no_code(url):
    model, path = saved(rich(TD3, total_timesteps=32), task_for(TD3))
    assert same(model, lit_rl.load(f"{url}/{path}"))
    assert fit(rich(TD3), task_for(TD3), f"{url}/{path}").env_steps == 128
    torch.save(torch.load(path) | {"trap": Trap()}, "trap.ckpt")
    for load in (lit_rl.load, lambda source: fit(rich(TD3), task_for(TD3), source)):
        with pytest.raises(InputError, match="only plain data"):
            load(f"{url}/trap.ckpt")
        with pytest.raises(InputError, match="not found"):
            load(f"{url}/absent.ckpt")
    assert not Path("sprung").exists()


def test_the_trainer_names_a_bad_file():
    path = Path(saved(small(SAC), task_for(SAC))[1])
    with pytest.raises(InputError, match="holds a SAC, not a TD3"):
        fit(small(TD3), task_for(TD3), path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        fit(small(SAC), task_for(SAC), path)


def test_every_algorithm_is_in_this_suite():
    exported = {
        value for value in vars(lit_rl).values() if isinstance(value, type) and issubclass(value, lit_rl.Algorithm)
    }
    offline = {lit_rl.BC, lit_rl.IQL}  # These take no environment steps, so tests/offline has their promises.
    assert exported == {*ALGORITHMS, *VARIANTS, *offline, lit_rl.Algorithm}
