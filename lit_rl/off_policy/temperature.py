"""The weight of the entropy bonus in soft actor-critics (Haarnoja et al. 2018, arXiv:1812.05905, section 5)."""

import math
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from lit_rl_datamodules import InputError


class Temperature:
    """Learned so that the policy's entropy meets a target, or else the schedule `ent_coef`.

    Args:
        ent_coef: The algorithm's argument. Text, such as "auto", has it learned.
        scheduled: The present values of the algorithm's schedules.
    """

    def __init__(self, ent_coef: object, scheduled: Mapping[str, Tensor]) -> None:
        self.is_learned, self._scheduled = isinstance(ent_coef, str), scheduled
        self.logarithm = nn.ParameterList([first_logarithm(ent_coef)]).requires_grad_(self.is_learned)
        """The algorithm keeps this as a submodule, so that it is saved, and trains it with the actor."""

    def value(self) -> Tensor:
        """The present value, through which no gradient flows."""
        return self.logarithm[0].detach().exp() if self.is_learned else self._scheduled["ent_coef"]

    def loss(self, entropy: Tensor, target: Tensor | float) -> Tensor:
        """Equation 18, in the logarithm: too much entropy lowers the temperature."""
        loss: Tensor = self.logarithm[0] * (entropy.detach() - target)
        return loss


def first_logarithm(ent_coef: object) -> Tensor:
    """Where a learned temperature starts: at 1 for "auto", and at 0.1 for "auto_0.1"."""
    if not isinstance(ent_coef, str) or ent_coef == "auto":
        return torch.tensor(0.0)
    with suppress(ValueError):
        if ent_coef.startswith("auto_") and 0 < (value := float(ent_coef.removeprefix("auto_"))) < math.inf:
            return torch.tensor(math.log(value))
    raise InputError(f"`ent_coef` must be 'auto', 'auto_' and a positive number, or a schedule, not {ent_coef!r}.")
