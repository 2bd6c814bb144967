"""Discounted sums along time, and the errors of their estimates."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

VALUE_ERRORS: dict[str, Callable[..., Tensor]] = {"mse": F.mse_loss, "huber": F.huber_loss}


def discounted_sum(values: Tensor, discounts: Tensor) -> Tensor:
    """Solve `x[t] = values[t] + discounts[t] * x[t + 1]` for [T, ...] tensors, with `x[T] = 0`.

    Each pass doubles the span that a row covers, so there are log2(T) passes and not T.
    """
    total, discounts, span = values.clone(), discounts.to(values.dtype, copy=True), 1
    while span < len(total):
        total[:-span] += discounts[:-span] * total[span:]
        discounts[:-span] = discounts[:-span] * discounts[span:]
        span *= 2
    return total


def advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016, equation 16). All tensors are [T, N].

    `next_value` is the value of the true successor, so a truncated episode is bootstrapped from its final
    observation. With `gae_lambda` 1, advantage plus value is the plain discounted return.
    """
    error = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    return discounted_sum(error, (~(terminated | truncated)).to(error.dtype) * (gamma * gae_lambda))
