"""A record of the episodes in progress, from which they can be played again."""

import contextlib
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules.adapters.layers import seed_generators
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.spaces.conversion import as_reward
from lit_rl_datamodules.spaces.mixed import HostActions
from lit_rl_datamodules.support.packing import pack, unpack

MAX_STEPS = 100_000
"""A longer episode is not replayed."""
_TRIM_EVERY = 256


class Journal:
    """For each environment, how its episode began, and the actions and changes of attributes since."""

    def __init__(self, envs: Sequence[gym.Env[Any, Any]]) -> None:
        form = self._form = HostActions(envs[0].action_space)
        self._envs, self._shape, self._dtype = envs, (len(envs), *form.shape), form.dtype
        self._tick = 0
        """How many steps the batch of environments has taken."""
        self._actions: list[bytes] = []
        """All environments' actions at each of the latest ticks."""
        self._starts: list[tuple[int, Any]] = [(0, None)] * len(envs)
        """The tick of each episode's reset, and its seed or the state of `np_random` before it."""
        self._changes: list[list[tuple[int, str, Any]]] = [[] for _ in envs]
        """For each episode, the steps at which an attribute was set, its name, and its packed value until then."""

    def note_reset(self, row: int, seed: int | None = None) -> None:
        """Record how an episode begins. Call this before the reset."""
        self.note_origin(row, self._envs[row].unwrapped.np_random.bit_generator.state if seed is None else seed)

    def note_origin(self, row: int, origin: Any) -> None:
        """Record that an episode begins, from this seed or state of `np_random`."""
        self._starts[row], self._changes[row] = (self._tick, origin), []

    def note_step(self, actions: NDArray[Any]) -> None:
        self._actions.append(actions.tobytes())
        self._tick += 1
        if self._tick % _TRIM_EVERY == 0:
            oldest = min(start for start, _ in [*self._starts, (self._tick, None)] if self._tick - start <= MAX_STEPS)
            del self._actions[: max(0, len(self._actions) - (self._tick - oldest))]

    def note_change(self, name: str) -> None:
        """Record an attribute's old values. Call this before it is set."""
        for env, (start, _), changes in zip(self._envs, self._starts, self._changes, strict=True):
            # A value that cannot be packed is left out. The replay then gives other results, and is refused for that.
            with contextlib.suppress(TypeError):
                if self._tick - start <= MAX_STEPS:
                    changes.append((self._tick - start, name, pack(env.get_wrapper_attr(name))))

    def episodes(self) -> list[dict[str, Any] | None]:
        """For each environment, what `replay` needs, or None if its episode is too long."""
        table = self._table()
        return [self._episode(row, table[:, row]) for row in range(len(self._envs))]

    def age(self, row: int) -> int:
        """The steps of a row's episode so far."""
        return self._tick - self._starts[row][0]

    def so_far(self, rows: Sequence[int]) -> list[tuple[Any, NDArray[Any]]]:
        """The origin and the actions of each row's episode, none of which may be too long."""
        table = self._table()
        return [(self._starts[row][1], table[len(table) - self.age(row) :, row].copy()) for row in rows]

    def catch_up(self, rows: Sequence[int], steps_ago: int = 0) -> None:
        """Bring environments to where they would be had they taken their rows' steps, up to `steps_ago`."""
        for row, (origin, actions) in zip(rows, self.so_far(rows), strict=True):
            _play(self._envs[row], origin, self._form.members(actions[: len(actions) - steps_ago]), self._changes[row])

    def _table(self) -> NDArray[Any]:
        return np.frombuffer(b"".join(self._actions), self._dtype).reshape(len(self._actions), *self._shape)

    def _episode(self, row: int, actions: NDArray[Any]) -> dict[str, Any] | None:
        start, origin = self._starts[row]
        first = len(actions) - (self._tick - start)
        if first < 0 or self._tick - start > MAX_STEPS:
            return None
        return {"origin": pack(origin), "actions": pack(actions[first:]), "changes": [*self._changes[row]]}

    def replay(self, episodes: Sequence[dict[str, Any]]) -> list[tuple[Any, dict[str, Any], float]]:
        """Play each episode again, and go on recording it. Return the last observations and infos, and the returns."""
        played = [unpack(episode["actions"]) for episode in episodes]
        self._tick = max(map(len, played))
        table = np.zeros((self._tick, *self._shape), self._dtype)
        results = []
        for row, (episode, actions) in enumerate(zip(episodes, played, strict=True)):
            start, origin = self._tick - len(actions), unpack(episode["origin"])
            table[start:, row] = actions
            self._starts[row], self._changes[row] = (start, origin), list(episode["changes"])
            results.append(_play(self._envs[row], origin, self._form.members(actions), episode["changes"]))
        self._actions = [actions.tobytes() for actions in table]
        return results


def _play(
    env: gym.Env[Any, Any], origin: Any, actions: Any, changes: Sequence[tuple[int, str, Any]]
) -> tuple[Any, dict[str, Any], float]:
    # Undo the changes, newest first, noting the value that each one set.
    redo: dict[int, dict[str, Any]] = {}
    latest = {name: env.get_wrapper_attr(name) for _, name, _ in changes}
    for step, name, before in reversed(changes):
        redo.setdefault(step, {}).setdefault(name, env.get_wrapper_attr(name))
        env.set_wrapper_attr(name, unpack(before))
    try:
        if isinstance(origin, int):
            seed_generators(env, origin)
        else:
            env.unwrapped.np_random.bit_generator.state = origin
        (observation, info), total = env.reset(seed=origin if isinstance(origin, int) else None), 0.0
        for step, action in enumerate(actions):
            for name, value in redo.get(step, {}).items():
                env.set_wrapper_attr(name, value)
            observation, reward, terminated, truncated, info = env.step(action)
            total += as_reward(reward)
            if terminated or truncated:
                raise NotRestored("playing them again gave other results")
    finally:
        for name, value in latest.items():
            env.set_wrapper_attr(name, value)
    return observation, info, total
