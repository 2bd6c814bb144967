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
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize, register_after_fork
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
from lit_rl_datamodules.spaces.masks import BadMask

_SENT_AS_THEY_ARE = (InputError, NotRestored, BadValue, BadMask)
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
        self._name, self._children = name, _Children()
        # This also runs as the interpreter exits, which would otherwise wait for workers that ignore its SIGTERM.
        self.close = Finalize(self, self._children.close, exitpriority=0)
        # A forked process starts at once and knows all that the script has defined, but only Linux forks safely.
        forks = sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"
        self._dumps = pickle.dumps if forks else _with_code
        try:
            for make in makers:
                self._children.start(make if forks else _portable(name, make), forks)
            self._children.watch()
            self._receive()
        except BaseException:
            self.close()
            raise

    def each(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]], shares: bool = False) -> Any:
        """Run `function(held, *arguments[index])` in all at once. Tensors are copied, unless it `shares` them."""
        dumps = ForkingPickler.dumps if shares else self._dumps
        requests = [dumps((function, own)) for own in arguments]
        self._children.busy = True
        for pipe, request in zip(self._children.pipes, requests, strict=True):
            with contextlib.suppress(ConnectionError):  # `_receive` reports the death
                pipe.send_bytes(request)
        return self._receive()

    def _receive(self) -> list[Any]:
        replies = []
        for index, (pipe, process) in enumerate(zip(self._children.pipes, self._children.processes, strict=True)):
            try:
                # An environment's own child process can hold the pipe open after the worker has died.
                while not pipe.poll(_POLL_SECONDS):
                    if not process.is_alive():
                        raise EOFError
                replies.append(pipe.recv())
            except EOFError, ConnectionError:
                process.join(reaper.HUNG_SECONDS)
                raise RuntimeError(f"Worker {index} of {self._name} died with exit code {process.exitcode}.") from None
        self._children.busy = False
        for reply in replies:
            if isinstance(reply, _Failure):
                raise reply.error
        return replies


class _Children:
    """The processes and pipes to close. A finaliser that referred to `Processes` itself would keep that alive."""

    def __init__(self) -> None:
        self.pipes: list[Connection] = []
        self.processes: list[BaseProcess] = []
        self.busy = True
        """Whether a reply is outstanding, so that a worker may hang."""
        self._reaper: subprocess.Popen[bytes] | None = None

    def start(self, make: Callable[[], Any] | bytes, forks: bool) -> None:
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        ours, theirs = context.Pipe()
        register_after_fork(ours, type(ours).close)  # so that the parent's death ends every worker's `recv`
        process = context.Process(target=_serve, args=(theirs, make), daemon=True)
        with _forking() if forks else _without_script():
            process.start()
        theirs.close()
        self.pipes.append(ours)
        self.processes.append(process)

    def watch(self) -> None:
        """See to it that the workers end even if this process is killed."""
        pids = [os.getpid(), *(process.pid for process in self.processes)]
        command, null = [sys.executable, "-P", reaper.__file__, *map(str, pids)], subprocess.DEVNULL
        self._reaper = subprocess.Popen(command, stdin=null, stdout=null, stderr=null, start_new_session=True)

    def close(self) -> None:
        everyone = reaper.families(process.pid for process in self.processes if process.pid and process.is_alive())
        for pipe in self.pipes:
            pipe.close()
        reaper.end(everyone, reaper.HUNG_SECONDS if self.busy else _CLOSE_SECONDS)
        for process in self.processes:
            process.join()
        if self._reaper:
            self._reaper.kill()
            self._reaper.wait()


@contextlib.contextmanager
def _forking() -> Iterator[None]:
    """Hide the warning about forking beside threads. Those of PyTorch and loggers hold no lock that a worker takes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        yield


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


def _portable(name: str, make: Callable[[], Any]) -> bytes:
    """For a new interpreter: `make`, with the script's own classes and the ids that it has registered."""
    specs = {}
    for env_id, spec in gym.registry.items():
        with contextlib.suppress(TypeError, pickle.PicklingError):  # the worker probably does not need this id
            specs[env_id] = _with_code(spec)
    try:
        return pickle.dumps((_with_code(make), specs))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"{name} cannot be sent to a worker: {error}. Define it in a module of its own.") from error


def _load_portable(portable: bytes) -> Any:
    pickled, specs = pickle.loads(portable)
    make = pickle.loads(pickled)
    loaded = {env_id: pickle.loads(spec) for env_id, spec in specs.items() if env_id not in gym.registry}
    gym.registry.update(loaded)
    return make


class _Failure:
    """An exception in a form that always pickles."""

    def __init__(self, error: Exception) -> None:
        text = "A worker failed:\n" + "".join(traceback.format_exception(error))
        self.error = error if type(error) in _SENT_AS_THEY_ARE else RuntimeError(text)


def _serve(pipe: Connection, make: Callable[[], Any] | bytes) -> None:
    # A signal to the whole job must leave the parent time to save. The handler does nothing in place of ignoring the
    # signal, because the environment's own child processes would inherit that.
    for name in {"SIGINT", "SIGTERM", "SIGUSR1"} & set(signal.Signals.__members__):
        signal.signal(signal.Signals[name], lambda *_: None)
    multiprocessing.current_process().daemon = False  # a daemon may not have children; the parent still ends us
    torch.set_num_threads(1)
    dumps = _with_code if isinstance(make, bytes) else pickle.dumps
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            held = (_load_portable(make) if isinstance(make, bytes) else make)()
        except Exception as error:
            pipe.send(_Failure(error))
            return
        with contextlib.closing(held):
            pipe.send(None)
            while True:
                request = pipe.recv_bytes()
                try:
                    function, arguments = pickle.loads(request)
                    reply = dumps(function(held, *arguments))
                except Exception as error:
                    reply = dumps(_Failure(error))
                pipe.send_bytes(reply)
