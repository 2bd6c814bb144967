"""Environments in worker processes. Each worker owns several and writes into shared memory."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from multiprocessing.util import Finalize
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lit_rl_datamodules.adapters.base import Ending, Envs, seed_globals
from lit_rl_datamodules.adapters.local import LocalEnvs
from lit_rl_datamodules.adapters.processes import Processes
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces.conversion import BadValue
from lit_rl_datamodules.support.arrays import Array
from lit_rl_datamodules.support.packing import global_generators, set_global_generators


class WorkerEnvs(Envs):
    """Gives the same results as one `LocalEnvs` with all the environments.

    Args:
        name: What errors call the environment.
        make: Builds the environments of the given rows. It is called in the workers.
        num_envs: The number over all workers.
        num_workers: The number of processes, at most `num_envs`.
    """

    def __init__(self, name: str, make: Callable[[range], LocalEnvs], num_envs: int, num_workers: int) -> None:
        self._rows = list(pairwise(index * num_envs // num_workers for index in range(num_workers + 1)))
        self._processes = Processes(name, [partial(make, range(*rows)) for rows in self._rows])
        # This also runs as the interpreter exits, which would otherwise wait for workers that ignore its SIGTERM.
        self._close = Finalize(self, self._processes.close, exitpriority=0)
        try:
            self.seats, self.team, self.pauses_after_end = self._ask(attrgetter("seats", "team", "pauses_after_end"))[0]
            self._rows = [(start * self.seats, end * self.seats) for start, end in self._rows]
            super().__init__(name, num_envs * self.seats, *self._ask(attrgetter("observation_space", "action_space")))
            self._take_facts(self._ask(attrgetter("time_limit", "normalizer")))
            self.harmless = all(self._ask(attrgetter("harmless")))
        except BaseException:
            self.close()
            raise

    def _reset(self, seed: int) -> None:
        def arguments(start: int, end: int) -> tuple[Any, ...]:
            playing = sorted({(row - start) // self.seats for row in self.live if start <= row < end})
            return start, seed + start // self.seats, None if self.restarts else playing, self.dtype

        started = [reply for reply in self._each(_reset_part, arguments) if reply]
        self.ignores_seed = any(ignores for _, ignores in started)
        if self.team:
            self.idle = [row for part in self._each(_idle, lambda start, end: (start,)) for row in part]
            self.team.masked.update(*self._ask(attrgetter("team.masked")))
        if not self.seen:
            self.mask_source = started[0][0]
            if any(source != self.mask_source for source, _ in started):
                raise InputError(f"Only some copies of {self.name} give an action mask.")
            self._allocate(torch.device("cpu"))
            shared = [tensor.share_memory_() for tensor in self.seen]
            parts = [([tensor[start:end] for tensor in shared], self.mask_source) for start, end in self._rows]
            self._processes.each(_write_into, parts, shares=True)

    def _step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        batch = self.actions.batch(actions)
        replies = self._each(_step_part, lambda start, end: (start, batch[start:end]))
        rewards, groups, unscaled, idle = zip(*replies, strict=True)
        if self.pauses_after_end:
            still = {row for part in idle for row in part}
            self.idle = [row for row in self.idle if row in still]
        if any(part is not None for part in unscaled):
            parts = [own if part is None else part for own, part in zip(rewards, unscaled, strict=True)]
            self.unscaled = np.concatenate(parts)
        return np.concatenate(rewards), [ending for endings in groups for ending in endings]

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [result for part in self._ask(methodcaller("call", name, *args, **kwargs)) for result in part]

    def call_first(self, name: str, *args: Any) -> Any:
        return self._each(_call_first, lambda start, end: () if start else (name, *args))[0]

    def step_infos(self) -> Sequence[Mapping[str, Any]]:
        return [info for part in self._ask(methodcaller("step_infos")) for info in part]

    def get_attr(self, name: str) -> list[Any]:
        return [value for part in self._ask(methodcaller("get_attr", name)) for value in part]

    def has(self, name: str) -> bool:
        return bool(self._ask(methodcaller("has", name))[0])

    def set_attr(self, name: str, value: Any) -> None:
        self._ask(methodcaller("set_attr", name, value))

    def state(self) -> list[Any]:
        return [state for part in self._ask(_state) for state in part]

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        parts = self._each(_restore, lambda start, end: (start, states[start:end], episodes))
        return {row: total for part in parts for row, total in part.items()}

    def close(self) -> None:
        self._close()

    def _each(self, function: Callable[..., Any], arguments: Callable[[int, int], tuple[Any, ...]]) -> list[Any]:
        """Run `function(envs, *arguments(start, end))` in every worker at once."""
        return self._processes.each(function, [arguments(*rows) for rows in self._rows])

    def _ask(self, function: Callable[[LocalEnvs], Any]) -> list[Any]:
        """What `function(envs)` gives in each worker."""
        return self._processes.each(function, [()] * len(self._rows))


# What follows runs in the workers. `start` is the number of a worker's first row among all rows.


def _reset_part(envs: LocalEnvs, start: int, seed: int, only: Sequence[int] | None, dtype: torch.dtype) -> Any:
    envs.dtype = dtype
    seed_globals(seed)  # forked workers would otherwise draw the same numbers
    try:
        envs.reset(seed, only)
    except BadValue as error:
        raise error.at(start + error.row) from None
    return None if only == [] else (envs.mask_source, envs.ignores_seed)


def _step_part(envs: LocalEnvs, start: int, actions: NDArray[Any]) -> tuple[Any, ...]:
    try:
        rewards, endings = envs.step(actions)
    except BadValue as error:
        raise error.at(start + error.row) from None
    return rewards, [ending._replace(row=start + ending.row) for ending in endings], envs.unscaled, _idle(envs, start)


def _idle(envs: LocalEnvs, start: int) -> list[int]:
    return [start + row for row in envs.idle]


def _write_into(envs: LocalEnvs, *arguments: Any) -> None:
    envs.write_into(*arguments)


def _call_first(envs: LocalEnvs, *call: Any) -> Any:
    return envs.call_first(*call) if call else None


def _state(envs: LocalEnvs) -> list[Any]:
    first, *others = envs.state()
    return [first | {"globals": global_generators()}, *others]


def _restore(envs: LocalEnvs, start: int, states: Sequence[Any], episodes: bool) -> dict[int, float]:
    returns = envs.restore(states, episodes)
    if episodes and "globals" in states[0]:
        set_global_generators(states[0]["globals"])
    return {start + row: total for row, total in returns.items()}
