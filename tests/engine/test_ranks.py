"""Two ranks under stock DDP."""

import gc
import math
import os
import signal
import socket
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment

import lit_rl
from helpers import ALGORITHMS, FEATURES, SaveEach, featured, fit, rich, same, small, task, task_for, trainer, weights
from lit_rl import BC, DQN, IQL, POMO, PPO, OfflineDataModule
from lit_rl.engine import Update
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.networks.normalizers import Moments
from lit_rl.runs import rescue, signals
from lit_rl_datamodules.spaces import tree_map
from lit_rl_datamodules.support.ranks import gather
from recordings import SMALL, written
from toys import Counter, Honest, vector


class Record(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        moments = Moments(())
        moments.update(torch.tensor([10.0 * trainer.global_rank]))
        record = {
            "observations": batch.observation,
            "weights": weights(module),
            "mean": module.policy.normalizer.moments.mean,
            "moments": (moments.mean.item(), moments.variance.item()),
            "updates": trainer.global_step,
        }
        torch.save(record, f"rank{trainer.global_rank}.pt")


class StopsOnOneRank(PPO):
    def moved_too_far(self, stats):
        return torch.tensor(self.global_rank == 1 and self.global_step >= 6)


class Terminates(Callback):
    def on_train_batch_start(self, trainer, module, *args):
        if trainer.global_rank == 1 and module.env_steps == 64:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.slow
def test_spawned_ranks_save_on_a_signal():
    callbacks = [Terminates(), ModelCheckpoint(".", filename="last")]
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="143"):
        fit(
            small(total_timesteps=6400), strategy="ddp_spawn", devices=2, callbacks=callbacks, enable_checkpointing=True
        )
    assert 64 <= lit_rl.load("last.ckpt").env_steps <= 128


@pytest.mark.slow
def test_ranks_collect_apart_and_learn_together():
    model, data = small(StopsOnOneRank, total_timesteps=128, target_kl=1.0), task(eval_episodes=5)
    (parent := trainer(strategy="ddp_spawn", devices=2, callbacks=[Record()])).fit(model, data)
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert not torch.equal(first["observations"], second["observations"])
    assert torch.equal(first["weights"], second["weights"])
    assert torch.equal(first["mean"], second["mean"])
    assert first["moments"] == second["moments"] == (5, 25)
    assert first["updates"] == second["updates"] == 6
    assert model.env_steps == 128
    assert torch.equal(weights(model), first["weights"])
    shared = parent.callback_metrics["val/return"]
    assert trainer().validate(model, data, verbose=False)[0]["val/return"] == shared


TRACED = (PPO, DQN)
"""The algorithms that are also compiled on two ranks. The route does not depend on the loss, and tracing is slow."""


class Started(LightningEnvironment):
    creates_processes_externally = True


def on_two_ranks(**options):
    return {"strategy": "ddp", "devices": 2, "plugins": [Started()], **options}


def stop_and_go(cls, compile):
    seed_everything(0)
    data = partial(task_for, cls, eval_episodes=3, eval_every=64)
    whole = fit(rich(cls, compile=compile), data(), **on_two_ranks(callbacks=[saves := SaveEach()]))
    path = next(path for path in saves.paths if int(Path(path).stem) >= 64)
    resumed = fit(rich(cls, compile=compile), data(), path, **on_two_ranks())
    if whole.global_rank == 0:
        Path(path).rename(f"{cls.__name__}.ckpt")
    seen = [entry["task"]["collector"]["seen"] for entry in whole._run.continuation.all_states(whole.trainer)]  # noqa: SLF001
    first, second = gather([torch.cat([part.flatten() for part in parts]) for parts in seen])
    return {
        "exact": same(whole, resumed),
        "equal": torch.equal(*gather([weights(whole)])),
        "apart": not torch.equal(first, second),
        "compiled": whole.compiled == compile,
    }


