"""Saving, loading and resuming, and what a checkpoint must not be able to do."""

import errno
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import lit_rl
from helpers import Memory, fit, saved, small, task, trainer, weights
from lit_rl import PPO, EnvDataModule, InputError
from toys import Counter, Encoder, Sampler


def edit(path, change):
    checkpoint = torch.load(path, weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, path)


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_the_normaliser_is_saved_and_only_training_changes_it(precision):
    data = task(partial(Sampler, Box(999, 1001, (3,)), Box(-1, 1, (2,))), eval_episodes=2)
    model, path = saved(data=data, precision=precision)
    loaded, row = PPO.load_from_checkpoint(path), np.full(3, 1000.5)
    trainer(precision=precision).validate(loaded, data, verbose=False)
    assert np.array_equal(loaded.predict(row), model.predict(row))
    moments = loaded.policy.normalizer.moments
    assert (moments.count, loaded.env_steps, loaded.dtype) == (64, 64, model.dtype)
    assert moments.mean.tolist() == pytest.approx([1000] * 3, abs=0.3)


def test_the_trainer_builds_a_new_model_from_a_checkpoint():
    model, path = saved(data=task(eval_episodes=2))
    expected = model.trainer.callback_metrics["val/return"]
    assert trainer().validate(PPO(), task(eval_episodes=2), path, verbose=False)[0]["val/return"] == expected


def test_classes_are_saved_by_name():
    options = {"encoder": Encoder, "encoder_kwargs": {"width": np.int64(5)}, "activation_fn": nn.ELU}
    wrappers = [{"TimeLimit": {"max_episode_steps": 2}}]
    model, path = saved(small(**options, optimizer=torch.optim.AdamW), task(Counter, wrappers=wrappers))
    loaded = lit_rl.load(path, total_timesteps=96)
    assert torch.equal(weights(loaded), weights(model))
    assert isinstance(loaded.policy.actor[1], nn.ELU)
    fit(loaded, EnvDataModule.load_from_checkpoint(path), path)
    assert (loaded.env_steps, loaded.trainer.callback_metrics["train/length"]) == (96, 2)


def test_what_cannot_be_saved_is_asked_for_only_when_needed():
    _, path = saved(small(learning_rate=lambda left: 1e-3), task(lambda: Counter()))
    loaded = lit_rl.load(path)
    assert loaded.predict([0.0]) in (0, 1)
    with pytest.raises(InputError, match="`learning_rate`"):
        fit(loaded, task(Counter))
    with pytest.raises(InputError, match="`env`"):
        EnvDataModule.load_from_checkpoint(path)
    model, path = saved(small(encoder=lambda space: Encoder(space)))
    with pytest.raises(InputError, match="`encoder`"):
        lit_rl.load(path)
    assert torch.equal(weights(lit_rl.load(path, encoder=Encoder)), weights(model))


class Tempered(PPO):
    def __init__(self, heat=1.0, **kwargs):
        super().__init__(**kwargs)
        self.heat = heat


def test_a_subclass_comes_back_or_can_be_stood_in_for():
    model, path = saved(small(Tempered, heat=3.0))
    assert (type(loaded := lit_rl.load(path)), loaded.heat, loaded.n_steps) == (Tempered, 3, 16)
    edit(path, lambda checkpoint: checkpoint["lit_rl"].update(algorithm="elsewhere:Tempered"))
    with pytest.raises(InputError, match="not imported"):
        lit_rl.load(path)
    assert torch.equal(weights(PPO.load_from_checkpoint(path)), weights(model))


class Narrow(PPO):
    def __init__(self, width=8, **kwargs):
        super().__init__(net_arch=[width], gamma=0.9, **kwargs)
        self.save_hyperparameters()


def test_a_subclass_may_fix_arguments_and_save_its_own():
    model, path = saved(small(Narrow, width=3, activation_fn=nn.ReLU))
    for loaded in (lit_rl.load(path), PPO.load_from_checkpoint(path)):
        assert (loaded.gamma, loaded.n_steps) == (0.9, 16)
        assert torch.equal(weights(loaded), weights(model))


@pytest.mark.parametrize("name", ["unloaded:Thing", "unloaded.Thing", "os:getcwd", "pathlib:Path"])
@pytest.mark.parametrize("key", ["encoder", "activation_fn", "env", "eval_env", "wrappers", "algorithm"])
def test_a_checkpoint_imports_and_calls_nothing(key, name, tmp_path, monkeypatch):
    (tmp_path / "unloaded.py").write_text("class Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)

    def rename(checkpoint):
        tables = checkpoint["hyper_parameters"], checkpoint["lit_rl"], checkpoint["datamodule_hyper_parameters"]
        next(table for table in tables if key in table)[key] = [name] if key == "wrappers" else name

    edit(path := saved()[1], rename)
    with pytest.raises(InputError, match="never imports"):
        lit_rl.load(path), EnvDataModule.load_from_checkpoint(path)
    assert "unloaded" not in sys.modules


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (Path.unlink, "cannot be opened"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "cut short"),
        (lambda path: path.write_text("hello"), "not a lit_rl checkpoint"),
        (lambda path: torch.save({"state_dict": {}}, path), "not a lit_rl checkpoint"),
        (lambda path: torch.save({"x": Path()}, path), "holds a pathlib"),
        (lambda path: edit(path, lambda checkpoint: checkpoint["lit_rl"].update(format=2)), "Upgrade"),
    ],
)
def test_a_bad_file_gets_one_message(spoil, text):
    spoil(path := Path(saved()[1]))
    with pytest.raises(InputError, match=text):
        lit_rl.load(path)


