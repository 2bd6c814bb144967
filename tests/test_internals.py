"""The private names of other libraries still mean what `lit_rl.internals` takes them to mean."""

import math
import pickle
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins.environments import ClusterEnvironment
from torch import nn

from helpers import fit
from lit_rl import internals


def test_counting_a_step_advances_global_step():
    model = fit()
    internals.count_optimizer_step(model.trainer)
    assert model.trainer.global_step == 9


@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer: optimizer.register_step_pre_hook(print),
        lambda optimizer: optimizer.register_step_post_hook(print),
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
    ],
)
def test_step_hooks_are_seen(register):
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    assert not internals.has_step_hooks(optimizer)
    register(optimizer)
    assert internals.has_step_hooks(optimizer)


def test_a_step_on_the_cpu_looks_for_no_accelerator(monkeypatch):
    ours, searches = fit().trainer.optimizers[0], []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **options: searches.append(options))
    ours.step()
    pickle.dumps(ours)
    assert not searches
    torch.optim.Adam(nn.Linear(1, 1).parameters()).step()
    assert searches


@pytest.mark.parametrize(
    ("sees", "register"),
    [
        (internals.has_backward_hooks, lambda layer: layer.register_full_backward_hook(print)),
        (internals.has_backward_hooks, lambda layer: layer.weight.register_hook(print)),
        (internals.has_backward_hooks, lambda layer: layer.bias.register_post_accumulate_grad_hook(print)),
        (internals.has_forward_hooks, lambda layer: layer.register_forward_pre_hook(print)),
        (internals.has_forward_hooks, lambda layer: nn.modules.module.register_module_forward_hook(print)),
    ],
)
def test_module_hooks_are_seen(sees, register):
    layer = nn.Linear(1, 1)
    assert not sees(layer)
    with register(layer):
        assert sees(layer)


def test_registries_are_live():
    layer = nn.Linear(1, 1)
    tables = internals.registries(layer)
    layer.bias = nn.Parameter(torch.ones(1))
    assert any(table.get("bias") is layer.bias for table in tables)


def test_the_cli_step_that_is_skipped_still_exists():
    assert set(vars(internals.PlainCLI)) & set(vars(LightningCLI)) >= {"_parse_ckpt_path"}


def test_model_checkpoint_is_read_and_driven():
    saver = ModelCheckpoint(".", "top", save_last=True, every_n_train_steps=1000)
    timed = ModelCheckpoint(train_time_interval=timedelta(seconds=3))
    assert [(internals.save_steps(s), internals.save_seconds(s)) for s in (saver, timed)] == [(1000, math.inf), (0, 3)]
    trainer = fit(callbacks=[saver], enable_checkpointing=True).trainer
    internals.save_now(saver, trainer)
    assert {path.name for path in Path().glob("*.ckpt")} == {"top.ckpt", "last.ckpt"}
    before = set(vars(saver))
    internals.set_saved(saver, trainer, False)
    assert set(vars(saver)) == before
    assert isinstance(internals.cluster_environment(trainer), ClusterEnvironment)


def test_versions_show_a_write_in_place():
    before = internals.versions(layer := nn.Linear(1, 1))
    assert internals.versions(layer) == before
    nn.init.ones_(layer.bias)
    assert internals.versions(layer) != before


def test_write_counts_rise_only_for_the_tensor_that_is_written():
    values = [torch.zeros(1), torch.zeros(1), 3, torch.inference_mode()(torch.zeros)(1)]
    values[1].add_(1)
    assert internals.write_counts(values) == [0, 1, 0, 0]
