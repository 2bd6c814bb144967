"""Private names of Lightning and PyTorch, but for the compiler's. `tests/test_internals.py` fails when one changes."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import Tensor, nn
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


def set_log_step(trainer: Trainer, step: int) -> None:
    """Set the x-axis of what `self.log` and Lightning's own callbacks log."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def has_version(logger: CSVLogger | TensorBoardLogger) -> bool:
    """Whether a logger's folder is decided. Reading `version` would decide it."""
    return logger._version is not None


def set_version(logger: CSVLogger | TensorBoardLogger, version: int) -> None:
    logger._version = version


def forget_validations(trainer: Trainer) -> None:
    """Make a Trainer forget that it has validated. Only then does it repeat a validation that was cut short."""
    trainer.fit_loop.epoch_loop.val_loop._has_run = False


def cluster_environment(trainer: Trainer) -> object:
    return trainer._accelerator_connector.cluster_environment


def save_steps(saver: ModelCheckpoint) -> int:
    """A saver's `every_n_train_steps`, or 0."""
    return saver._every_n_train_steps


def save_seconds(saver: ModelCheckpoint) -> float:
    """A saver's `train_time_interval`, or infinity."""
    return math.inf if saver._train_time_interval is None else saver._train_time_interval.total_seconds()


def save_now(saver: ModelCheckpoint, trainer: Trainer) -> None:
    """Make a saver write its best and last checkpoints, as when one of its own triggers fires."""
    values = saver._monitor_candidates(trainer)
    if saver.monitor is None or saver.monitor in values:
        saver._save_topk_checkpoint(trainer, values)
    saver._save_last_checkpoint(trainer, values)


def save_last_now(saver: ModelCheckpoint, trainer: Trainer) -> None:
    saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))


def set_saved(saver: ModelCheckpoint, trainer: Trainer, saved: bool) -> None:
    """Tell a saver whether it has saved the present state, which it would otherwise judge by `global_step`."""
    saver._last_global_step_saved = trainer.global_step if saved else -1


def write_counts(values: Iterable[object]) -> list[int]:
    """For each tensor, a number that rises when it is written in place. One from inference mode has none."""
    return [value._version if isinstance(value, Tensor) and not value.is_inference() else 0 for value in values]


def versions(network: nn.Module) -> list[tuple[int, bool]]:
    """What changes when a parameter is written in place, frozen or thawed."""
    return [(parameter._version, parameter.requires_grad) for parameter in network.parameters()]


def has_step_hooks(stepped: Optimizer) -> bool:
    """Whether something registered with PyTorch wants to see this optimiser's steps."""
    return bool(
        stepped._optimizer_step_pre_hooks
        or stepped._optimizer_step_post_hooks
        or optimizer._global_optimizer_pre_hooks
        or optimizer._global_optimizer_post_hooks
        or "step" in vars(stepped)  # A learning-rate scheduler wraps the method.
    )


def skip_capture_check(stepped: Optimizer) -> None:
    """For an optimiser on the CPU. Without a GPU, PyTorch's check searches the disk for a driver at every step."""
    vars(stepped)["_accelerator_graph_capture_health_check"] = lambda: None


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