@pytest.mark.parametrize("compile", [False, True])
def test_resuming_halfway_continues_the_schedule_and_the_optimiser(compile, traced):
    options = {"total_timesteps": 128, "learning_rate": {"kind": "linear", "start": 0.01}, "compile": compile}
    _, path = saved(small(**options), task(eval_every=64), max_epochs=1)
    log = Memory()
    model = small(**options, optimizer_kwargs={"eps": 1e-3})
    fit(model, task(eval_every=64), path, logger=log, log_every_n_steps=1)
    assert log.series("train/learning_rate") == pytest.approx({96: 0.005, 128: 0.0025})
    optimizer = model.trainer.optimizers[0]
    assert {int(state["step"]) for state in optimizer.state.values()} == {model.global_step} == {16}
    assert optimizer.param_groups[0]["eps"] == 1e-3


@pytest.mark.parametrize(("total", "steps"), [(96, 96), (200, 224)])
def test_a_finished_run_can_be_extended(total, steps, messages):
    data = task(eval_every=64, eval_episodes=1)
    fit(small(total_timesteps=96), data, enable_checkpointing=True, callbacks=[ModelCheckpoint(".", "last")])
    assert fit(small(total_timesteps=total), data, "last.ckpt").env_steps == steps
    assert ("new total" if total > 96 else "already has 96 steps") in messages.text


@pytest.mark.parametrize(
    ("options", "env", "text"),
    [
        ({}, "CartPole-v0", "--init_from"),
        ({}, "Acrobot-v1", "--init_from"),
        ({"optimizer": "SGD"}, "CartPole-v1", "optimizer"),
        ({"activation_fn": "ReLU"}, "CartPole-v1", "activation_fn"),
        ({"encoder": Encoder}, "CartPole-v1", "do not fit"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_resuming_as_something_else_is_refused(options, env, text):
    _, path = saved()
    with pytest.raises(InputError, match=text):
        fit(small(**options), task(env), path)


def test_a_class_of_the_same_name_from_another_module_is_another_task():
    _, path = saved(data=task(Counter))
    with pytest.raises(InputError, match="--init_from"):
        fit(data=task(type("Counter", (Counter,), {"__module__": "hard"})), ckpt_path=path)


@pytest.mark.parametrize("name", ["unloaded:CartPole", "unloaded:CartPole-v1", "toys:CartPole"])
def test_a_users_environment_is_not_replaced_by_a_registered_namesake(name):
    edit(path := saved()[1], lambda checkpoint: checkpoint["datamodule_hyper_parameters"].update(env=name))
    with pytest.raises(InputError, match="`env`"):
        EnvDataModule.load_from_checkpoint(path)


def test_a_saved_module_id_loads_once_its_module_is_imported():
    _, path = saved(data=task("toys:CartPole-v1"))
    assert EnvDataModule.load_from_checkpoint(path).factory.identity == "CartPole-v1"


def test_init_from_keeps_the_weights_and_the_observation_normaliser_only():
    model, path = saved()
    new = PPO.init_from(path, total_timesteps=32)
    assert torch.equal(weights(new), weights(model))
    assert (new.env_steps, new.policy.normalizer.moments.count, new.reward_normalizer.moments.count) == (0, 64, 0)
    assert fit(new).env_steps == 32
    assert PPO.init_from(path, normalize_rewards=False, net_arch=[64, 64]).reward_normalizer is None


def test_best_holds_the_weights_that_scored_best():
    class Note(Callback):
        def on_validation_end(self, trainer, module):
            history.append((trainer.callback_metrics["val/return"].item(), weights(module)))

    history, best = [], ModelCheckpoint(monitor="val/return", mode="min")
    data = task(eval_episodes=3, eval_every=512)
    model = fit(small(total_timesteps=2048, n_steps=128), data, enable_checkpointing=True, callbacks=[Note(), best])
    kept = weights(lit_rl.load(best.best_model_path))
    assert torch.equal(kept, min(history, key=lambda entry: entry[0])[1])
    assert not torch.equal(kept, weights(model))


def test_a_failed_write_is_an_error_and_keeps_the_old_file(monkeypatch, tmp_path):
    model, path = saved()

    def fail(checkpoint, file):
        file.write(b"half")
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(PermissionError):
        model.trainer.save_checkpoint(path)
    assert lit_rl.load(path).env_steps == 64
    assert [file.name for file in tmp_path.iterdir()] == [path]
