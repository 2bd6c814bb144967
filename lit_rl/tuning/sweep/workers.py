"""Processes that run a sweep's trials side by side, each on its share of the cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait

import torch

from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.cores import confine, usable_cores


def run_side_by_side(work: Callable[[], None], jobs: int) -> None:
    """Call `work` in so many processes. Each imports once, however many trials it runs."""
    if jobs == 1:
        return work()
    context, threads = multiprocessing.get_context("spawn"), max(1, usable_cores() // jobs)
    workers = [context.Process(target=_work, args=(work, index, jobs, threads)) for index in range(jobs)]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    finally:
        for worker in filter(lambda each: each.is_alive(), workers):
            worker.terminate()
            worker.join()
    if codes := [worker.exitcode for worker in workers if worker.exitcode]:
        raise InputError(f"A worker has ended with the code {codes[0]}. Give the same command again to go on.")
    return None


def _work(work: Callable[[], None], index: int, jobs: int, threads: int) -> None:
    confine(0, index, jobs)
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt):
        work()


def _end_with_parent() -> None:
    """A worker that outlived a killed sweep would hold the run that the next sweep continues."""
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os.kill(os.getpid(), signal.SIGTERM)
