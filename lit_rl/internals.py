"""Every use of a private Lightning or PyTorch name. `tests/test_internals.py` fails when one changes."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.optim import Optimizer, optimizer


class PlainCLI(LightningCLI):
    """LightningCLI without the step in which a checkpoint beats the flags and imports what it names."""

    def _parse_ckpt_path(self) -> None:
        pass


def count_optimizer_step(trainer: Trainer) -> None:
    """Advance `global_step` for a step that did not go through `LightningOptimizer`."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def has_step_hooks(stepped: Optimizer) -> bool:
    """Whether something registered with PyTorch wants to see this optimiser's steps."""
    return bool(
        stepped._optimizer_step_pre_hooks
        or stepped._optimizer_step_post_hooks
        or optimizer._global_optimizer_pre_hooks
        or optimizer._global_optimizer_post_hooks
        or "step" in vars(stepped)  # how a learning-rate scheduler watches
    )


def has_backward_hooks(network: nn.Module) -> bool:
    return any(module._backward_hooks or module._backward_pre_hooks for module in network.modules()) or any(
        parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in network.parameters()
    )


def has_forward_hooks(layer: nn.Module) -> bool:
    hooks = nn.modules.module
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
    )


def registries(network: nn.Module) -> list[Mapping[Any, Any]]:
    """The live dicts that hold the layers, tensors and forward hooks of a network."""
    names = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
    return [vars(layer)[name] for layer in network.modules() for name in names]


def tracing_gradients() -> AbstractContextManager[Any]:
    """Let `torch.compile` trace `autograd.grad`. DDP's graph splitting cannot cope with that."""
    patch: AbstractContextManager[Any] = torch._dynamo.config.patch(trace_autograd_ops=True, optimize_ddp=False)
    return patch


def compile_error() -> type[Exception]:
    """What `torch.compile` raises when it, and not the function, fails."""
    return torch._dynamo.exc.TorchDynamoException


def recompile_limit_error() -> type[Exception]:
    return torch._dynamo.exc.FailOnRecompileLimitHit
