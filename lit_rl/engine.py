"""The update engine: from a loss to changed weights, on any number of ranks and at any precision.

An update takes the fastest of three routes that nobody can tell from the others:

    eager      loss and gradients, average over ranks, clip, `LightningOptimizer.step()`
    compiled   the same, with loss, gradients and (on one rank) clipping in one graph
    fused      Adam in that graph too: one rank, stock Adam, no scaler and no step hook
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from lightning import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lit_rl import internals
from lit_rl.compiler import Compiler
from lit_rl.flat_adam import FlatAdam
from lit_rl.networks.normalizers import frozen
from lit_rl_datamodules.ranks import sum_over_ranks

Stats: TypeAlias = dict[str, Tensor]
Loss: TypeAlias = Callable[..., tuple[Tensor, Stats]]
"""Returns the scalar to minimise, and scalars to log."""

_MODELESS = (
    nn.Linear,
    nn.Conv2d,
    nn.ReLU,
    nn.Tanh,
    nn.LayerNorm,
    nn.Identity,
    nn.Flatten,
    nn.Sequential,
    nn.ModuleList,
)


class Clip(NamedTuple):
    """Parameters whose joint gradient norm is limited, and logged under `name`."""

    name: str
    parameters: Sequence[nn.Parameter]
    max_norm: float | None


class Update:
    """One optimiser step on one loss. Call `prepare` once a cycle, then the object once a minibatch.

    Args:
        module: The algorithm, attached to its Trainer.
        loss: What to minimise.
        optimizer: One of `module.optimizers()`.
        clips: The optimiser's parameters, each exactly once.
        compiler: Shared by all updates of a run.
        trains: Networks that are in training mode for the loss, so that their dropout and BatchNorm are on.
    """

    def __init__(
        self,
        module: LightningModule,
        loss: Loss,
        optimizer: LightningOptimizer,
        clips: Sequence[Clip],
        compiler: Compiler,
        trains: Sequence[nn.Module] = (),
    ) -> None:
        self.module, self.loss, self.optimizer, self.compiler = module, loss, optimizer, compiler
        self._all_clips, self._trains = clips, trains
        self._world_size = module.trainer.world_size
        self._scaler = getattr(module.trainer.precision_plugin, "scaler", None)
        self._compiled_gradients = compiler.wrap(self._gradients)
        self._compiled_step = compiler.wrap(self._fused_step)
        self._adam: list[FlatAdam] = []
        self._bound: list[Tensor | None] = []
        self.prepare()

    def prepare(self) -> None:
        """Take in what may have changed since the last cycle: rates, frozen parameters and hooks."""
        inner = self.optimizer.optimizer
        self._clips = [
            clip._replace(parameters=parameters)
            for clip in self._all_clips
            if (parameters := [parameter for parameter in clip.parameters if parameter.requires_grad])
        ]
        self._parameters = [parameter for clip in self._clips for parameter in clip.parameters]
        self._sizes = [[parameter.numel() for parameter in clip.parameters] for clip in self._clips]
        self._watches_backward = (
            self._hooked("on_before_backward", "on_after_backward")
            or is_overridden("backward", self.module)
            or internals.has_backward_hooks(self.module)
        )
        if self._watches_backward:
            self.compiler.give_up("a hook watches the backward pass")
        self._fuses = (
            type(inner) is torch.optim.Adam
            and self._world_size == 1
            and self._scaler is None
            and not (self._hooked("on_before_optimizer_step") or internals.has_step_hooks(inner))
            and not any(group["amsgrad"] for group in inner.param_groups)
        )
        # Freezing a parameter, or loading or clearing the optimiser's state, ends a binding.
        if not self._fuses or [*map(id, self._bound)] != [*map(id, self._moments())]:
            self._adam = []
        self._moody = [layer for network in self._trains for layer in network.modules() if _minds_mode(layer)]
        self.read_options()

    def read_options(self) -> None:
        """Take in a change of the optimiser's options."""
        for part in self._adam:
            part.read_options()

    def _moments(self) -> list[Tensor | None]:
        state = self.optimizer.optimizer.state
        return [state.get(parameter, {}).get("exp_avg") for parameter in self._parameters]

    def __call__(self, *inputs: Any, unless: Callable[[Stats], Tensor] | None = None) -> Stats:
        """Step on `loss(*inputs)` and return its statistics with the gradient norms.

        If `unless(statistics)` is true on any rank, no rank steps and the result is empty.
        """
        for layer in self._moody:
            layer.training = True
        try:
            return self._step(inputs, unless)
        finally:
            for layer in self._moody:
                layer.training = False

    def _step(self, inputs: Sequence[Any], unless: Callable[[Stats], Tensor] | None) -> Stats:
        stats: Stats
        if self._fuses and unless is None and self.compiler.active:
            if not self._adam:
                self._adam = FlatAdam.bind(self.optimizer.optimizer, self._parameters)
                self._bound = self._moments()
            stats = self._compiled_step(*inputs)
            internals.count_optimizer_step(self.module.trainer)
            return stats
        scale = None if self._scaler is None else self._scaler.scale(torch.ones((), device=self.module.device))
        gradients, stats = self._compiled_gradients(scale, *inputs)
        if unless is not None and sum_over_ranks(unless(stats).int()):
            return {}
        if self._world_size > 1:
            gradients = self._clip([sum_over_ranks(flat) / self._world_size for flat in gradients], scale, stats)
        for parameter, gradient in zip(self._parameters, self._unflatten(gradients), strict=True):
            parameter.grad = gradient
        self.optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        return stats

    def _gradients(self, scale: Tensor | None, *inputs: Any) -> tuple[list[Tensor], Stats]:
        """One flat gradient for each clip group, times `scale`. With one rank it is clipped already."""
        loss, stats = self.loss(*inputs)
        stats = {name: value.detach() for name, value in stats.items()}
        if self._watches_backward:
            parts = iter(self._backward(loss))
        else:
            scaled = loss if scale is None else loss * scale
            parts = iter(torch.autograd.grad(scaled, self._parameters, allow_unused=True, materialize_grads=True))
        gradients = [torch.cat([next(parts).reshape(-1) for _ in sizes]) for sizes in self._sizes]
        return self._clip(gradients, scale, stats) if self._world_size == 1 else gradients, stats

    def _backward(self, loss: Tensor) -> list[Tensor]:
        """Gradients by way of Lightning, which calls the hooks. Stock DDP's own averaging is kept out."""
        strategy = self.module.trainer.strategy
        self.optimizer.zero_grad()
        with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
            self.module.manual_backward(loss, inputs=self._parameters)
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]

    def _clip(self, gradients: list[Tensor], scale: Tensor | None, stats: Stats) -> list[Tensor]:
        clipped = []
        for clip, flat in zip(self._clips, gradients, strict=True):
            norm = torch.linalg.vector_norm(flat if scale is None else flat / scale)
            stats[clip.name] = norm
            clipped.append(flat if clip.max_norm is None else flat * (clip.max_norm / (norm + 1e-6)).clamp(max=1))
        return clipped

    def _unflatten(self, gradients: list[Tensor]) -> list[Tensor]:
        parts = [part for flat, sizes in zip(gradients, self._sizes, strict=True) for part in flat.split(sizes)]
        return [part.view_as(parameter) for part, parameter in zip(parts, self._parameters, strict=True)]

    def _fused_step(self, *inputs: Any) -> Stats:
        flat, stats = self._gradients(None, *inputs)
        gradients = self._unflatten(flat)
        for part in self._adam:
            part.step(self._parameters, gradients)
        return stats

    def _hooked(self, *hooks: str) -> bool:
        owners = [self.module, *self.module.trainer.callbacks]  # type: ignore[attr-defined]
        return any(is_overridden(hook, owner) for hook in hooks for owner in owners)


def _minds_mode(layer: nn.Module) -> bool:
    """Whether training mode may change a layer. Switching the built-in ones would only cost time."""
    plain = type(layer) in _MODELESS or type(layer).__module__.startswith("lit_rl.")
    return not plain and not (getattr(layer, "track_running_stats", False) and frozen(layer))
