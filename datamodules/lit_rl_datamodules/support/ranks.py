"""Exchanges between the processes of a distributed run. Every rank must make each call together."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
from torch import Tensor, distributed

from lit_rl_datamodules.support.packing import map_tensors

PIECE_BYTES = 2**25
"""A large tensor travels in pieces of this size."""
MEETING_SECONDS = 15.0
"""How long a rank that is stopping waits for the others."""

quicker_sums: list[Callable[[Tensor], bool]] = []
"""What `sum_over_ranks` tries first during a run. Each sums a tensor in place, or declines by returning False."""


def connected() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Replace `tensor` by its sum over all ranks."""
    if connected() and not any(quicker(tensor) for quicker in quicker_sums):
        distributed.all_reduce(tensor)
    return tensor


def gather[T](items: Sequence[T]) -> list[T]:
    """The items of all ranks."""
    if not connected():
        return list(items)
    parts: list[Sequence[T]] = [()] * distributed.get_world_size()
    distributed.all_gather_object(parts, items)
    return list(chain.from_iterable(parts))


def send_to_first(plain: Any) -> list[Any]:
    """Rank 0 gets a list of every rank's plain data, on the CPU. The other ranks get an empty list."""
    if not connected():
        return [map_tensors(Tensor.cpu, plain)]
    on_host = None if distributed.get_backend() == "gloo" else _host_group()
    items = _send_to_first(plain, on_host)
    if on_host:
        distributed.barrier(on_host)
        distributed.destroy_process_group(on_host)
    return items


def _host_group() -> Any:
    """A new connection between all ranks, for tensors on the CPU."""
    return distributed.new_group(backend="gloo")


def _send_to_first(plain: Any, on_host: Any) -> list[Any]:
    """Tensors may be large, so they go straight from memory to memory. Pickling would make several copies."""

    def pieces(tensor: Tensor) -> Sequence[Tensor]:
        return tensor.reshape(-1).split(PIECE_BYTES // tensor.itemsize) if tensor.numel() else ()

    def send(tensor: Tensor) -> None:
        for piece in pieces(tensor.detach()):
            distributed.send(piece.cpu().contiguous(), 0, on_host)

    def receive(outline: Tensor) -> Tensor:
        tensor = torch.empty(outline.shape, dtype=outline.dtype)
        for piece in pieces(tensor):
            distributed.recv(piece, source, on_host)
        return tensor

    if distributed.get_rank():
        outlines = map_tensors(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), plain)
        distributed.send_object_list([outlines], 0, on_host)
        map_tensors(send, plain)
        return []
    items = [map_tensors(Tensor.cpu, plain)]
    for source in range(1, distributed.get_world_size()):
        distributed.recv_object_list(box := [None], source, on_host)
        items.append(map_tensors(receive, box[0]))
    return items


class SideChannel:
    """Connects ranks that stop at different places, some of them inside an exchange that will never end.

    All ranks make it together. Any thread may use it, and `announce` and `news` wait for no other rank.
    """

    def __init__(self) -> None:
        self._group = _host_group()
        self._store = self._group.get_group_store()
        self._key = gather([uuid.uuid4().hex])[0]

    def announce(self, text: str) -> None:
        self._store.set(self._key, text)

    def news(self) -> str | None:
        """What any rank has announced last."""
        return self._store.get(self._key).decode() if self._store.check([self._key]) else None

    def meet[T](self, item: T) -> list[T]:
        """The items of all ranks. It raises RuntimeError if one of them does not come."""
        distributed.monitored_barrier(self._group, timedelta(seconds=MEETING_SECONDS))
        items = [item] * distributed.get_world_size()
        distributed.all_gather_object(items, item, self._group)
        return items

    @contextmanager
    def at_first(self, plain: Any) -> Iterator[list[Any]]:
        """`send_to_first`. No rank leaves the block before rank 0, since a launcher ends all once one has failed."""
        items = _send_to_first(plain, self._group)
        try:
            yield items
        finally:
            distributed.barrier(self._group)

    def close(self) -> None:
        distributed.destroy_process_group(self._group)
