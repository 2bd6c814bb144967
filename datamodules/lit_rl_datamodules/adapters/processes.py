"""Processes that each hold one object and run functions on it, and that never outlive the run."""

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import register_after_fork
from types import FunctionType, ModuleType
from typing import Any, ForwardRef

import cloudpickle
import gymnasium as gym
import torch
from torch import multiprocessing

from lit_rl_datamodules.adapters import reaper
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces.conversion import BadValue
from lit_rl_datamodules.support.cores import confine

_SENT_AS_THEY_ARE = (InputError, NotRestored, BadValue)
"""The errors that the parent handles by their type. Any other arrives as a `RuntimeError` with its traceback."""
_POLL_SECONDS = 0.2
_CLOSE_SECONDS = 3.0
"""How long workers that are not busy get to close their environments."""


class Processes:
    """One process for each of `makers`, which builds the object that it holds and finally closes.

    Args:
        name: What errors call the objects.
        makers: Functions without arguments. They need not be importable.
    """

    def __init__(self, name: str, makers: Sequence[Callable[[], Any]]) -> None:
        self._name = name
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []
        self._reaper: subprocess.Popen[bytes] | None = None
        """A process that ends the workers if this one is killed."""
        self._busy = True
        """Whether a reply is outstanding, so that a worker may hang."""
        # A forked process starts at once and knows all that the script has defined, but only Linux forks safely.
        forks = sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"
        self._dumps = pickle.dumps if forks else _with_code
        try:
            for make in makers:
                self._start(make if forks else _portable(name, make), forks)
            pids = [os.getpid(), *(process.pid for process in self._processes)]
            for index, process in enumerate(self._processes):
                confine(process.pid or 0, index, len(makers))
            command, null = [sys.executable, "-P", reaper.__file__, *map(str, pids)], subprocess.DEVNULL
            self._reaper = subprocess.Popen(command, stdin=null, stdout=null, stderr=null, start_new_session=True)
            self._receive()
        except BaseException:
            self.close()
            raise

    def _start(self, make: Callable[[], Any], forks: bool) -> None:
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        ours, theirs = context.Pipe()
        register_after_fork(ours, type(ours).close)  # so that the parent's death ends every worker's `recv`
        process = context.Process(target=_serve, args=(theirs, make, self._dumps), daemon=True)
        with warnings.catch_warnings(), contextlib.nullcontext() if forks else _without_script():
            # Forking beside threads is safe here, since those of PyTorch and loggers hold no lock that a worker takes.
            warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
            process.start()
        theirs.close()
        self._pipes.append(ours)
        self._processes.append(process)

    def each(self, function: Callable[..., Any], arguments: Sequence[Any], shares: bool = False) -> list[Any]:
        """Run `function(held, *arguments[index])` in all at once. Tensors are copied, unless it `shares` them."""
        dumps = ForkingPickler.dumps if shares else self._dumps
        requests = [dumps((function, own)) for own in arguments]
        self._busy = True
        for pipe, request in zip(self._pipes, requests, strict=True):
            with contextlib.suppress(ConnectionError):  # `_receive` reports the death
                pipe.send_bytes(request)
        return self._receive()

    def _receive(self) -> list[Any]:
        replies = []
        for index, (pipe, process) in enumerate(zip(self._pipes, self._processes, strict=True)):
            try:
                # An environment's own child process can hold the pipe open after the worker has died.
                while not pipe.poll(_POLL_SECONDS):
                    if not process.is_alive():
                        raise EOFError
                replies.append(pipe.recv())
            except EOFError, ConnectionError:
                process.join(reaper.HUNG_SECONDS)
                raise RuntimeError(f"Worker {index} of {self._name} died with exit code {process.exitcode}.") from None
        self._busy = False
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def close(self) -> None:
        everyone = reaper.families(process.pid for process in self._processes if process.pid and process.is_alive())
        for pipe in self._pipes:
            pipe.close()
        reaper.end(everyone, reaper.HUNG_SECONDS if self._busy else _CLOSE_SECONDS)
        for process in self._processes:
            process.join()
        if self._reaper:
            self._reaper.kill()
            self._reaper.wait()


@contextlib.contextmanager
def _without_script() -> Iterator[None]:
    """Hide the user's script, which a new interpreter would run again, with any `fit` that has no guard."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Copes with annotations that use a name imported only for type checkers."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ForwardRef):  # pickled whole, it would bring along all the script's variables
            return ForwardRef, (obj.__forward_arg__,)
        try:
            return super().reducer_override(obj)
        except NameError:  # cloudpickle evaluates a function's annotations
            if not isinstance(obj, FunctionType):
                raise
        bare = FunctionType(obj.__code__, obj.__globals__, obj.__name__, obj.__defaults__, obj.__closure__)
        bare.__kwdefaults__, bare.__dict__ = obj.__kwdefaults__, obj.__dict__
        return super().reducer_override(bare)


def _with_code(value: Any) -> bytes:
    """Pickle `value` together with the classes and functions that a new interpreter could not import."""
    _CodePickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _portable(name: str, make: Callable[[], Any]) -> Callable[[], Any]:
    """For a new interpreter: `make`, with the script's own classes and the ids that it has registered."""
    specs = {}
    for env_id, spec in gym.registry.items():
        with contextlib.suppress(TypeError, pickle.PicklingError):  # the worker probably does not need this id
            specs[env_id] = _with_code(spec)
    try:
        return partial(_make_from, _with_code(make), specs)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"{name} cannot be sent to a worker: {error}. Define it in a module of its own.") from error


def _make_from(pickled: bytes, specs: dict[str, bytes]) -> Any:
    make = pickle.loads(pickled)  # this may import modules, which register their own ids
    gym.registry.update({env_id: pickle.loads(spec) for env_id, spec in specs.items() if env_id not in gym.registry})
    return make()


def _sendable(error: Exception) -> Exception:
    """The error in a form that always pickles."""
    text = "A worker failed:\n" + "".join(traceback.format_exception(error))
    return error if type(error) in _SENT_AS_THEY_ARE else RuntimeError(text)


def _serve(pipe: Connection, make: Callable[[], Any], dumps: Callable[[Any], bytes]) -> None:
    # A signal to the whole job must leave the parent time to save. The handler does nothing in place of ignoring the
    # signal, because the environment's own child processes would inherit that.
    for name in {"SIGINT", "SIGTERM", "SIGUSR1"} & set(signal.Signals.__members__):
        signal.signal(signal.Signals[name], lambda *_: None)
    multiprocessing.current_process().daemon = False  # a daemon may not have children; the parent still ends us
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            held = make()
        except Exception as error:
            pipe.send(_sendable(error))
            return
        with contextlib.closing(held):
            pipe.send(None)
            while True:
                request = pipe.recv_bytes()
                try:
                    function, arguments = pickle.loads(request)
                    reply = dumps(function(held, *arguments))
                except Exception as error:
                    reply = dumps(_sendable(error))
                pipe.send_bytes(reply)
