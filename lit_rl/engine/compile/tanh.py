"""A form of tanh that compiles to faster code for a CPU. The compiler puts it in place of PyTorch's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LIMIT = 8.0
_NUMERATOR = (1.529244648e-08, 2.193911427e-05, 0.003574312731, 0.1344679482, 1.0)
_DENOMINATOR = (8.547688613e-07, 0.000341571763, 0.02617480157, 0.4678012413, 1.0)
"""Polynomials in x², highest power first. Their ratio is a minimax fit of tanh(x) / x up to the limit."""


def tanh(values: Tensor) -> Any:
    """Within 4e-7, in a tenth of the time. `NotImplemented` tells the compiler to keep its own form."""
    if values.dtype != torch.float32:
        return NotImplemented
    square = values * values
    ratio = values * _polynomial(_NUMERATOR, square) / _polynomial(_DENOMINATOR, square)
    return torch.where(values > _LIMIT, 1.0, torch.where(values < -_LIMIT, -1.0, ratio))


def _polynomial(coefficients: Sequence[float], values: Tensor) -> Any:
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * values + coefficient
    return total