def joined_batch_error(cls):
    """How far each step's gradient is from that of one rank which has both ranks' minibatches."""
    errors, call, expected = [], Update.__call__, []

    def watched(update, *inputs, **options):
        own = (tree_map(lambda rows: rows[inputs[1]], inputs[0]),) if cls is PPO else inputs
        joined = tree_map(lambda *parts: torch.cat(parts), *gather([own]))
        loss = (update.module.loss if cls is PPO else update.loss)(*joined)[0]
        trained = [p for group in update.optimizer.param_groups for p in group["params"]]
        expected[:] = zip(trained, torch.autograd.grad(loss, trained), strict=True)
        return call(update, *inputs, **options)

    class Compare(Callback):
        def on_train_batch_start(self, trainer, model, batch, index):
            if cls is POMO:  # the ranks' groups differ in length, so their losses are joined
                parts = gather([(batch.constant, batch.decisions, model.advantage(batch.total_reward))])
                loss = sum(model.loss(model.policy.encode(constant), *rest)[0] for constant, *rest in parts) / 2
                expected[:] = zip(model.parameters(), torch.autograd.grad(loss, [*model.parameters()]), strict=True)

        def on_before_optimizer_step(self, *args):
            errors.extend((parameter.grad - gradient).abs().max().item() for parameter, gradient in expected)

    settings = {"max_grad_norm": None} | ({"normalize_advantage": False} if cls is PPO else {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Update, "__call__", watched)
        fit(small(cls, **settings), task_for(cls), **on_two_ranks(callbacks=[Compare()]))
    return max(errors)


def stop_one_rank(rank, hangs):
    """Rank 1 hangs in a step and gets SIGTERM, or fails there, while rank 0 waits for it."""

    class Breaks(Honest):
        steps = 0

        def step(self, action):
            Breaks.steps += rank
            if Breaks.steps == 41 and hangs:
                signal.raise_signal(signal.SIGTERM)
                threading.Event().wait(60)
            assert Breaks.steps != 41
            return super().step(action)

    def run(path=None):
        seed_everything(0)
        saver = ModelCheckpoint(f"hangs_{hangs}", filename="last", enable_version_counter=False)
        return fit(rich(DQN), task(Breaks), path, **on_two_ranks(callbacks=[saver], enable_checkpointing=True))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(signals, "GRACE_SECONDS", 0.0)
        patch.setattr(signals, "STUCK_SECONDS", 60.0)
        patch.setattr(rescue, "POINT_SHARE", math.inf)
        with pytest.raises(SystemExit if hangs else (AssertionError, RuntimeError)):
            run()
    steps, resumed = lit_rl.load(path := f"hangs_{hangs}/last.ckpt").env_steps, run(path)
    return steps, resumed.env_steps, same(resumed, run())


def rank_main(rank, work, port, folder):
    os.chdir(folder)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # as conftest.py does
    Compiler.backend = "aot_eager"
    torch.save(work(rank), f"results{rank}.pt")


def run_algorithms(rank):
    results = {}
    for cls in ALGORITHMS:
        results[cls.__name__] = [
            stop_and_go(cls, False),
            cls in TRACED and stop_and_go(cls, True),
            joined_batch_error(cls),
        ]
    uneven = small(DQN, train_freq=(1, "episode"), gradient_steps=-1, learning_starts=0)
    fit(uneven, task(vector(partial(Counter, 3 + 2 * rank))), **on_two_ranks())
    results["uneven"] = gather([(uneven.env_steps, uneven.global_step, len(uneven.replay))])
    make, data = partial(rich, DQN, total_timesteps=400), partial(task, partial(Honest, 7))
    fit(make(), data(), **on_two_ranks(max_steps=14)).trainer.save_checkpoint("half.ckpt")
    one_restarts = task(partial(Counter, 7) if rank else partial(Honest, 7))
    results["one restarts"] = fit(make(), one_restarts, "half.ckpt", **on_two_ranks()).env_steps
    results["signal"], results["error"] = stop_one_rank(rank, True), stop_one_rank(rank, False)
    return results


def run_features(rank):
    results = {}
    for name in FEATURES:
        whole = fit(*featured(name), **on_two_ranks(callbacks=[saves := SaveEach()]))
        resumed = fit(*featured(name), saves.paths[len(saves.paths) // 2 - 1], **on_two_ranks())
        results[name] = same(whole, resumed), torch.equal(*gather([weights(whole)]))
    for cls in (BC, IQL):
        data = partial(OfflineDataModule, "demos.npz", eval_every=2)
        whole = fit(cls(**SMALL), data(), **on_two_ranks(callbacks=[SaveEach()]))
        resumed, drawn = fit(cls(**SMALL), data(), "2.ckpt", **on_two_ranks()), torch.tensor(whole.rng.random(1))
        assert not torch.equal(*gather([drawn])), "the ranks draw the same minibatches"
        results[cls.__name__] = same(whole, resumed), torch.equal(*gather([weights(whole)]))
    return results


def in_two_processes(work, folder):
    """One pair of processes serves many runs, because starting it takes long."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(rank_main, (work, port, folder), nprocs=2)
    return folder, [torch.load(folder / f"results{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return in_two_processes(run_algorithms, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("cls", "compiled"), [*((cls, 0) for cls in ALGORITHMS), *((cls, 1) for cls in TRACED)])
def test_ranks_hold_equal_weights_and_resume_exactly(cls, two_ranks, compiled):
    for results in two_ranks[1]:
        assert results[cls.__name__][compiled] == dict.fromkeys(("exact", "equal", "apart", "compiled"), True)


@pytest.mark.slow
def test_each_feature_resumes_exactly_on_ranks_that_agree(tmp_path):
    written()
    expected = dict.fromkeys([*FEATURES, "BC", "IQL"], (True, True))
    assert in_two_processes(run_features, tmp_path)[1] == [expected] * 2


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_two_ranks_update_as_one_does_on_the_joined_batch(cls, two_ranks):
    assert two_ranks[1][0][cls.__name__][2] < 1e-4


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_a_run_of_two_ranks_goes_on_with_one(cls, two_ranks, messages):
    model = fit(rich(cls), task_for(cls), two_ranks[0] / f"{cls.__name__}.ckpt")
    assert 128 <= model.budget.spent < 140
    assert "the number of ranks has changed" in messages.text
    if cls not in (PPO, POMO):
        assert len(model.replay) == model.env_steps or len(model.replay) > 0.8 * model.buffer_size


def test_a_signal_or_an_error_on_one_rank_saves_both(two_ranks):
    for results in two_ranks[1]:
        assert (results["signal"], results["error"]) == ((80, 132, True), (80, 132, False))


def test_ranks_whose_episodes_differ_agree_on_steps_and_updates(two_ranks):
    first, second = two_ranks[1][0]["uneven"]
    assert first[:2] == second[:2]
    assert first[2] != second[2]
    assert first[0] == first[2] + second[2] >= 64


def test_a_run_goes_on_where_only_one_ranks_episodes_do(two_ranks):
    assert two_ranks[1][0]["one restarts"] >= 400
