"""Every use of a private Lightning or PyTorch name. `tests/test_internals.py` fails when one changes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch._higher_order_ops.scan import scan as _scan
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


def mark_static(*tensors: torch.Tensor) -> None:
    """Promise that these stay where they are, so that a CUDA graph may change them in place."""
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor)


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


def tracing_gradients(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Let a result of `torch.compile` trace `autograd.grad`, and keep DDP from splitting its graph, which would fail.

    The two settings hold only during a call, and only in its thread.
    """
    patched: Callable[..., Any] = torch._dynamo.config.patch(trace_autograd_ops=True, optimize_ddp=False)(compiled)
    return patched


def scan(step: Any, carry: Any, inputs: Any) -> Any:
    """Traces as one loop of `carry, output = step(carry, inputs[t])`. Returns the last carry and all outputs."""
    return _scan(step, carry, inputs)


class _Decompositions(dict[Any, Any]):
    """Inductor's table of operators' definitions, with `forms` in place of some.

    Inductor caches a graph only if it can pickle the table, which fails for its own entries. So only `forms` is saved.
    """

    def __init__(self, forms: Mapping[str, Any]) -> None:
        from torch._inductor.decomposition import select_decomp_table  # This is slow to import.

        own = {getattr(torch.ops.aten, name).default: form for name, form in forms.items()}
        super().__init__(select_decomp_table() | own)
        self._forms = forms

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._forms,)


def _differentiates_a_loop(graph: torch.fx.GraphModule) -> bool:
    """Whether a gradient can flow through a `scan` in it, or in a graph inside it."""
    nodes = (node for part in graph.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes)
    results = (node.meta["example_value"] for node in nodes if node.target is torch.ops.higher_order.scan)
    return any(tensor.requires_grad for result in results for tensor in result if isinstance(tensor, torch.Tensor))


def compile_graph(
    backend: str, graph: torch.fx.GraphModule, examples: list[Any], options: Any, forms: Any, version: str
) -> Any:
    """What `torch.compile` does with a traced graph.

    Inductor takes `options`, and `forms` of some operators. It reuses only what it cached for the same `version`.
    """
    if _differentiates_a_loop(graph):
        raise NotImplementedError("the compiler gives wrong results for a `scan` with a backward pass")
    compile: Any = torch._dynamo.lookup_backend(backend)
    if backend != "inductor":
        return compile(graph, examples)
    # The public `cache_key_tag` would not reach the cache keys of backward graphs. Any entry in this option does.
    option, tag = "unsafe_marked_cacheable_functions", {"lit_rl": version}
    options = options | {option: getattr(torch._inductor.config, option) | tag}
    return compile(graph, examples, config_patches=options, decompositions=_Decompositions(forms))


def compile_error() -> type[Exception]:
    """What `torch.compile` raises when it, and not the function, fails."""
    return torch._dynamo.exc.TorchDynamoException


def recompile_limit_error() -> type[Exception]:
    return torch._dynamo.exc.FailOnRecompileLimitHit
