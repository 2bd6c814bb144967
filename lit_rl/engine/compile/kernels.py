"""Forms of a few operators that compile to faster code for a CPU.

The compiler puts them in place of PyTorch's own, except where they return `NotImplemented`.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from lit_rl_datamodules.tasks.base import stored

FEW_TERMS = 8
"""Sums of up to this many terms are written out, and join the loop that follows."""
FEW_COLUMNS = 24
"""BLAS makes a result with up to this many rows as much as four times as fast as its transpose."""

_TANH_LIMIT = 8.0
_TANH_NUMERATOR = (1.529244648e-08, 2.193911427e-05, 0.003574312731, 0.1344679482, 1.0)
_TANH_DENOMINATOR = (8.547688613e-07, 0.000341571763, 0.02617480157, 0.4678012413, 1.0)
"""Polynomials in x², highest power first. Their ratio is a minimax fit of tanh(x) / x up to the limit."""


def tanh(values: Tensor) -> Any:
    """Within 4e-7, in a tenth of the time."""
    if values.dtype != torch.float32:
        return NotImplemented
    square = values * values
    ratio = values * _polynomial(_TANH_NUMERATOR, square) / _polynomial(_TANH_DENOMINATOR, square)
    return torch.where(values > _TANH_LIMIT, 1.0, torch.where(values < -_TANH_LIMIT, -1.0, ratio))


def _polynomial(coefficients: Sequence[float], values: Tensor) -> Any:
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * values + coefficient
    return total


def mm(left: Tensor, right: Tensor) -> Any:
    """The product of [..., rows, terms] and [..., terms, columns] matrices."""
    (rows, terms), columns = left.shape[-2:], right.shape[-1]
    if left.dtype != torch.float32:
        return NotImplemented
    if 0 < terms <= FEW_TERMS:  # This is a layer with few inputs, or the gradient of one with few outputs.
        right = stored(right)
        return reduce(add, (left[..., term, None] * right[..., term, None, :] for term in range(terms)))
    if 1 < columns <= FEW_COLUMNS < rows:
        return (right.mT @ left.mT).mT.contiguous()
    return NotImplemented


def addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """A linear layer by way of `mm`. The bias joins the loop that follows, where BLAS would copy it to every row."""
    if left.dtype != torch.float32 or (beta, alpha) != (1, 1):
        return NotImplemented
    return left @ right + bias


FORMS: dict[str, Callable[..., Any]] = {"tanh": tanh, "mm": mm, "bmm": mm, "addmm": addmm}
"""By their names in `torch.ops.aten`."""
