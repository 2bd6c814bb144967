"""Environments in worker processes. Each worker owns several and writes into shared memory."""

import contextlib
import signal
import traceback
from collections.abc import Callable, Sequence
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper
from numpy.typing import NDArray
from torch import multiprocessing

from lit_rl_datamodules.adapters.base import Array, Ending, Envs, on_host, seed_globals
from lit_rl_datamodules.adapters.local import LocalEnvs
from lit_rl_datamodules.checks import InputError

_POLL_SECONDS = 1.0
_CLOSE_SECONDS = 5.0


class WorkerEnvs(Envs):
    """Gives the same results as one `LocalEnvs` with all the environments.

    Args:
        name: What errors call the environment.
        make: Builds a given number of environments. It is called in the workers.
        num_envs: The number over all workers.
        num_workers: The number of processes, at most `num_envs`.
    """

    def __init__(self, name: str, make: Callable[[int], LocalEnvs], num_envs: int, num_workers: int) -> None:
        self.name = name
        self._rows = list(pairwise(index * num_envs // num_workers for index in range(num_workers + 1)))
        self._workers: list[tuple[Connection, multiprocessing.Process]] = []
        try:
            for start, end in self._rows:
                ours, theirs = multiprocessing.Pipe()
                arguments = (theirs, ours, CloudpickleWrapper(make), end - start)  # type: ignore[arg-type, type-var]
                process = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
                process.start()
                theirs.close()
                self._workers.append((ours, process))
            first, *others = self._receive()
            if any(other[:2] != first[:2] for other in others):
                raise InputError(f"The copies of {name} have different spaces.")
            super().__init__(name, num_envs, *first[:2])
            self.time_limit = first[2]
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int, only: Sequence[int] | None = None) -> None:
        if not self.seen:
            self.mask_source = self._each(_start, lambda start, _: (seed + start, self.dtype))[0]
            self._allocate(torch.device("cpu"))
            shared = [tensor.share_memory_() for tensor in self.seen]
            self._each(LocalEnvs.write_into, lambda start, end: ([tensor[start:end] for tensor in shared],))
            if only is None:
                return

        def arguments(start: int, end: int) -> tuple[int, list[int] | None]:
            return seed + start, None if only is None else [row - start for row in only if start <= row < end]

        self._each(_reset, arguments)

    def step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        batch = on_host(actions, self.action_space.dtype)
        rewards, groups = zip(*self._each(LocalEnvs.step, lambda start, end: (batch[start:end],)), strict=True)
        return np.concatenate(rewards), [
            ending._replace(row=start + ending.row)
            for (start, _), endings in zip(self._rows, groups, strict=True)
            for ending in endings
        ]

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [value for part in self._each(_call, lambda *_: (name, args, kwargs)) for value in part]

    def get_attr(self, name: str) -> list[Any]:
        return [value for part in self._each(LocalEnvs.get_attr, lambda *_: (name,)) for value in part]

    def set_attr(self, name: str, value: Any) -> None:
        self._each(LocalEnvs.set_attr, lambda *_: (name, value))

    def close(self) -> None:
        for pipe, _ in self._workers:
            with contextlib.suppress(OSError):
                pipe.send(None)
            pipe.close()
        for _, process in self._workers:
            process.join(_CLOSE_SECONDS)
            process.kill()
            process.join()
        self._workers = []

    def _each(self, function: Callable[..., Any], arguments: Callable[[int, int], tuple[Any, ...]]) -> list[Any]:
        """Run `function(envs, *arguments(start, end))` in every worker at once."""
        for (pipe, _), rows in zip(self._workers, self._rows, strict=True):
            with contextlib.suppress(ConnectionError):  # `_receive` reports the death
                pipe.send((function, arguments(*rows)))
        return self._receive()

    def _receive(self) -> list[Any]:
        replies = []
        for index, (pipe, process) in enumerate(self._workers):
            try:
                # An environment's own child process can hold the pipe open after the worker has died.
                while not pipe.poll(_POLL_SECONDS):
                    if not process.is_alive():
                        raise EOFError
                replies.append(pipe.recv())
            except (EOFError, ConnectionError):
                process.join(_CLOSE_SECONDS)
                raise RuntimeError(f"Worker {index} of {self.name} died with exit code {process.exitcode}.") from None
        for reply in replies:
            if isinstance(reply, _Failure):
                raise reply.error
        return replies


class _Failure:
    """An exception in a form that always pickles."""

    def __init__(self, error: Exception) -> None:
        text = "A worker failed:\n" + "".join(traceback.format_exception(error))
        self.error = InputError(str(error)) if isinstance(error, InputError) else RuntimeError(text)


def _serve(pipe: Connection, parents_end: Connection, make: Any, num_envs: int) -> None:
    parents_end.close()  # so that the parent's death ends `recv`
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # the parent still ends us, and we may have children
    torch.set_num_threads(1)
    try:
        envs = make.fn(num_envs)
    except Exception as error:
        pipe.send(_Failure(error))
        return
    with contextlib.closing(envs), contextlib.suppress(EOFError, ConnectionError):
        pipe.send((envs.observation_space, envs.action_space, envs.time_limit))
        while request := pipe.recv():
            function, arguments = request
            try:
                pipe.send(function(envs, *arguments))
            except Exception as error:
                pipe.send(_Failure(error))


def _start(envs: LocalEnvs, seed: int, dtype: torch.dtype) -> str | None:
    envs.dtype = dtype
    _reset(envs, seed, None)
    return envs.mask_source


def _reset(envs: LocalEnvs, seed: int, only: Sequence[int] | None) -> None:
    seed_globals(seed)  # forked workers would otherwise draw the same numbers
    envs.reset(seed, only)


def _call(envs: LocalEnvs, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return envs.call(name, *args, **kwargs)
