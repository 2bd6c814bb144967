"""Exchanges between the processes of a distributed run. Every rank must make each call together."""

from collections.abc import Sequence
from itertools import chain
from typing import TypeVar

from torch import Tensor, distributed

T = TypeVar("T")


def _connected() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Replace `tensor` by its sum over all ranks."""
    if _connected():
        distributed.all_reduce(tensor)
    return tensor


def gather(items: Sequence[T]) -> list[T]:
    """The items of all ranks."""
    if not _connected():
        return list(items)
    parts: list[Sequence[T]] = [()] * distributed.get_world_size()
    distributed.all_gather_object(parts, items)
    return list(chain.from_iterable(parts))
