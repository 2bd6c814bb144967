"""PyTorch's Adam in a form that compiles to one small kernel."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adam import adam

from lit_rl import internals


class FlatAdam:
    """Steps parameters that have the same options and age as if they were one.

    A compiled call pays for each tensor that it takes, so the moments are joined. The optimiser's own state
    becomes views of them: it stays current, and saves and loads as ever.
    """

    def __init__(self, group: dict[str, Any], states: Sequence[dict[str, Tensor]], places: list[int]) -> None:
        self.places, self._group = places, group
        self.means, self.squares, self.steps = (_join(states, key) for key in ("exp_avg", "exp_avg_sq", "step"))
        self.rate = self.means.new_zeros(())  # as a float, each new value would recompile
        if self.means.is_cuda:
            internals.mark_static(self.means, self.squares, self.steps, self.rate)
        self.read_options()

    def read_options(self) -> None:
        group = self._group
        self.options = {key: group[key] for key in ("eps", "weight_decay", "decoupled_weight_decay", "maximize")}
        self.rate.fill_(max(group["lr"], 1e-30))  # the form that traces divides by the rate
        self.options.update(beta1=group["betas"][0], beta2=group["betas"][1], lr=self.rate)

    @classmethod
    def bind(cls, optimizer: Optimizer, parameters: Sequence[nn.Parameter]) -> list[Self]:
        """The parts that together step `parameters`, with the options that `optimizer` has now."""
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

    @torch.no_grad()
    def step(self, parameters: Sequence[nn.Parameter], gradients: Sequence[Tensor]) -> None:
        members = [parameters[place] for place in self.places]
        weights = torch.cat([member.reshape(-1) for member in members])
        gradient = torch.cat([gradients[place].reshape(-1) for place in self.places])
        age = self.steps[0].clone()
        # Only a capturable Adam traces, and only a traced one may be capturable on the CPU.
        options: dict[str, Any] = self.options | {
            "amsgrad": False,
            "foreach": False,
            "capturable": torch.compiler.is_compiling(),
        }
        adam([weights], [gradient], [self.means], [self.squares], [], [age], **options)
        self.steps.add_(1)
        for member, part in zip(members, weights.split([member.numel() for member in members]), strict=True):
            member.copy_(part.view_as(member))


def _join(states: Sequence[dict[str, Tensor]], key: str) -> Tensor:
    joined = torch.cat([state[key].reshape(-1) for state in states])
    for state, part in zip(states, joined.split([state[key].numel() for state in states]), strict=True):
        state[key] = part.view(state[key].shape)
    return joined
