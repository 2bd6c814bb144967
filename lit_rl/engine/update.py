"""From a loss to changed weights, on any number of ranks and at any precision.

An update computes the loss and its gradient, averages that over the ranks, clips it and steps the optimiser. To follow
it, read `Update.__call__` and pass over `_fused`, which does the same work inside compiled graphs.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from lightning import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor, nn

from lit_rl.engine import hooks
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.engine.compile.fused import FusedRoute
from lit_rl.engine.gradients import Clip, FlatLayout, Gradients, Missing, Stats, dense, flat_size, missing_of
from lit_rl.engine.optimizers import align_state
from lit_rl.networks.layers import is_built_in
from lit_rl.networks.modes import TrainingMode
from lit_rl_datamodules.support.ranks import sum_over_ranks

type Loss = Callable[..., tuple[Tensor, Stats]]
"""Returns the scalar to minimise, and scalars to log."""


class Learner(Protocol):
    """What an `Update` needs of an algorithm. Any LightningModule has it during `fit`."""

    @property
    def trainer(self) -> Trainer: ...

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None: ...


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
        module: Learner,
        loss: Loss,
        optimizer: LightningOptimizer,
        clips: Sequence[Clip],
        compiler: Compiler,
        trains: Sequence[nn.Module] = (),
    ) -> None:
        self.module, self.loss, self.optimizer, self.compiler = module, loss, optimizer, compiler
        self._all_clips, self._trains, self._trainer = clips, trains, module.trainer
        self._scaler = getattr(module.trainer.precision_plugin, "scaler", None)
        self._run_flat_gradient = compiler.wrap(self._flat_gradient)
        self._run_loss = compiler.wrap(self._loss, differentiable=True)
        self._fused = FusedRoute(self._gradients, self._step, optimizer.optimizer, compiler, module.trainer)
        self.prepare()

    def prepare(self) -> None:
        """Take in what may have changed since the last cycle: frozen parameters, layers and hooks."""
        self._training = TrainingMode(self._trains)
        with self._training:  # A user's `train` may freeze or thaw parameters.
            self._clips = [clip for clip in map(Clip.without_frozen, self._all_clips) if clip.parameters]
        self._parameters = [parameter for clip in self._clips for parameter in clip.parameters]
        self._layout = FlatLayout(self._parameters, self._trainer.world_size)
        self._spans = [sum(map(flat_size, clip.parameters)) for clip in self._clips]
        align_state(self.optimizer.optimizer)

        self.watches_backward, watches_step = hooks.watch_backward(self._trainer), hooks.watch_step(self._trainer)
        if self.watches_backward:
            self.compiler.give_up("a hook watches the backward pass")
        self._fused.prepare(self._clips, self._layout, allowed=self._scaler is None and not watches_step)
        # Where none of a user's code runs between two updates, nothing that a graph was traced from can change.
        self.compiler.recheck(self.compiler.active and not watches_step and is_built_in(self._trainer.lightning_module))

    def __call__(self, *inputs: Any, unless: Callable[[Stats], Tensor] | None = None) -> Stats:
        """Step on `loss(*inputs)` and return its statistics with the gradient norms.

        If `unless(statistics)` is true on any rank, no rank steps and the result is empty.
        """
        with self._training:
            if not self._parameters:  # All are frozen.
                return self._loss(*inputs)[1]
            if self._fused.can_update and unless is None:
                return self._fused.update(*inputs)
            flat, missing, stats = self._run_flat_gradient(self._scale(), *inputs)
            if unless is not None and sum_over_ranks(unless(stats).int()):
                return {}
            step = self._fused.step if self._fused.can_step else self._step
            return stats | step(*self._layout.average(flat, missing))

    def in_chunks(self, chunks: Iterable[tuple[float, Sequence[Any]]]) -> Stats:
        """One step on the sum of `share * loss(*inputs)` over pairs of these, which are drawn one at a time.

        Gradients also flow through the inputs, to the parameters that they were computed from.
        """
        with self._training:
            if not self._parameters:
                return self._loss(*next(iter(chunks))[1])[1]
            scale, total = self._scale(), dict[str, Tensor]()
            self.optimizer.zero_grad()
            for share, inputs in chunks:
                loss, stats = self._run_loss(*inputs)
                total = {name: total.get(name, 0) + share * value for name, value in stats.items()}
                if loss.requires_grad and self.watches_backward:
                    self._backward_with_hooks(share * loss)
                elif loss.requires_grad:
                    (loss * (share if scale is None else share * scale)).backward()
            gradients = dense([parameter.grad for parameter in self._parameters])
            self._fused.unbind()
            return total | self._step(*self._layout.average(self._layout.flatten(gradients), missing_of(gradients)))

    def _flat_gradient(self, scale: Tensor | None, *inputs: Any) -> tuple[Tensor, Missing, Stats]:
        gradients, stats = self._gradients(inputs, scale)
        return self._layout.flatten(gradients), missing_of(gradients), stats

    def _gradients(self, inputs: Sequence[Any], scale: Tensor | None = None) -> tuple[Gradients, Stats]:
        """This rank's gradients, times `scale`, and the loss's statistics."""
        loss, stats = self._loss(*inputs)
        if not loss.requires_grad:
            return [None] * len(self._parameters), stats
        if self.watches_backward:
            self.optimizer.zero_grad()
            self._backward_with_hooks(loss)
            return dense([parameter.grad for parameter in self._parameters]), stats
        scaled = loss if scale is None else loss * scale
        return dense(torch.autograd.grad(scaled, self._parameters, allow_unused=True)), stats

    def _step(self, flat: Tensor, missing: Missing) -> Stats:
        """Clip the averaged gradient and step the optimiser. Return the norms before clipping."""
        norms, scale = {}, self._scale()
        for clip, part in zip(self._clips, flat.split(self._spans), strict=True):
            norms[clip.name] = torch.linalg.vector_norm(part if scale is None else part / scale)
            if (factor := clip.factor(norms[clip.name])) is not None:
                part.mul_(factor)
        wants_sparse = isinstance(self.optimizer.optimizer, torch.optim.SparseAdam)
        for parameter, gradient in zip(self._parameters, self._layout.unflatten(flat), strict=True):
            parameter.grad = gradient.to_sparse(1) if wants_sparse else gradient
        for place in missing:  # Without a gradient a parameter does not decay, and its moments stand still.
            self._parameters[place].grad = None
        if len(missing) < len(self._parameters):
            self.optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        return norms

    def _loss(self, *inputs: Any) -> tuple[Tensor, Stats]:
        loss, stats = self.loss(*inputs)
        return loss, {name: value.detach() for name, value in stats.items()}

    def _scale(self) -> Tensor | None:
        """What float16 training multiplies the loss by. Lightning's optimiser divides the gradients by it again."""
        return None if self._scaler is None else self._scaler.scale(torch.ones((), device=self._parameters[0].device))

    def _backward_with_hooks(self, loss: Tensor) -> None:
        """Add to the gradients by way of Lightning, which scales the loss and calls the hooks."""
        strategy = self._trainer.strategy
        # DDP must not average the gradients, since the update does that itself.
        with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
            self.module.manual_backward(loss, inputs=self._parameters)
