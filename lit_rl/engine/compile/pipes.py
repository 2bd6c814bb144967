"""Adds up the small tensors of CPU ranks on one machine through pipes. Gloo takes 2 ms if the ranks fill all cores."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Client, Listener

import numpy as np
import torch
from torch import Tensor, distributed

from lit_rl_datamodules.adapters.helper import Line
from lit_rl_datamodules.support.ranks import gather, quicker_sums

MAX_BYTES = 2**23
"""Over all ranks. Above this, it pays that Gloo shares the work among them."""


@contextmanager
def summing_through_pipes() -> Iterator[None]:
    """Connect rank 0 to every other rank, for the use of `sum_over_ranks`. All ranks must enter this together."""
    with ExitStack() as stack:
        rank, size, pipes = distributed.get_rank(), distributed.get_world_size(), []
        listener = stack.enter_context(Listener(backlog=size)) if rank == 0 else None
        (address,) = gather([listener.address] if listener else [])
        for other in range(1, size):  # They connect in turn, so that every run adds in the same order.
            if rank in (0, other):
                pipes.append(Line(stack.enter_context(listener.accept() if listener else Client(address))))
            distributed.barrier()
        if listener:
            listener.close()
        quicker_sums.append(partial(_sum, pipes))
        stack.callback(quicker_sums.pop)
        yield


def _sum(pipes: Sequence[Line], tensor: Tensor) -> bool:
    """Replace a small tensor by its sum over ranks. Return False for one that is better left to Gloo."""
    if not (tensor.is_cpu and 0 < tensor.nbytes * distributed.get_world_size() <= MAX_BYTES):
        return False
    if tensor.dtype == torch.bfloat16 or not tensor.is_contiguous():
        return False
    values = tensor.detach().numpy().reshape(-1)  # NumPy's calls take a fifth of the time.
    try:
        if distributed.get_rank() == 0:
            for pipe in pipes:
                values += np.frombuffer(pipe.receive(), values.dtype)
            for pipe in pipes:
                pipe.send(values.tobytes())
        else:
            pipes[0].send(values.tobytes())
            values[:] = np.frombuffer(pipes[0].receive(), values.dtype)
    except EOFError, ConnectionError:
        raise RuntimeError("Another rank has stopped. Its own error gives the cause.") from None
    return True
