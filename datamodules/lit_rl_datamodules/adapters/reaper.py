"""Ends worker processes, with all that they started.

As a script, given the ids of a run and of its workers, it does so once that run is dead. This takes a process of its
own, because a worker that hangs in compiled code cannot even run a thread.
"""

import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil

HUNG_SECONDS = 1.0
"""How long workers get to end by themselves if some may hang."""


def families(pids: Iterable[int]) -> list[psutil.Process]:
    """These processes and their descendants."""
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found += [process := psutil.Process(pid), *process.children(recursive=True)]
    return found


def end(processes: Sequence[psutil.Process], seconds: float) -> None:
    """Wait for all of them together, and kill those that are left."""
    deadline = time.monotonic() + seconds
    while any(map(lives, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)
    for process in filter(lives, processes):
        with suppress(psutil.Error):
            process.kill()


def lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _watch(run: int, pids: Sequence[int]) -> None:
    workers = families(pids)
    with suppress(psutil.Error):
        process = psutil.Process(run)
        while lives(process):
            time.sleep(0.2)
    end(families(worker.pid for worker in workers if lives(worker)), HUNG_SECONDS)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), [int(pid) for pid in sys.argv[2:]])
