"""Every route through the update engine gives the same weights, under every Trainer."""

import warnings

import pytest
import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, TQDMProgressBar
from lightning.pytorch.plugins import MixedPrecision
from torch.testing import assert_close

from helpers import Memory, fit, slow, small, task, trainer, weights
from lit_rl import PPO, InputError
from lit_rl.engine.compile import shortcut
from lit_rl.engine.compile.compiler import Compiler, among_like_runs
from toys import Encoder, Masked

LINEAR = {"kind": "linear", "start": 0.01, "end": 0.001}
SCHEDULES = {"learning_rate": LINEAR, "ent_coef": LINEAR, "clip_range": {"kind": "cosine", "start": 0.3}}


class NoRecompiling(Callback):
    def on_train_batch_end(self, *args):
        torch.compiler.set_stance("fail_on_recompile")

    def teardown(self, *args, **kwargs):
        torch.compiler.set_stance("default")

    on_exception = teardown


def both(options, env="Pendulum-v1", cls=PPO, **kwargs):
    """An eager and a compiled run from one seed."""
    models = []
    for compile in (False, True):
        torch.manual_seed(0)
        model = small(cls, total_timesteps=96, compile=compile, **options)
        models.append(fit(model, task(env), **{"callbacks": [NoRecompiling()]} | kwargs))
    return models


def test_inductor_agrees_with_eager_and_schedules_do_not_recompile():
    eager, compiled = both(SCHEDULES)
    assert compiled.compiled
    assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=1e-3)
    assert compiled.global_step == eager.global_step == 12
    states = [model.trainer.optimizers[0].state_dict()["state"] for model in (eager, compiled)]
    assert_close(*states, atol=1e-4, rtol=1e-2)


class Penalised(PPO):
    def actor_loss(self, ratio, batch):
        return super().actor_loss(ratio, batch) + (ratio - 1).square().mean()


@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize(
    "setting",
    [
        {"options": SCHEDULES | {"target_kl": 0.01, "clip_range_vf": LINEAR}},
        {"options": {"optimizer": "RMSprop", "critic_max_grad_norm": 0.1}},
        slow(
            {"options": {"optimizer_kwargs": {"weight_decay": 0.1}, "critic_learning_rate": LINEAR, "batch_size": 20}}
        ),
        slow({"options": {"squash_output": True}, "cls": Penalised, "precision": "64-true"}),
        {"options": {"encoder": Encoder}, "env": lambda: Masked("multi")},
    ],
)
def test_traced_updates_agree_with_eager(setting):
    eager, compiled = both(**setting)
    assert compiled.compiled
    assert compiled.global_step == eager.global_step
    assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=1e-3)


@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "on_after_backward"])
def test_hooks_see_every_update(hook):
    norms = []

    def note(self, trainer, module, *args):
        norms.append(torch.stack([parameter.grad.norm() for parameter in module.parameters()]).norm().item())

    _, model = both({}, callbacks=[type("Hook", (Callback,), {hook: note})()])
    assert model.compiled == (hook == "on_before_optimizer_step")
    assert norms[:12] == pytest.approx(norms[12:], rel=1e-3)
    assert (max(norms) <= 0.5001) == model.compiled  # clipping comes between the two hooks


@pytest.mark.usefixtures("traced")
@pytest.mark.slow
def test_a_frozen_layer_stays_put_until_it_is_released():
    class Release(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            layer = module.policy.actor[0].requires_grad_(index > 0)
            history.append(weights(layer))

    history = []
    eager, compiled = both({}, callbacks=[Release()])
    assert [torch.equal(history[3], later) for later in history[4:]] == [True, False]
    assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=1e-3)


@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize("compile", [False, True])
def test_the_scaler_does_not_distort_clipping(compile):
    norms = []
    for scaler in (None, torch.amp.GradScaler("cpu", init_scale=256.0)):
        torch.manual_seed(0)
        model = small(total_timesteps=32, compile=compile, optimizer="SGD", learning_rate=0.1)
        fit(model, plugins=[MixedPrecision("16-mixed", "cpu", scaler)] if scaler else None)
        norms.append((model.trainer.callback_metrics["train/grad_norm"], weights(model)))
    assert_close(*norms, atol=2e-3, rtol=0.02)


class Branching(Encoder):
    def forward(self, observation):
        return super().forward(observation if observation.sum() > 0 else -observation)


@pytest.mark.usefixtures("traced")
def test_auto_falls_back_where_true_refuses(monkeypatch, messages):
    monkeypatch.setattr("lit_rl.engine.compile.compiler.BREAK_EVEN_UPDATES", 8)
    assert [fit(small(total_timesteps=steps)).compiled for steps in (32, 64)] == [False, True]
    assert fit(small(encoder=Branching)).global_step == 8
    assert messages.text.count("without compilation, because they do not compile") == 1
    with pytest.raises(InputError, match="do not compile"):
        fit(small(encoder=Branching, compile=True))


