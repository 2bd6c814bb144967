"""Environments in worker processes. Each worker owns several and writes into shared memory."""

import contextlib
import pickle
import signal
import traceback
from collections.abc import Callable, Sequence
from itertools import pairwise
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper
from numpy.typing import NDArray
from torch import multiprocessing

from lit_rl_datamodules.adapters.base import Array, Ending, Envs, on_host, seed_globals
from lit_rl_datamodules.adapters.local import LocalEnvs
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.packing import global_generators, set_global_generators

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
        # At the latest before the interpreter's exit, which would wait for workers that ignore its SIGTERM.
        self._close = Finalize(self, _close, (self._workers,), exitpriority=0)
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

    def state(self) -> list[Any]:
        return [state for part in self._each(_state, lambda *_: ()) for state in pickle.loads(part)]

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        parts = self._each(_restore, lambda start, end: (pickle.dumps(states[start:end]), episodes))
        return {
            start + row: total
            for (start, _), part in zip(self._rows, parts, strict=True)
            for row, total in part.items()
        }

    def close(self) -> None:
        self._close()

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
            except EOFError, ConnectionError:
                process.join(_CLOSE_SECONDS)
                raise RuntimeError(f"Worker {index} of {self.name} died with exit code {process.exitcode}.") from None
        for reply in replies:
            if isinstance(reply, _Failure):
                raise reply.error
        return replies


def _close(workers: list[tuple[Connection, multiprocessing.Process]]) -> None:
    for pipe, _ in workers:
        with contextlib.suppress(OSError):
            pipe.send(None)
        pipe.close()
    for _, process in workers:
        process.join(_CLOSE_SECONDS)
        process.kill()
        process.join()
    workers.clear()


class _Failure:
    """An exception in a form that always pickles."""

    def __init__(self, error: Exception) -> None:
        text = "A worker failed:\n" + "".join(traceback.format_exception(error))
        self.error = type(error)(str(error)) if type(error) in (InputError, NotRestored) else RuntimeError(text)


def _serve(pipe: Connection, parents_end: Connection, make: Any, num_envs: int) -> None:
    parents_end.close()  # so that the parent's death ends `recv`
    # A signal to the whole job must leave the parent time to finish its cycle. An ignored one would be inherited.
    for name in {"SIGINT", "SIGTERM", "SIGUSR1"} & set(signal.Signals.__members__):
        signal.signal(signal.Signals[name], lambda *_: None)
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


def _state(envs: LocalEnvs) -> bytes:
    """Pickled here, because a pipe would hand over each tensor as an open file."""
    first, *others = envs.state()
    return pickle.dumps([first | {"globals": global_generators()}, *others])


def _restore(envs: LocalEnvs, pickled: bytes, episodes: bool) -> dict[int, float]:
    states = pickle.loads(pickled)
    returns = envs.restore(states, episodes)
    if episodes and "globals" in states[0]:
        set_global_generators(states[0]["globals"])
    return returns
