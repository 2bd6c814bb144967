"""Sharing the processor's cores among processes that work at the same moment."""

import os
from contextlib import suppress

import psutil
import torch


def usable_cores() -> int:
    """A user who gives PyTorch fewer threads than there are cores means to leave the others free."""
    return min(torch.get_num_threads(), psutil.cpu_count(logical=False) or 1)


def confine(pid: int, index: int, count: int) -> None:
    """Keep a process to the share `index` of `count` equal shares of the cores, if there are that many.

    Linux tends to wake a process on the core of its waker, where several would then take turns beside an idle core.
    As a batch job it also does not interrupt its waker, which may have others to wake.
    """
    with suppress(AttributeError, OSError):  # Other systems have no such calls.
        if os.sched_getscheduler(pid) == os.SCHED_OTHER:
            os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))
        if count <= len(cores := sorted(os.sched_getaffinity(0))):
            os.sched_setaffinity(pid, cores[index * len(cores) // count : (index + 1) * len(cores) // count])
