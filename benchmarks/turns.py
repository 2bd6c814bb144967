"""Processes that take turns, one cycle of training each, so that the machine's drift reaches all of them alike."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from processes import HERE, environment

WARM_UP_TURNS = 4
"""These are not timed, since they may still compile."""


class Turn:
    """A timed process's side. It takes over standard output, and sends the process's other output to the log."""

    def __init__(self) -> None:
        self._driver = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._started = math.nan

    def end(self) -> None:
        """Report this turn's seconds, and wait for the next one."""
        print(time.perf_counter() - self._started, file=self._driver, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._started = time.perf_counter()


def take_turns(
    script: str, arguments: list[str], cache: str, checkouts: Sequence[Path], seconds: float
) -> list[list[float]]:
    """For each round, the seconds that each checkout took. `script` must end a `Turn` after each cycle."""
    command, log = [sys.executable, str(HERE / script), *arguments, "--turns"], Path(cache, "turns.log")

    def report(process: subprocess.Popen[str], start: bool = True) -> float:
        assert process.stdin and process.stdout
        if start:
            print(file=process.stdin, flush=True)
        return float(process.stdout.readline() or sys.exit(f"{command} ended early:\n{log.read_text()[-4000:]}"))

    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stack.enter_context(log.open("w"))}
        processes = []
        for index, checkout in enumerate(checkouts):
            (folder := Path(cache, str(index))).mkdir(exist_ok=True)
            process = subprocess.Popen(command, env=environment(cache, checkout), cwd=folder, text=True, **pipes)  # type: ignore[call-overload]
            processes.append(stack.enter_context(process))
        for process in processes:
            report(process, start=False)
        for process in processes * WARM_UP_TURNS:
            report(process)
        rounds, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            rounds.append([report(process) for process in processes])
        return rounds
