"""When observations are kept in float64, though the model computes in float32.

A value such as a timestamp varies only in digits that float32 drops. It therefore stays as it is until the normaliser
has taken its offset away. Stored observations without such an offset are narrowed, which halves their memory.
"""

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import Leaf, Space, storage_dtype

MIN_OFFSET = 64
"""Below this, float32 rounds by less than a twentieth of the smallest deviation that a normaliser scales up."""
_LAST_WHOLE_NUMBER = 2**24
"""Above this, float32 cannot count."""


def exact_dtype(space: Space, float_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """How a leaf reaches a policy on `device`: as it is stored, except that float64 stays where the device has it."""
    stays = space.dtype == np.float64 and device.type in ("cpu", "cuda")
    return torch.float64 if stays else storage_dtype(space, float_dtype)


def kept_dtype(rows: Tensor, float_dtype: torch.dtype) -> torch.dtype:
    """The type in which to keep observations like these [B, ...]: float64 only if a feature is always far from 0."""
    narrows = rows.dtype == torch.float64 and not _has_offset(rows, MIN_OFFSET)
    return float_dtype if narrows else rows.dtype


def check_precision(leaf: Leaf, rows: Tensor, device: torch.device) -> None:
    """Refuse [B, ...] observations whose offset needed the float64 that `device` lacks."""
    rounded = leaf.space.dtype == np.float64 and rows.dtype != torch.float64
    if rounded and _has_offset(rows, _LAST_WHOLE_NUMBER):
        raise InputError(
            f"{leaf.name} holds values near {float(rows.abs().max()):.2g}, whose last digits need float64, and "
            f"{device.type} has none. Subtract their offset in the environment, or use `accelerator='cpu'`."
        )


def _has_offset(rows: Tensor, size: float) -> bool:
    """Whether some feature is at least `size` away from 0 in every row."""
    return len(rows) > 0 and bool((rows.abs() >= size).all(0).any())
