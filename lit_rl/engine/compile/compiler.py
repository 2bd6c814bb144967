"""Decides whether a run is compiled, compiles its functions, and falls back to running them eagerly."""

import hashlib
import inspect
import math
import os
import shutil
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from threading import Thread
from typing import Any, Literal

import torch
from lightning.pytorch.utilities import rank_zero_info

from lit_rl.engine.compile import generated, inductor, kernels
from lit_rl.engine.compile.inductor import Graph
from lit_rl.engine.compile.planned import Planned
from lit_rl.engine.compile.shortcut import Shortcut
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import tree_map
from lit_rl_datamodules.tasks.base import stored

CompileChoice = bool | Literal["auto"]

BREAK_EVEN_UPDATES = 14_000
"""A cold compilation takes about 14 s, and saves about 1 ms on the smallest update."""

SHARED_BREAK_EVEN = 3_000
"""Where runs share their graphs, most only trace them, which takes an eighth as long."""
_break_even: ContextVar[int] = ContextVar("break_even")

_VERSION = hashlib.sha256((inspect.getsource(kernels) + inspect.getsource(stored)).encode()).hexdigest()
"""Joins the keys of PyTorch's caches, which cannot see that this code decides what a graph compiles to."""


def planned_work(updates: float, layer_outputs: int, task_steps: float) -> float:
    """What compiling would save in a run, as a multiple of what it saves on the smallest update.

    Args:
        updates: The optimiser steps of one rank.
        layer_outputs: The rows of a minibatch times the networks' units. Each saves 3 ns more in an update.
        task_steps: How often one rank steps its batch of a tensor task. Each saves a fifth of an update.
    """
    return updates * (1 + 3e-6 * layer_outputs) + 0.2 * task_steps


@contextmanager
def among_like_runs() -> Iterator[None]:
    """Let `"auto"` count on other runs with the same networks, which take the generated code from the cache."""
    with _break_even.set(SHARED_BREAK_EVEN):
        yield


