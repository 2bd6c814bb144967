"""What a Lightning user expects of the Trainer, for the algorithms that learn from recorded steps."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import lit_rl
from helpers import Memory, SaveEach, Send, fit, same, saved, scaler, small, task, trainer
from lit_rl import BC, IQL, SAC, InputError, OfflineDataModule
from recordings import SMALL, written

each = pytest.mark.parametrize("cls", [BC, IQL])


def data(file=None):
    return OfflineDataModule(file or written(), "Pendulum-v1", eval_every=2, eval_episodes=1, eval_max_steps=3)


@each
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "64-true"])
def test_every_precision_resumes_exactly(cls, precision):
    def run(**options):
        return fit(cls(**SMALL), data(), **options, **scaler() if precision == "16-mixed" else {"precision": precision})

    assert same(run(callbacks=[SaveEach()]), run(ckpt_path="2.ckpt"))


@each
def test_a_signal_finishes_the_cycle_saves_and_exits(cls):
    run = trainer(callbacks=[Send(signal.SIGTERM, 2)], enable_checkpointing=True)
    with pytest.raises(SystemExit):
        run.fit(model := cls(**SMALL), data())
    resumed = fit(cls(**SMALL), data(), run.checkpoint_callback.best_model_path)
    seed_everything(0)
    assert (model.env_steps, same(resumed, fit(cls(**SMALL), data()))) == (4, True)


@each
def test_the_trainers_limits_and_early_stopping_count_updates(cls):
    stop = EarlyStopping("val/return", mode="max", min_delta=1e9, patience=1)
    fit(cls(**SMALL), data(), logger=(log := Memory()), callbacks=[stop])
    assert list(log.series("val/return")) == [2, 4]
    assert fit(cls(**SMALL), data(), max_steps=3).env_steps == 3
    (run := Trainer(accelerator="cpu", fast_dev_run=True)).fit(cls(), data())
    assert (run.global_step > 0, "val/return" in run.callback_metrics) == (True, True)


@each
def test_one_trainer_fits_validates_tests_and_fits_another_model(cls):
    run, steps = trainer(enable_checkpointing=True), data()
    run.fit(first := cls(**SMALL), steps)
    score = run.callback_metrics["val/return"]
    assert run.validate(first, steps, "best", verbose=False)[0]["val/return"] == score
    assert "test/return" in run.test(first, steps, verbose=False)[0]
    seed_everything(0)
    run.fit(second := cls(**SMALL), steps)
    assert same(first, second)


@each
def test_diverged_weights_never_replace_a_good_checkpoint(cls):
    class Spoil(Callback):
        def on_train_batch_start(self, trainer, model, *args):
            if model.env_steps == 2:
                next(model.policy.parameters()).data[...] = torch.nan

    saver = ModelCheckpoint(".", "last", enable_version_counter=False, save_on_exception=True)
    with pytest.raises(InputError, match="diverged"):
        fit(cls(**SMALL), data(), callbacks=[Spoil(), saver], enable_checkpointing=True)
    assert lit_rl.load("last.ckpt").env_steps == 2


@each
def test_a_loaded_model_plays_and_is_exported_without_its_file(cls):
    model, path = saved(cls(**SMALL), data())
    Path("demos.npz").unlink()
    (episode,) = lit_rl.play(path, "played.gif", max_steps=3)
    assert episode.total_reward == pytest.approx(model.trainer.callback_metrics["val/return"].item())
    lit_rl.export(path, "policy.pt2")  # which refuses a file that acts otherwise


@pytest.mark.parametrize("is_offline", [True, False])
def test_a_run_knows_its_recording_by_content_and_not_by_name(is_offline):
    def run(file, **options):
        if is_offline:
            return fit(BC(**SMALL), data(file), **options)
        return fit(small(SAC, total_timesteps=24), task("Pendulum-v1", demonstrations=file), **options)

    whole = run(written(), callbacks=[saves := SaveEach()])
    assert same(whole, run(Path("demos.npz").rename("moved.npz"), ckpt_path=saves.paths[0]))
    with pytest.raises(InputError, match="demonstrations"):
        run(written(rewards=np.zeros(6)), ckpt_path=saves.paths[0])


@pytest.mark.parametrize(
    "unused",
    [
        {"eval_env_kwargs": {"g": 1}},
        {"eval_episodes": 5},
        {"eval_max_steps": 5},
        {"eval_deterministic": False},
        {"num_workers": 2},
        {"env": "Pendulum-v1", "num_envs": 2},
        {"env": "Pendulum-v1", "eval_num_envs": 0},
        {"env": "Pendulum-v1", "central_critic": False},
        {"env": "Pendulum-v1", "eval_opponent": "random"},
    ],
    ids=lambda unused: [*unused][-1],
)
def test_a_setting_that_nothing_would_use_is_refused(unused):
    with pytest.raises(InputError, match=[*unused][-1]):
        fit(BC(**SMALL), OfflineDataModule(written(), **unused))
