"""A process that steps some of Gymnasium's own environments for a run, and the connection to it.

This file is also that process's script. It imports neither PyTorch nor this package, so it starts in a third of a
second and takes 40 MB. It checks nothing: on any error it ends, and the run takes the step itself.
"""

import os
import pickle
import select
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

SPIN_SECONDS = 5e-4
"""Waking a process takes as long as several cheap steps, so each side stays awake for this long."""

type End = tuple[int, bool, bytes, dict[str, Any], Any]
"""An episode's row, `terminated`, last observation and last info, and the state of `np_random` before the reset."""


class Line:
    """A connection whose `receive` returns within microseconds of a message that comes soon."""

    def __init__(self, connection: Connection) -> None:
        self.send, self.close, self._receive = connection.send_bytes, connection.close, connection.recv_bytes
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def has_message(self) -> bool:
        return bool(self._poller.poll(0))

    def receive(self) -> bytes:
        poll, until = self._poller.poll, time.perf_counter() + SPIN_SECONDS
        while not poll(0) and time.perf_counter() < until:
            os.sched_yield()
        return self._receive()


def _catch_up(env: Any, origin: Any, actions: NDArray[Any]) -> Any:
    """Play an episode as far as the run has. `origin` is its seed, or the state of `np_random` before it."""
    if not isinstance(origin, int):
        env.unwrapped.np_random.bit_generator.state = origin
    observation = env.reset(seed=origin if isinstance(origin, int) else None)[0]
    for action in actions:
        observation = env.step(action)[0]
    return observation


def _step(envs: Sequence[Any], actions: NDArray[Any], seen: NDArray[Any], rewards: NDArray[Any]) -> list[End]:
    ends = []
    for row, env in enumerate(envs):
        seen[row], rewards[row], terminated, truncated, info = env.step(actions[row])
        if terminated or truncated:
            ends.append((row, bool(terminated), seen[row].tobytes(), info, env.unwrapped.np_random.bit_generator.state))
            seen[row] = env.reset()[0]
    return ends


def _serve(line: Line) -> None:
    """Messages: the environments; their episodes so far with what they show; then the actions of each step."""
    import gymnasium  # noqa: F401  The run waits for the first reply without blocking, so slow work comes before it.

    line.send(b"")
    envs = pickle.loads(line.receive())
    line.send(b"")
    episodes, seen = pickle.loads(line.receive())
    reached = [_catch_up(env, *episode) for env, episode in zip(envs, episodes, strict=True)]
    if not np.array_equal(np.array(reached, seen.dtype), seen):
        return
    space, rewards = envs[0].action_space, np.zeros(len(envs))
    while True:
        actions = np.frombuffer(bytearray(line.receive()), space.dtype).reshape(len(envs), *space.shape)
        ends = _step(envs, actions, seen, rewards)
        line.send(b"".join((rewards, seen, pickle.dumps(ends) if ends else b"")))


if __name__ == "__main__":
    _serve(Line(Connection(int(sys.argv[1]))))