class Compiler:
    """Compiles functions, or runs them as they are.

    Compiled code rounds differently, so `"auto"` goes by the planned work and never by a clock: one seed then gives
    one result.

    Args:
        choice: The algorithm's `compile`.
        work: The run's `planned_work`.
        device: Where the functions run.
        subject: What messages call them.
    """

    backend = "inductor"

    def __init__(self, choice: CompileChoice, work: float, device: torch.device, subject: str = "updates") -> None:
        self._insists, self._device, self._subject = choice is True, device, subject
        self.active = self._insists or (choice == "auto" and work >= _break_even.get(BREAK_EVEN_UPDATES))
        self._shortcuts: list[Shortcut] = []
        self._trusted = False
        self._releases: list[Callable[[], None]] = []
        weakref.finalize(self, _call_each, self._releases)
        needed = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
        if self.active and self.backend == "inductor" and device.type == "cpu" and not shutil.which(needed):
            self._fail(f"the C++ compiler {needed} was not found")

    def for_steps(self) -> Compiler:
        """A second compiler for a task's steps, so that the updates stay compiled if the steps do not trace."""
        return Compiler("auto", math.inf if self.active else 0, self._device, "task's steps")

    def give_up(self, reason: str) -> None:
        """Run eagerly from now on."""
        if self.active:
            rank_zero_info(f"The {self._subject} run without compilation, because {reason}.")
        self.active = False

    def recheck(self, trusted: bool | None = None) -> None:
        """Make PyTorch check, at the next call of each function, that its graph still fits what the function reads.

        Args:
            trusted: Whether none of that can change before the next `recheck`, so that later calls need no check.
                None keeps the last answer.
        """
        self._trusted = self._trusted if trusted is None else trusted
        for shortcut in self._shortcuts:
            shortcut.forget(self._trusted)

    def wrap[T](self, method: Callable[..., T], differentiable: bool = False) -> Callable[..., T]:
        """A function that runs the bound `method`, compiled on its first call while this is `active`.

        A backward pass can go through the results of a `differentiable` one. It does not become a CUDA graph, whose
        next run would overwrite the tensors that the backward pass needs.
        """
        attempt = self.attempt(method, differentiable)
        return lambda *inputs: method(*inputs) if (result := attempt(*inputs)) is None else result

    def attempt(
        self, method: Callable[..., Any], differentiable: bool = False, pure: bool = False
    ) -> Callable[..., Any]:
        """Like `wrap`, except that the function returns None where it would run eagerly.

        A method that must be `pure` does not compile if it changes a Python object.
        """
        compiled: Callable[..., Any] | None = None

        def run(*inputs: Any) -> Any:
            nonlocal compiled
            if not self.active:
                return None
            if compiled is None:
                if not self._shortcuts:
                    rank_zero_info(f"Compiling the {self._subject}. This may take a minute, and later runs reuse them.")
                compiled = self._compile(method, self._device.type == "cuda" and not differentiable, pure)
            try:
                return compiled(*inputs)
            except inductor.recompile_limit_error() as error:
                self._fail("a Python value that they read keeps changing (make it a schedule or a tensor)", error)
            except inductor.compile_error() as error:
                lines = [line.strip() for line in str(error).splitlines() if line.strip() and "TORCH_LOGS" not in line]
                cause = next((line for line in lines if not line.endswith(":")), type(error).__name__)
                self._fail(f"they do not compile ({cause[:200]})", error)
            return None

        return run

    def _compile(self, method: Any, cuda_graph: bool, pure: bool) -> Callable[..., Any]:
        # PyTorch allows eight variants of a code object in a process. With its own copy, each model has eight.
        # `isolate_recompiles` would still count all models' variants against one limit of 256.
        function = types.FunctionType(method.__code__.replace(), method.__globals__)
        # PyTorch never frees `backend`, which must therefore not refer to `self`.
        build: Callable[..., Graph] = partial(_build, self.backend, {}, {})
        if self.backend == "inductor" and self._device.type == "cpu":
            build = partial(_build_for_cpu, _preparation(), self._releases)
        elif cuda_graph:
            build = partial(_build, self.backend, {"triton.cudagraphs": True}, {})

        def compile(watch: Callable[..., Any]) -> Callable[..., Any]:
            def backend(graph: torch.fx.GraphModule, examples: list[Any]) -> Any:
                return watch(build(graph, examples))

            compiled = torch.compile(function, fullgraph=True, dynamic=False, backend=backend)
            return types.MethodType(inductor.tracing(compiled, pure), method.__self__)

        self._shortcuts.append(shortcut := Shortcut(compile))
        shortcut.forget(self._trusted)
        return partial(_replay_graph, shortcut) if cuda_graph else shortcut

    def _fail(self, reason: str, cause: Exception | None = None) -> None:
        if self._insists:
            raise InputError(f"`compile` is True, but {reason}. Use 'auto' or False.") from cause
        self.give_up(reason)


_preparation = cache(inductor.prepare_in_background)


def _build(backend: str, options: Any, forms: Any, graph: torch.fx.GraphModule, examples: list[Any]) -> Graph:
    return inductor.compile_graph(backend, graph, examples, options, forms, _VERSION)


def _build_for_cpu(preparation: Thread, releases: list[Any], graph: torch.fx.GraphModule, examples: list[Any]) -> Graph:
    def load(name: str, path: str) -> types.ModuleType:
        preparation.join()
        return generated.load(name, path)

    options = {"pattern_matcher": False}  # It would turn the forms back into Inductor's own.
    with inductor.loading_with(load):
        planned = Planned(_build("inductor", options, kernels.FORMS, graph, examples))
    releases.append(planned.release)
    return planned


def _call_each(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()


def _replay_graph(compiled: Callable[..., Any], *inputs: Any) -> Any:
    """Call a CUDA graph. Its next run overwrites its outputs, so they are copied."""
    torch.compiler.cudagraph_mark_step_begin()
    return tree_map(torch.clone, compiled(*inputs))
