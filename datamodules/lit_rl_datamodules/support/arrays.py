"""NumPy arrays and tensors, for code that takes either."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

type Array = Any
"""A NumPy array or a tensor."""


def writable(tensor: Tensor) -> Array:
    """The fastest handle on a tensor's memory: small NumPy writes cost a tenth of PyTorch's."""
    return tensor.numpy() if tensor.is_cpu else tensor


def as_tensor(array: Array) -> Tensor:
    """The inverse of `writable`."""
    tensor: Tensor = torch.from_numpy(array) if type(array) is np.ndarray else array
    return tensor


def like(array: Array, other: Array) -> Array:
    """`array` as the same kind of array as `other`, on its device. It is copied only if it must be."""
    if type(other) is np.ndarray:
        return array if type(array) is np.ndarray else array.numpy(force=True)
    tensor = as_tensor(array)
    if tensor.dtype is torch.float64 and other.is_floating_point():
        tensor = tensor.to(other.dtype)  # this precedes the move, since Apple's GPUs have no float64
    # Only CUDA has read the source when a non-blocking copy returns. Others may read it after it has been freed.
    return tensor.to(other.device, non_blocking=other.is_cuda)


def on_host(array: Array, dtype: DTypeLike | None) -> NDArray[Any]:
    """A copy as a NumPy array."""
    return np.array(array.numpy(force=True) if isinstance(array, Tensor) else array, dtype)
