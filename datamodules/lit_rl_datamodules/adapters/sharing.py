"""Gymnasium's own environments, some of which are lent to idle cores while that makes a step faster.

Lending changes no result, so a clock may decide on it. An environment moves to a helper, and back, by playing its
episode again from the journal. All come back as soon as a user's code asks for one.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from inspect import isfunction
from multiprocessing import Pipe
from multiprocessing.util import register_after_fork
from typing import Any, Generic

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from numpy.typing import NDArray

from lit_rl_datamodules.adapters import helper, restoring
from lit_rl_datamodules.adapters.base import Ending
from lit_rl_datamodules.adapters.journal import MAX_STEPS
from lit_rl_datamodules.adapters.layers import layers
from lit_rl_datamodules.adapters.local import LocalEnvs
from lit_rl_datamodules.spaces import is_float
from lit_rl_datamodules.spaces.conversion import numeric
from lit_rl_datamodules.support.arrays import Array, on_host
from lit_rl_datamodules.support.cores import confine

FIRST_SECONDS, WINDOW_SECONDS = 0.05, 1.0
"""How long steps are timed before helpers start, and then between two judgements of them."""
MIN_SHARE_SECONDS = 1e-4
"""Sending a share of a step takes up to half of this, so a smaller one gains little."""
MAX_HELPERS, MAX_SHARE = 7, 0.95
"""Helpers stay while a step takes at most this share of what it took without them."""


def can_lend(env: gym.Env[Any, Any]) -> bool:
    """Whether a copy in another process is known to do exactly the same, and to keep nothing but its episode."""
    for layer in layers(env):
        if not _is_unpatched(type(layer)) or isinstance(layer, wrappers.RecordEpisodeStatistics | wrappers.ClipReward):
            return False
    is_plain = isinstance(env.observation_space, gym.spaces.Box) and is_float(env.observation_space)
    return is_plain and env.render_mode is None and not restoring.not_replayable(env) and os.name == "posix"


def _is_unpatched(cls: type) -> bool:
    """Whether each function in a class, its parents and their modules comes from Gymnasium or its libraries."""
    kinds = [kind for kind in cls.__mro__ if kind not in (object, Generic)]
    tables = [*map(vars, kinds), *(vars(sys.modules[kind.__module__]) for kind in kinds)]
    # `functools.wraps` copies a function's name and module, but not its globals.
    homes = {each.__globals__.get("__name__", "") for table in tables for each in table.values() if isfunction(each)}
    return all(home.partition(".")[0] in ("gymnasium", "numpy", *sys.stdlib_module_names) for home in homes)


class _Helper:
    """The process that steps the share `index` of `count` equal shares of `num_envs` rows."""

    def __init__(self, index: int, count: int, num_envs: int) -> None:
        rows = range(index * num_envs // count, (index + 1) * num_envs // count)
        self.rows, self.part, self.has_envs = rows, slice(rows.start, rows.stop), False
        ours, theirs = Pipe()
        register_after_fork(ours, type(ours).close)  # so that the run's death ends the helper
        command, null = [sys.executable, "-P", helper.__file__, str(theirs.fileno())], subprocess.DEVNULL
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"}
        with theirs:
            options: dict[str, Any] = {"pass_fds": [theirs.fileno()], "start_new_session": True, "env": variables}
            self._process = subprocess.Popen(command, stdin=null, stdout=null, stderr=null, **options)
        confine(self._process.pid, index, count)
        self.line = helper.Line(ours)

    def is_ready(self, envs: Sequence[gym.Env[Any, Any]]) -> bool:
        """Whether it has made its copies of `envs`. This does not wait for it."""
        if not self.has_envs and self.line.has_message():
            self.line.receive()
            self.line.send(cloudpickle.dumps(envs[self.part]))
            self.has_envs = True
        return self.has_envs and self.line.has_message()

    def ask(self, actions: NDArray[Any]) -> None:
        """Start a step, given the actions of all rows."""
        with suppress(OSError):  # The lack of an answer shows it.
            self.line.send(actions[self.part].tobytes())

    def answer(self, rewards: NDArray[np.float64], seen: NDArray[Any]) -> list[helper.End] | None:
        """Write its rows of that step's results. None if the process has ended."""
        try:
            reply = self.line.receive()
        except EOFError, OSError:
            return None
        own_rewards, own = rewards[self.part], seen[self.part]
        own_rewards[:] = np.frombuffer(reply, own_rewards.dtype, own_rewards.size)
        own[:] = np.ndarray(own.shape, own.dtype, reply, own_rewards.nbytes)
        rest = reply[own_rewards.nbytes + own.nbytes :]
        ends: list[helper.End] = pickle.loads(rest) if rest else []
        return ends

    def close(self) -> None:
        self.line.close()
        self._process.kill()
        self._process.wait()


