"""Exchanges between the processes of a distributed run. Every rank must make each call together."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch
from torch import Tensor, distributed

MAX_PIPE_BYTES = 2**23
"""Over all ranks. Above this, it pays that Gloo shares the work among them."""

_pipes: list[Connection] = []


def connected() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Replace `tensor` by its sum over all ranks."""
    if _pipes and tensor.is_cpu and 0 < tensor.nbytes * distributed.get_world_size() <= MAX_PIPE_BYTES:
        _sum_through_pipes(tensor)
    elif connected():
        distributed.all_reduce(tensor)
    return tensor


@contextmanager
def on_one_machine() -> Iterator[None]:
    """Add up small CPU tensors through pipes to rank 0. Gloo takes 2 ms for that if the ranks fill all cores."""
    with ExitStack() as stack:
        rank, size = distributed.get_rank(), distributed.get_world_size()
        listener = stack.enter_context(Listener(backlog=size)) if rank == 0 else None
        (address,) = gather([listener.address] if listener else [])
        stack.callback(_pipes.clear)
        for other in range(1, size):  # in turn, so that every run adds in the same order
            if rank in (0, other):
                _pipes.append(stack.enter_context(listener.accept() if listener else Client(address)))
            distributed.barrier()
        if listener:
            listener.close()
        yield


def _sum_through_pipes(tensor: Tensor) -> None:
    def receive(pipe: Connection) -> Tensor:
        return torch.frombuffer(bytearray(pipe.recv_bytes()), dtype=tensor.dtype).view(tensor.shape)

    def send() -> None:
        for pipe in _pipes:
            pipe.send_bytes(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)

    try:
        if distributed.get_rank() == 0:
            for pipe in _pipes:
                tensor += receive(pipe)
            send()
        else:
            send()
            tensor.copy_(receive(_pipes[0]))
    except EOFError, ConnectionError:
        raise RuntimeError("Another rank has stopped. Its own error gives the cause.") from None


def gather[T](items: Sequence[T]) -> list[T]:
    """The items of all ranks."""
    if not connected():
        return list(items)
    parts: list[Sequence[T]] = [()] * distributed.get_world_size()
    distributed.all_gather_object(parts, items)
    return list(chain.from_iterable(parts))


def send_to_first[T](item: T) -> list[T]:
    """On rank 0 the items of all ranks, and elsewhere none. They travel in turn and never by a GPU, so may be large."""
    if not connected():
        return [item]
    on_host = None if distributed.get_backend() == "gloo" else distributed.new_group(backend="gloo")
    items: list[Any] = [item]
    if distributed.get_rank():
        distributed.send_object_list([items.pop()], 0, on_host)
    for source in range(1, distributed.get_world_size()) if items else ():
        distributed.recv_object_list(box := [None], source, on_host)
        items += box
    if on_host:
        distributed.barrier(on_host)
        distributed.destroy_process_group(on_host)
    return items
