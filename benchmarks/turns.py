"""Processes that train in short turns, so that the machine's drift reaches all of them alike."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp

from processes import HERE, environment

TURN_SECONDS = 0.4
"""A turn ends with the first cycle that ends after this long."""
WARM_UP_TURNS = 2
"""These are not timed, since they may still compile."""


class Turn:
    """A timed process's side. It takes over standard output, and sends the process's other output to the log."""

    def __init__(self) -> None:
        self._driver = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._started, self._steps = -math.inf, 0

    def mark(self, steps: int) -> None:
        """Call this after each cycle. If the turn is over, it reports its rate and waits for the next."""
        if (seconds := time.perf_counter() - self._started) < TURN_SECONDS:
            return
        print((steps - self._steps) / seconds, file=self._driver, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._started, self._steps = time.perf_counter(), steps


def take_turns(
    commands: Sequence[list[str]], cache: str, rounds: int, checkouts: Sequence[Path] = ()
) -> list[list[float]]:
    """For each command, its rate in each round. Each is an interpreter, a script here that uses `Turn`, and flags."""
    log = Path(cache, "turns.log")

    def rate(process: subprocess.Popen[str], start: bool = True) -> float:
        assert process.stdin and process.stdout
        if start:
            print(file=process.stdin, flush=True)
        return float(process.stdout.readline() or sys.exit(f"{process.args!r} ended:\n{log.read_text()[-4000:]}"))

    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stack.enter_context(log.open("w"))}
        processes = []
        checkouts = checkouts or [HERE.parent] * len(commands)
        for (python, script, *flags), checkout in zip(commands, checkouts, strict=True):
            command, variables = [python, HERE / script, *flags, "--turns"], environment(cache, checkout)
            process = subprocess.Popen(command, env=variables, cwd=mkdtemp(dir=cache), text=True, **pipes)  # type: ignore[call-overload]
            processes.append(stack.enter_context(process))
        for process in processes:
            rate(process, start=False)
        timed = [[rate(process) for process in processes] for _ in range(WARM_UP_TURNS + rounds)][WARM_UP_TURNS:]
        return [list(rates) for rates in zip(*timed, strict=True)]
