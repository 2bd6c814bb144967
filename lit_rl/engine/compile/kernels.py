"""Forms of a few operators that compile to faster code for a CPU.

Networks and losses do not know of them. Each returns `NotImplemented` where PyTorch's own form should stay.
"""

import math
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
TALL, BLOCK, NARROW = 2048, 512, 128 * 128
"""A product over at least `TALL` samples with at most `NARROW` weights is made in blocks of about `BLOCK` samples."""

TANH_LIMIT = 8.0
_TANH_NUMERATOR = (1.529244648e-08, 2.193911427e-05, 0.003574312731, 0.1344679482, 1.0)
_TANH_DENOMINATOR = (8.547688613e-07, 0.000341571763, 0.02617480157, 0.4678012413, 1.0)
"""Polynomials in x², highest power first: a minimax fit of tanh(x) / x up to the limit."""


def tanh(values: Tensor) -> Any:
    """Within 4e-7, in a tenth of the time."""
    if values.dtype != torch.float32:
        return NotImplemented
    square = values * values
    ratio = values * _polynomial(_TANH_NUMERATOR, square) / _polynomial(_TANH_DENOMINATOR, square)
    return torch.where(values > TANH_LIMIT, 1.0, torch.where(values < -TANH_LIMIT, -1.0, ratio))


def _polynomial(coefficients: Sequence[float], values: Tensor) -> Any:
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * values + coefficient
    return total


def mm(left: Tensor, right: Tensor) -> Any:
    """Also for a batch of matrices."""
    (rows, terms), columns = left.shape[-2:], right.shape[-1]
    if left.dtype != torch.float32:
        return NotImplemented
    if 0 < terms <= FEW_TERMS:  # a layer with few inputs, or the gradient of one with few outputs
        right = stored(right)
        return reduce(add, (left[..., term, None] * right[..., term, None, :] for term in range(terms)))
    # BLAS shares such products among threads otherwise than the loops around them, so rows would move between cores.
    if left.ndim == 2 and rows * columns <= NARROW and (count := _blocks(terms)) > 1:  # a weight's gradient
        return (left.unflatten(1, (count, -1)).transpose(0, 1) @ right.unflatten(0, (count, -1))).sum(0)
    if left.ndim == 2 and terms * columns <= NARROW and (count := _blocks(rows)) > 1:
        return torch.bmm(left.unflatten(0, (count, -1)), right.expand(count, -1, -1)).flatten(0, 1)
    if 1 < columns <= FEW_COLUMNS < rows:
        return (right.mT @ left.mT).mT.contiguous()
    return NotImplemented


def _blocks(samples: int) -> int:
    """A power of two that divides `samples`."""
    return math.gcd(samples, 1 << (samples // BLOCK).bit_length() - 1) if samples >= TALL else 1


def addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """The bias joins the loop that follows, where BLAS would first copy it to every row."""
    if left.dtype != torch.float32 or (beta, alpha) != (1, 1):
        return NotImplemented
    return left @ right + bias


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {"tanh": tanh, "mm": mm, "bmm": mm, "addmm": addmm}
"""By their names in `torch.ops.aten`."""