class SharedEnvs(LocalEnvs):
    """Gives the results and the checkpoints of a `LocalEnvs`. Each of `envs` must pass `can_lend`.

    Args:
        name: What errors call the environment.
        envs: Instances that no other code holds.
        cores: How many processes may step them, this one included.
    """

    def __init__(self, name: str, envs: Sequence[gym.Env[Any, Any]], cores: int) -> None:
        super().__init__(name, envs)
        self._most_processes = min(cores, len(envs), 1 + MAX_HELPERS)
        self._has_ended = self._most_processes == 1 or not 0 < (self.time_limit or 0) <= MAX_STEPS
        """Whether nothing more is lent."""
        self._helpers: list[_Helper] = []
        self.lent = range(0)
        """The rows that helpers step. Their environments here are out of date."""
        self._seconds, self._steps = 0.0, 0
        self._seconds_alone = 0.0
        """What a step took without helpers, or 0 before that has been timed."""

    def _step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        if self._has_ended or not self._journal or self.mask_source:
            return super()._step(actions)
        if not self.lent and self._helpers:
            self._lend_if_ready()
        started = time.perf_counter()
        result = self._step_together(actions) if self.lent else super()._step(actions)
        self._seconds, self._steps = self._seconds + time.perf_counter() - started, self._steps + 1
        if self._seconds > (WINDOW_SECONDS if self._seconds_alone else FIRST_SECONDS):
            self._judge(self._seconds / self._steps)
        return result

    def _judge(self, step_seconds: float) -> None:
        self._seconds, self._steps = 0.0, 0
        if not self.lent:
            self._seconds_alone = step_seconds
            count = min(self._most_processes, int(step_seconds / MIN_SHARE_SECONDS))
            if count > 1 and not self._helpers:
                self._start_helpers(count)
        elif step_seconds > MAX_SHARE * self._seconds_alone:  # The other cores have work of their own.
            self._end_lending()

    def _start_helpers(self, processes: int) -> None:
        try:
            self._helpers.extend(_Helper(index, processes, self.num_envs) for index in range(1, processes))
        except OSError:
            self._end_lending()

    def _lend_if_ready(self) -> None:
        assert self._journal
        try:
            if not all(each.is_ready(self._envs) for each in self._helpers):
                return
            for each in self._helpers:
                each.line.receive()
                each.line.send(pickle.dumps((self._journal.so_far(each.rows), self._arrays[0][each.part])))
        except EOFError, OSError, TypeError, pickle.PicklingError:
            self._end_lending()
        else:
            self.lent = range(self._helpers[0].rows.start, self.num_envs)
            self._seconds, self._steps = 0.0, 0

    def _step_together(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        assert self._journal
        batch, seen = on_host(actions, self.action_space.dtype), self._arrays[0]
        rewards, endings = np.zeros(self.num_envs), list[Ending]()
        self._journal.note_step(batch)
        for each in self._helpers:
            each.ask(batch)
        self._step_rows(range(self.lent.start), batch, rewards, endings)
        failed = False
        for each in self._helpers:
            if (ends := each.answer(rewards, seen)) is None:
                self._journal.catch_up(each.rows, steps_ago=1)
                self._step_rows(each.rows, batch, rewards, endings)
                failed = True
            for index, terminated, final, info, origin in ends or ():
                self._journal.note_origin(each.rows[index], origin)
                last = np.ndarray(seen.shape[1:], seen.dtype, bytearray(final))
                endings.append(Ending(each.rows[index], terminated, [last], numeric(info)))
        if failed:
            self._end_lending()
        return rewards, endings

    def _end_lending(self) -> None:
        if self._journal:
            self._journal.catch_up(self.lent)
        self._has_ended = True
        self._dismiss()

    def _dismiss(self) -> None:
        helpers, self._helpers, self.lent = self._helpers, [], range(0)
        for each in helpers:
            each.close()

    def _reset(self, seed: int) -> None:
        self._dismiss()
        super()._reset(seed)

    @property
    def envs(self) -> Sequence[gym.Env[Any, Any]]:
        self._end_lending()
        return super().envs

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        self._end_lending()
        return super().call(name, *args, **kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        self._end_lending()
        super().set_attr(name, value)

    def state(self) -> list[Any]:
        states = super().state()
        for row in self.lent:
            assert self._journal
            states[row]["own"]["clocks"] = [self._journal.age(row) for _ in states[row]["own"]["clocks"]]
        return states

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        self._dismiss()
        return super().restore(states, episodes)

    def close(self) -> None:
        self._dismiss()
        super().close()
