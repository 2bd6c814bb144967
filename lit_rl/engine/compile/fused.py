"""The fused route of an update, on which clipping and Adam's step are compiled too.

On one rank a whole update is one graph. Where something has to happen between the gradient and the step, such as the
average over ranks, the step is a graph of its own.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from lit_rl import internals
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.engine.compile.traced_adam import TracedAdam
from lit_rl.engine.gradients import Clip, FlatLayout, Gradients, Missing, Stats, missing_of


class FusedRoute:
    """Steps a stock Adam's parameters and state without calling it.

    Args:
        gradients: From the loss's inputs to its gradients and statistics.
        plain_step: Takes over when a parameter has no gradient, since `TracedAdam` counts all their steps together.
        optimizer: Of any kind. Unless it is a stock Adam or AdamW, this route stays closed.
        compiler: The run's.
        trainer: Whose `global_step` counts the steps.
    """

    def __init__(
        self,
        gradients: Callable[[Sequence[Any]], tuple[Gradients, Stats]],
        plain_step: Callable[[Tensor, Missing], Stats],
        optimizer: Optimizer,
        compiler: Compiler,
        trainer: Trainer,
    ) -> None:
        self._gradients, self._plain_step, self._optimizer = gradients, plain_step, optimizer
        self._compiler, self._trainer, self._alone = compiler, trainer, trainer.world_size == 1
        self._run_update, self._run_step = compiler.wrap(self._update), compiler.wrap(self._step)
        self._adams: list[TracedAdam] = []
        self._bound_moments: list[Tensor | None] = []

    def prepare(self, clips: Sequence[Clip], layout: FlatLayout, allowed: bool) -> None:
        """Take this cycle's trained parameters. The route is not `allowed` if something must see the real step."""
        self._clips, self._layout = clips, layout
        self._open = (
            allowed
            and type(self._optimizer) in (Adam, AdamW)
            and not any(parameter.is_complex() for parameter in layout.parameters)
            and not any(group["amsgrad"] for group in self._optimizer.param_groups)
        )
        # The moments are other tensors after a parameter is frozen, or the optimiser's state is loaded or cleared.
        if not self._open or [*map(id, self._bound_moments)] != [*map(id, self._moments())]:
            self.unbind()

    @property
    def can_step(self) -> bool:
        return self._open and self._compiler.active

    @property
    def can_update(self) -> bool:
        return self._alone and self._open and self._compiler.active

    def update(self, *inputs: Any) -> Stats:
        """Loss, gradients, clipping and step. Return the loss's statistics and the gradient norms."""
        self._advance()
        flat, missing, stats = self._run_update(*inputs)
        if flat is not None:
            self._open = False  # The next minibatch would miss the same gradients.
            return stats | self.step(flat, missing)
        self._commit()
        return stats

    def step(self, flat: Tensor, missing: Missing) -> Stats:
        """Clip an averaged gradient and step. Return the norms."""
        if missing:
            self.unbind()
            return self._plain_step(flat, missing)
        self._advance()
        norms = self._run_step(flat)
        self._commit()
        return norms

    def unbind(self) -> None:
        """Read the optimiser's state anew before the next step, because something else changes it."""
        self._adams = []

    def _advance(self) -> None:
        if not self._adams:
            self._adams = TracedAdam.bind(self._optimizer, self._layout.parameters)
            self._bound_moments = self._moments()
            self._compiler.recheck()
        for adam in self._adams:
            adam.advance()

    def _commit(self) -> None:
        for adam in self._adams:
            adam.commit()
        internals.count_optimizer_step(self._trainer)

    def _moments(self) -> list[Tensor | None]:
        return [self._optimizer.state.get(parameter, {}).get("exp_avg") for parameter in self._layout.parameters]

    # What is compiled

    def _update(self, *inputs: Any) -> tuple[Tensor | None, Missing, Stats]:
        """If a gradient is missing it does not step, and returns the flat gradient in place of None."""
        gradients, stats = self._gradients(inputs)
        if missing := missing_of(gradients):
            return self._layout.flatten(gradients), missing, stats
        return None, (), stats | self._clip_and_step(gradients)

    def _step(self, flat: Tensor) -> Stats:
        return self._clip_and_step(self._layout.unflatten(flat))

    def _clip_and_step(self, gradients: Sequence[Any]) -> Stats:
        remaining, clipped, norms = iter(gradients), [], {}
        for clip in self._clips:
            parts = list(islice(remaining, len(clip.parameters)))
            norms[clip.name] = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(part) for part in parts]))
            factor = clip.factor(norms[clip.name])
            clipped += [part if factor is None else part * factor for part in parts]
        for adam in self._adams:
            adam.step(self._layout.parameters, clipped)
        return norms
