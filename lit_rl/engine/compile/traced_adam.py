"""Adam's step in a form that compiles to one pass over each parameter.

PyTorch's own traces too, but then computes the powers of the step count for every weight, and divides by the rate.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_rl.engine.compile import inductor
from lit_rl_datamodules.support.arrays import writable


class TracedAdam:
    """Steps the parameters at some `places`, which share their options and step count, on a stock Adam's own state.

    Call `advance` outside the graph before each `step`, and `commit` after it.
    """

    def __init__(self, group: dict[str, Any], states: Sequence[dict[str, Tensor]], places: list[int]) -> None:
        self.places, self._group, self._age = places, group, int(states[0]["step"])
        self.means, self.squares = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq"))
        steps = torch.stack([state["step"] for state in states])
        for state, step in zip(states, steps, strict=True):
            state["step"] = step  # These are views, so that one addition advances them all.
        self.factors = self.means[0].new_zeros(3)
        """The step's size, the second moment's correction and the weights' decay. Floats would recompile the graph."""
        self._steps, self._factors = writable(steps), writable(self.factors)
        if self.factors.is_cuda:
            inductor.mark_static(*self.means, *self.squares, self.factors)
        self.advance()

    @classmethod
    def bind(cls, optimizer: Optimizer, parameters: Sequence[nn.Parameter]) -> list[Self]:
        """One for each set of `parameters` that have the same options and have made equally many steps."""
        places, parts = {parameter: place for place, parameter in enumerate(parameters)}, []
        for group in optimizer.param_groups:
            by_age = defaultdict(list)
            for parameter in filter(places.__contains__, group["params"]):
                state = optimizer.state[parameter]
                if not state:
                    state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                    state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
                by_age[float(state["step"])].append(parameter)
            for members in by_age.values():
                parts.append(cls(group, [optimizer.state[p] for p in members], [places[p] for p in members]))
        return parts

    def advance(self) -> None:
        """Read the group's options, and work out the next step's corrections (Kingma and Ba 2015, algorithm 1)."""
        group, age = self._group, self._age + 1
        self.betas, self.eps, self.maximize = tuple(group["betas"]), group["eps"], group["maximize"]
        decay, decoupled, rate = group["weight_decay"], group["decoupled_weight_decay"], float(group["lr"])
        self.penalty = 0.0 if decoupled else decay
        values = (
            rate / (1 - self.betas[0] ** age),
            1 / math.sqrt(1 - self.betas[1] ** age),
            1 - rate * decay * decoupled,
        )
        if self.factors.is_cpu:
            self._factors[:] = values
        else:
            # CUDA has read the temporary by the time that it returns, but `mps` may not have.
            self.factors.copy_(torch.tensor(values, dtype=self.factors.dtype), non_blocking=self.factors.is_cuda)

    def commit(self) -> None:
        """Count the step that has been made."""
        self._age += 1
        self._steps += 1

    @torch.no_grad()
    def step(self, parameters: Sequence[nn.Parameter], gradients: Sequence[Tensor]) -> None:
        (beta1, beta2), (size, correction, shrink) = self.betas, self.factors.unbind()
        for place, mean, square in zip(self.places, self.means, self.squares, strict=True):
            weight, gradient = parameters[place], -gradients[place] if self.maximize else gradients[place]
            if self.penalty:
                gradient = gradient + self.penalty * weight
            mean.copy_(beta1 * mean + (1 - beta1) * gradient)
            square.copy_(beta2 * square + (1 - beta2) * gradient * gradient)
            weight.copy_(shrink * weight - size * mean / (square.sqrt() * correction + self.eps))