def test_auto_compiles_sooner_among_runs_that_share_their_graphs():
    def compiles():
        return [Compiler("auto", work, torch.device("cpu")).active for work in (1000, 5000)]

    with among_like_runs():
        assert compiles() == [False, True]
    assert compiles() == [False, False]


def test_no_compiler_means_eager(monkeypatch, messages):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not Compiler("auto", 1e9, torch.device("cpu")).active
    assert "no-such-compiler was not found" in messages.text


def test_a_stock_trainer_warns_of_nothing_and_is_left_as_it_was(capsys):
    stock, threads = Trainer(accelerator="cpu"), torch.get_num_threads()
    before = stock.max_epochs, stock.limit_val_batches, list(stock.callbacks)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        stock.fit(small(), task(eval_episodes=1))
    assert (stock.max_epochs, stock.limit_val_batches, stock.callbacks) == before
    assert torch.get_num_threads() == threads
    assert "64.0/64.0" in capsys.readouterr().err


def test_a_users_choices_are_kept_and_ours_are_undone_after_an_error():
    class Fail(Callback):
        def on_train_batch_end(self, trainer, *args):
            assert (trainer.progress_bar_callback, torch.get_num_threads()) == (bar, 3)
            raise ZeroDivisionError

    bar, threads = TQDMProgressBar(refresh_rate=7), torch.get_num_threads()
    with pytest.raises(ZeroDivisionError):
        fit(small(num_threads=3), callbacks=[Fail(), bar], enable_progress_bar=True)
    assert torch.get_num_threads() == threads


def test_the_run_ends_at_its_total_or_at_the_trainers_limits():
    assert fit(small(total_timesteps=65)).env_steps == 96
    many_epochs = small(
        total_timesteps=1010, n_steps=1, batch_size=2, n_epochs=1, net_arch=[]
    )  # past the Trainer's 1,000
    assert fit(many_epochs, task(num_envs=1, eval_every=1)).env_steps == 1010
    long = {"total_timesteps": 1e6, "compile": False}
    assert fit(small(**long), task(eval_every=64), max_epochs=2).env_steps == 128
    assert fit(small(total_timesteps=1e6), task(eval_episodes=1), fast_dev_run=True).env_steps == 32
    stop = EarlyStopping("val/return", mode="max", stopping_threshold=1)
    assert fit(small(**long), task(eval_episodes=1, eval_every=64), callbacks=[stop]).env_steps == 64


def test_max_steps_ends_with_a_log_and_a_validation():
    fit(small(total_timesteps=1e4), task(eval_episodes=1), max_steps=6, logger=(log := Memory()))
    assert list(log.series("train/loss")) == list(log.series("val/return")) == [64]


@pytest.mark.usefixtures("traced")
@pytest.mark.slow
def test_a_changing_python_value_is_named():
    class Anneal(Callback):
        def on_train_batch_end(self, trainer, module, *args):
            module.vf_coef *= 0.9

    with pytest.raises(InputError, match="make it a schedule"):
        fit(small(total_timesteps=640, net_arch=[], compile=True), callbacks=[Anneal()])


def test_a_trainer_can_be_reused():
    log = Memory()
    reused = trainer(logger=log)
    for total in (64, 96):
        reused.fit(small(total_timesteps=total), task(eval_episodes=1))
    assert list(log.series("val/return")) == [64, 96]


def test_half_precision_weights_are_refused():
    with pytest.raises(InputError, match="bf16-mixed"):
        fit(precision="bf16-true")


@pytest.mark.slow
def test_a_subclass_is_checked_at_every_update_and_a_built_in_model_once_a_cycle(traced, monkeypatch):
    class Alternates(PPO):
        sign = 1

        def minibatches(self):
            for rows in super().minibatches():
                self.sign = -self.sign
                yield rows

        def actor_loss(self, ratio, batch):
            return self.sign * super().actor_loss(ratio, batch)

    made, direct = [], shortcut._Direct.__call__  # noqa: SLF001
    monkeypatch.setattr(shortcut._Direct, "__call__", lambda *args: made.append(args[0]) or direct(*args))  # noqa: SLF001
    for cls, shortcuts in ((Alternates, 0), (PPO, 3)):  # two cycles with minibatches of two sizes, once each is known
        results = []
        for compile in (False, True):
            seed_everything(0)
            results.append(weights(fit(small(cls, compile=compile, batch_size=12))))
        assert torch.allclose(*results, atol=1e-5)
        assert len(set(made)) == shortcuts


@pytest.mark.slow
def test_a_rate_of_zero_moves_nothing(traced):
    model = fit(small(compile=True, learning_rate={"kind": "linear", "start": 1e-3, "end_fraction": 0.5}))
    seed_everything(0)
    assert torch.equal(weights(model), weights(fit(small(compile=True, total_timesteps=32, learning_rate=1e-3))))
