"""The promises that are about CUDA itself."""

from functools import partial

import pytest
import torch
from lightning import Callback, seed_everything

from helpers import SaveEach, fit, rich, same, small, task, task_for, weights
from lit_rl import DQN, POMO, PPO
from lit_rl.engine import Update
from lit_rl_datamodules.support import memory
from test_commands import CASES, SIZES
from toys import Masked

pytestmark = pytest.mark.skipif("config.getoption('device') != 'cuda'", reason="needs --device cuda")

GPU = {"accelerator": "cuda", "devices": 1}


@pytest.mark.parametrize("compile", [False, True])
def test_an_update_never_waits_for_the_device(algorithm, compile, monkeypatch):
    name = "in_chunks" if algorithm is POMO else "__call__"
    call = getattr(Update, name)

    def strict(update, *args, **kwargs):
        torch.cuda.set_sync_debug_mode("error" if update.module.global_step > 12 else "default")  # after compiling
        try:
            return call(update, *args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Update, name, strict)
    assert fit(rich(algorithm, compile=compile), task_for(algorithm), **GPU).global_step > 12


def test_compiled_updates_are_cuda_graphs_that_agree_with_eager(algorithm):
    results = []
    for compile in (False, True):
        seed_everything(0)
        with torch.profiler.profile() as profile:
            results.append(weights(fit(small(algorithm, compile=compile), task_for(algorithm), **GPU)))
        assert any("GraphLaunch" in event.name for event in profile.events()) == compile
    assert torch.allclose(*results, atol=1e-3)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_resuming_is_exact(algorithm, precision):
    whole = fit(rich(algorithm), task_for(algorithm), callbacks=[saves := SaveEach()], precision=precision, **GPU)
    path = saves.paths[len(saves.paths) // 2]
    assert same(whole, fit(rich(algorithm), task_for(algorithm), path, precision=precision, **GPU))


def test_a_compiled_run_resumes_exactly(algorithm):
    make = partial(rich, algorithm, compile=True)
    whole = fit(make(), task_for(algorithm), callbacks=[saves := SaveEach()], **GPU)
    assert same(whole, fit(make(), task_for(algorithm), saves.paths[len(saves.paths) // 2], **GPU))


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][0] is not POMO])
def test_compiled_steps_agree_with_eager_ones(case, monkeypatch, messages):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    (cls, env, settings), results = CASES[case], []
    for compile in (False, True):
        seed_everything(0)
        model = small(cls, **{"total_timesteps": 128, "compile": compile} | settings)
        results.append(weights(fit(model, task(env, env_kwargs=SIZES.get(case)), **GPU)))
    assert torch.isclose(*results, atol=1e-3).float().mean() > 0.9
    assert "without compilation" not in messages.text


@pytest.mark.parametrize(("share", "place"), [(0.7, "cuda"), (0.0, "cpu")])
def test_replay_is_on_the_device_where_it_fits(share, place, monkeypatch):
    monkeypatch.setattr(memory, "DEVICE_SHARE", share)
    assert fit(rich(DQN), task(partial(Masked, via="info")), **GPU).replay.device.type == place


def test_rollouts_reach_the_device():
    class Look(Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, index):
            places.add(batch.observation.device.type)

    places = set()
    fit(small(PPO), callbacks=[Look()], **GPU)
    assert places == {"cuda"}
