"""Learning a distribution of returns by its quantiles."""

import torch
from torch import Tensor

from lit_rl.engine import Stats
from lit_rl_datamodules import Transitions

MAX_QUANTILES = 1000


def quantile_loss(value: Tensor, next_value: Tensor, batch: Transitions) -> tuple[Tensor, Stats]:
    """The quantile Huber loss (Dabney et al. 2018, arXiv:1710.10044, equation 10), with a threshold of 1.

    Args:
        value: [n_critics, B, Q] The quantiles at the levels (i + 1/2) / Q. The loss is summed over critics.
        next_value: [B, M] Equally likely returns from the next observations on.
        batch: The transitions between the two.
    """
    target = (batch.reward[:, None] + batch.discount[:, None] * next_value).detach()
    levels = (torch.arange(value.shape[2], dtype=value.dtype, device=value.device) + 0.5) / value.shape[2]
    with torch.no_grad():
        error = target[:, :, None] - value[:, :, None]
        clipped = error.clamp(-1, 1)
        pull = torch.where(error < 0, 1 - levels, levels) * clipped
        slope, size = -pull.mean(2), (pull * (error - 0.5 * clipped)).mean(2)
    # The slope is known, so the backward pass need not visit each of the M * Q pairs again.
    each = (size + slope * (value - value.detach())).mean(2)
    loss = (each if batch.weight is None else each * batch.weight).mean(1).sum()
    td_error = (value.mean(2) - target.mean(1)).abs().mean(0)
    return loss, {"critic_loss": loss, "q_value": value.mean(), "td_error": td_error}
