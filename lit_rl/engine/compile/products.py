"""Sends large float32 products to oneDNN on AMD processors with AVX-512, which PyTorch's usual library leaves unused.

PyTorch chooses oneDNN when it is allowed to round to bfloat16. oneDNN does so only on a processor with AMX, so the
products stay in float32 here. A probe makes sure of that.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

MIN_MULTIPLICATIONS = 2**21
"""oneDNN takes 12 µs more for each call. On such a processor it draws level at half this size."""
_NAMES = ("mm", "bmm", "addmm")


def for_this_processor(kernels: Any) -> Any:
    """Inductor's library of operators, or one that differs from it in the products."""
    return _ThroughOneDNN(kernels) if has_idle_avx512() and stays_float32() else kernels


def has_idle_avx512() -> bool:
    has = torch.cpu.get_capabilities().get
    is_amd = has("sse4a")  # Intel has never had it.
    return bool(is_amd and has("avx512_f") and not has("amx_bf16") and torch.backends.mkl.is_available())


@cache
def stays_float32() -> bool:
    """Whether a product keeps a digit that bfloat16 and TF32 both lose."""
    values = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    product = _choosing(torch.mm)(values, identity, out=torch.empty_like(values))
    return torch.equal(product, values)


class _ThroughOneDNN:
    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels
        vars(self).update({name: _choosing(getattr(torch, name)) for name in _NAMES})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)


def _choosing(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    parent: Any = torch.backends.mkldnn
    settings = parent.matmul

    def run(*factors: Tensor, **options: Any) -> Tensor:
        left, right = factors[-2:]
        if left.numel() * right.shape[-1] < MIN_MULTIPLICATIONS or left.dtype != torch.float32:
            return product(*factors, **options)
        # Reading gives the inherited value where there is no own one, and writing that back would cut the tie.
        before = "none" if (seen := settings.fp32_precision) == parent.fp32_precision else seen
        settings.fp32_precision = "bf16"
        try:
            return product(*factors, **options)
        finally:
            settings.fp32_precision = before

    return run
