"""The update engine: from a loss to changed weights, on any number of ranks and at any precision.

An update takes the fastest of three routes that nobody can tell from the others:

    eager      loss and gradients, average over ranks, clip, `LightningOptimizer.step()`
    compiled   the same, with loss, gradients and (on one rank) clipping in one graph
    fused      Adam in that graph too, or in a second one after the average: stock Adam, no scaler and no step hook
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lit_rl import internals
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.engine.compile.traced_adam import TracedAdam
from lit_rl.engine.gradients import FlatLayout, Gradients, Missing, align_state, dense, missing_of
from lit_rl.networks.layers import is_built_in
from lit_rl.networks.modes import TrainingMode
from lit_rl_datamodules.spaces import Tree, tree_map
from lit_rl_datamodules.support.ranks import sum_over_ranks

type Stats = dict[str, Tensor]
type Loss = Callable[..., tuple[Tensor, Stats]]
"""Returns the scalar to minimise, and scalars to log."""
type Unapplied = tuple[Tensor | None, Missing, Stats]
"""The result of a fused step. If it has left the step to the optimiser, the clipped gradient comes first."""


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
        self._all_clips, self._trains, self._trainer = clips, trains, module.trainer
        self._world_size = module.trainer.world_size
        self._scaler = getattr(module.trainer.precision_plugin, "scaler", None)
        self._compiled_gradients = compiler.wrap(self._flat_gradient)
        self._compiled_step = compiler.wrap(self._fused_step if self._world_size == 1 else self._step_on_sum)
        self._compiled_loss = compiler.wrap(self._loss, differentiable=True)
        self._adam: list[TracedAdam] = []
        self._bound: list[Tensor | None] = []
        self.prepare()

    def prepare(self) -> None:
        """Take in what may have changed since the last cycle: frozen parameters, layers and hooks."""
        inner = self.optimizer.optimizer
        self.watches_backward = (
            self._hooked("on_before_backward", "on_after_backward")
            or is_overridden("backward", self.module)
            or internals.has_backward_hooks(self.module)
        )
        if self.watches_backward:
            self.compiler.give_up("a hook watches the backward pass")
        watches_step = self._hooked("on_before_optimizer_step") or internals.has_step_hooks(inner)
        # Only a hook could tell if the built-in layers stayed in evaluation mode, as by calling `predict`.
        self._training = TrainingMode(self._trains, whole=watches_step or self.watches_backward)
        with self._training:  # a user's `train` may freeze or thaw parameters
            self._clips = [
                clip._replace(parameters=parameters)
                for clip in self._all_clips
                if (parameters := [parameter for parameter in clip.parameters if parameter.requires_grad])
            ]
        self._parameters = [parameter for clip in self._clips for parameter in clip.parameters]
        self._layout = FlatLayout(self._parameters, self._world_size)
        sizes = iter(self._layout.sizes)
        self._spans = [sum(islice(sizes, len(clip.parameters))) for clip in self._clips]
        self._wants_sparse = isinstance(inner, torch.optim.SparseAdam)
        align_state(inner)
        self._fuses = (
            type(inner) is torch.optim.Adam
            and not any(parameter.is_complex() for parameter in self._parameters)
            and self._scaler is None
            and not watches_step
            and not any(group["amsgrad"] for group in inner.param_groups)
        )
        # Freezing a parameter, or loading or clearing the optimiser's state, ends a binding.
        if not self._fuses or [*map(id, self._bound)] != [*map(id, self._moments())]:
            self._adam = []
        # Where none of a user's code runs between two updates, nothing that a graph was traced from can change.
        self.compiler.recheck(trusted=self.compiler.active and not watches_step and is_built_in(self.module))

    def _moments(self) -> list[Tensor | None]:
        state = self.optimizer.optimizer.state
        return [state.get(parameter, {}).get("exp_avg") for parameter in self._parameters]

    def __call__(self, *inputs: Any, unless: Callable[[Stats], Tensor] | None = None) -> Stats:
        """Step on `loss(*inputs)` and return its statistics with the gradient norms.

        If `unless(statistics)` is true on any rank, no rank steps and the result is empty.
        """
        with self._training:
            return self._step(inputs, unless)

    def in_chunks(self, chunks: Iterable[tuple[float, Sequence[Any]]]) -> Stats:
        """One step on the sum of `share * loss(*inputs)` over pairs of these, which are drawn one at a time.

        Gradients also flow through the inputs, to the parameters that they were computed from.
        """
        with self._training:
            return self._step_on_chunks(chunks)

    def _step(self, inputs: Sequence[Any], unless: Callable[[Stats], Tensor] | None) -> Stats:
        if not self._parameters:  # all are frozen
            return self._loss(*inputs)[1]
        fused, alone = self._fuses and self.compiler.active, self._world_size == 1
        if fused and alone and unless is None:
            return self._with_adam(*inputs)
        scale = self._scale()
        flat, missing, stats = self._compiled_gradients(scale, *inputs)
        if unless is not None and sum_over_ranks(unless(stats).int()):
            return {}
        if not alone:
            flat, missing = self._layout.total(flat, missing)
            if fused and not missing:
                return stats | self._with_adam(flat)
            flat = self._clip_flat(flat / self._world_size, scale, stats)
        return self._with_optimizer(flat, missing, stats)

    def _step_on_chunks(self, chunks: Iterable[tuple[float, Sequence[Any]]]) -> Stats:
        if not self._parameters:
            return self._step(next(iter(chunks))[1], None)
        scale, total = self._scale(), dict[str, Tensor]()
        self.optimizer.zero_grad()
        for share, inputs in chunks:
            loss, stats = self._compiled_loss(*inputs)
            total = {name: total.get(name, 0) + share * value for name, value in stats.items()}
            if loss.requires_grad and self.watches_backward:
                self._backward(share * loss)
            elif loss.requires_grad:
                (loss * (share if scale is None else share * scale)).backward()
        gradients = self._accumulated()
        flat, missing = self._layout.total(self._layout.flatten(gradients), missing_of(gradients))
        return self._with_optimizer(self._clip_flat(flat / self._world_size, scale, total), missing, total)

    def _scale(self) -> Tensor | None:
        return None if self._scaler is None else self._scaler.scale(torch.ones((), device=self.module.device))

    def _with_optimizer(self, flat: Tensor, missing: Missing, stats: Stats) -> Stats:
        """A parameter without a gradient is left alone: it does not decay, and its moments stand still."""
        self._adam = []  # which counts steps for itself
        for parameter, gradient in zip(self._parameters, self._layout.unflatten(flat), strict=True):
            parameter.grad = gradient.to_sparse(1) if self._wants_sparse else gradient
        for place in missing:
            self._parameters[place].grad = None
        if len(missing) < len(self._parameters):
            self.optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        return stats

    def _with_adam(self, *inputs: Any) -> Stats:
        if not self._adam:
            self._adam = TracedAdam.bind(self.optimizer.optimizer, self._parameters)
            self._bound = self._moments()
            self.compiler.recheck()
        for part in self._adam:
            part.advance()
        stats: Stats
        flat, missing, stats = self._compiled_step(*inputs)
        if flat is not None:
            self._fuses = False  # for this cycle
            return self._with_optimizer(flat, missing, stats)
        for part in self._adam:
            part.commit()
        internals.count_optimizer_step(self._trainer)
        return stats

    # What may be compiled

    def _loss(self, *inputs: Any) -> tuple[Tensor, Stats]:
        loss, stats = self.loss(*inputs)
        return loss, {name: value.detach() for name, value in stats.items()}

    def _fused_step(self, *inputs: Any) -> Unapplied:
        """It steps only if every parameter has a gradient, because `TracedAdam` counts their steps together."""
        gradients, stats = self._gradients(None, inputs)
        if missing := missing_of(gradients):
            return self._clip_flat(self._layout.flatten(gradients), None, stats), missing, stats
        return None, (), self._clip_and_step([gradient for gradient in gradients if gradient is not None], stats)

    def _step_on_sum(self, flat: Tensor) -> Unapplied:
        return None, (), self._clip_and_step(self._layout.unflatten(flat / self._world_size), {})

    def _flat_gradient(self, scale: Tensor | None, *inputs: Any) -> tuple[Tensor, Missing, Stats]:
        """The gradient times `scale`. With one rank it is clipped already."""
        gradients, stats = self._gradients(scale, inputs)
        flat = self._layout.flatten(gradients)
        return self._clip_flat(flat, scale, stats) if self._world_size == 1 else flat, missing_of(gradients), stats

    def _gradients(self, scale: Tensor | None, inputs: Sequence[Any]) -> tuple[Gradients, Stats]:
        loss, stats = self._loss(*inputs)
        if not loss.requires_grad:
            return [None] * len(self._parameters), stats
        if self.watches_backward:
            self.optimizer.zero_grad()
            self._backward(loss)
            return self._accumulated(), stats
        scaled = loss if scale is None else loss * scale
        return dense(torch.autograd.grad(scaled, self._parameters, allow_unused=True)), stats

    def _backward(self, loss: Tensor) -> None:
        """Add to the gradients by way of Lightning, which calls the hooks. Stock DDP's own averaging is kept out."""
        strategy = self._trainer.strategy
        with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
            self.module.manual_backward(loss, inputs=self._parameters)

    def _accumulated(self) -> Gradients:
        return dense([parameter.grad for parameter in self._parameters])

    def _clip_and_step(self, gradients: Sequence[Tensor], stats: Stats) -> Stats:
        remaining = iter(gradients)
        groups = [_clip(clip, list(islice(remaining, len(clip.parameters))), None, stats) for clip in self._clips]
        for part in self._adam:
            part.step(self._parameters, list(chain.from_iterable(groups)))
        return stats

    def _clip_flat(self, flat: Tensor, scale: Tensor | None, stats: Stats) -> Tensor:
        if len(self._clips) == 1:
            return _clip(self._clips[0], [flat], scale, stats)[0]
        parts = zip(self._clips, flat.split(self._spans), strict=True)
        return torch.cat([_clip(clip, [part], scale, stats)[0] for clip, part in parts])

    def _hooked(self, *hooks: str) -> bool:
        owners = [self.module, *self._trainer.callbacks]  # type: ignore[attr-defined]
        return any(is_overridden(hook, owner) for hook in hooks for owner in owners)


@contextmanager
def shared(computed: Tree) -> Iterator[Tree]:
    """Tensors for several chunks of `Update.in_chunks`. At the end, one backward pass takes their gradients on."""
    copies = tree_map(lambda part: part.detach().requires_grad_(part.requires_grad), computed)
    yield copies
    pairs: list[tuple[Tensor, Any]] = []
    tree_map(lambda part, copy: None if copy.grad is None else pairs.append((part, copy.grad)), computed, copies)
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True))


def _clip(clip: Clip, parts: list[Tensor], scale: Tensor | None, stats: Stats) -> list[Tensor]:
    """Limit the joint norm that `parts` have once they are divided by `scale`, and note it in `stats`."""
    norms = [torch.linalg.vector_norm(part if scale is None else part / scale) for part in parts]
    stats[clip.name] = norm = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
    if clip.max_norm is None:
        return parts
    factor = (clip.max_norm / (norm + 1e-6)).clamp(max=1)
    return [part * factor for part in parts]
