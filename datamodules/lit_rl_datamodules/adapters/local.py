"""Ordinary Gymnasium environments, stepped in turn in this process."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.base import MASK_METHOD, Array, Ending, Envs, numeric, on_host
from lit_rl_datamodules.adapters.journal import MAX_STEPS, Journal
from lit_rl_datamodules.adapters.restoring import NotRestored, load_own_state, not_replayable, not_saved, own_state
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.masks import MASK_KEY


class LocalEnvs(Envs):
    """Each environment resets within the step that ends its episode.

    Args:
        name: What errors call the environment.
        envs: Distinct instances with equal spaces.
        owned: Whether `close` closes them.
    """

    def __init__(self, name: str, envs: Sequence[gym.Env[Any, Any]], owned: bool = True) -> None:
        first = envs[0]
        super().__init__(name, len(envs), first.observation_space, first.action_space)
        for env in envs:
            if (env.observation_space, env.action_space) != (self.observation_space, self.action_space):
                raise InputError(f"The copies of {name} have different spaces.")
        self.envs, self._owned = envs, owned
        self.time_limit = first.spec.max_episode_steps if first.spec else None
        self._arrays: list[Array] = []
        self._running: list[int] = []
        self._restarts = True
        self._journal: Journal | None = None

    def reset(self, seed: int, only: Sequence[int] | None = None) -> None:
        self._restarts = only is None
        self._running = list(range(self.num_envs) if only is None else only)
        replays = only is None and not_saved(self.envs[0]) and not any(map(not_replayable, self.envs))
        self._journal = Journal(self.envs) if replays else None
        for row in self._running:
            env = self.envs[row]
            if self._journal:
                self._journal.note_reset(row, seed + row)
            takes = inspect.signature(env.unwrapped.reset).parameters
            result = env.reset(seed=seed + row) if takes else None
            self._check_reset(result)
            assert result is not None
            if not self.seen:
                self.mask_source = self._find_mask(result[1], env.has_wrapper_attr(MASK_METHOD))
                self._allocate(torch.device("cpu"))
                self.write_into(self.seen)
            self._write(row, *result)

    def write_into(self, seen: list[Tensor]) -> None:
        """Move `seen` to other memory."""
        for new, old in zip(seen, self.seen, strict=True):
            new.copy_(old)
        self.seen = seen
        self._arrays = [tensor.numpy() for tensor in seen]

    def step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        batch = on_host(actions, self.action_space.dtype)
        rewards, endings, envs = np.zeros(self.num_envs), [], self.envs
        # The commonest case, one array and no mask, is worth a short cut: it runs for every single step.
        direct = self._arrays[0] if len(self._arrays) == 1 and not self.leaves[0].path else None
        if journal := self._journal:
            journal.note_step(batch)
        try:
            for row in self._running:
                result = envs[row].step(batch[row])
                if len(result) != 5:
                    raise InputError(
                        f"{self.name}.step() returned {len(result)} values, as in old Gym. Gymnasium's "
                        "returns `(observation, reward, terminated, truncated, info)`."
                    )
                observation, reward, terminated, truncated, info = result
                rewards[row] = reward if isinstance(reward, float) else np.asarray(reward).item()
                if terminated or truncated:
                    self._write(row, observation, info, last=True)
                    final = [array[row, ...].copy() for array in self._arrays]
                    endings.append(Ending(row, bool(terminated), final, numeric(info)))
                    if journal:
                        journal.note_reset(row)
                    if self._restarts:
                        self._write(row, *self.envs[row].reset())
                elif direct is None or MASK_KEY in info:
                    self._write(row, observation, info)
                else:
                    direct[row] = observation
        except Exception as error:
            error.add_note(f"This happened while stepping {self.name}.")
            raise
        if endings and not self._restarts:
            ended = {ending.row for ending in endings}
            self._running = [row for row in self._running if row not in ended]
        return rewards, endings

    def _write(self, row: int, observation: Any, info: Mapping[str, Any], last: bool = False) -> None:
        for leaf, array in zip(self.leaves, self._arrays, strict=False):
            array[row] = leaf.of(observation) if leaf.path else observation
        if self.mask_source == "observation":
            self.masks.write(observation[MASK_KEY], self._arrays[-1][row])
        elif self.mask_source == "method":
            self.masks.write(self.envs[row].get_wrapper_attr(MASK_METHOD)(), self._arrays[-1][row])
        elif last and MASK_KEY not in info:
            if self.mask_source:
                self._arrays[-1][row] = True
        elif self.mask_source or (MASK_KEY in info and self.masks.width):
            self.masks.write(self._mask_from(info), self._arrays[-1][row])

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get_attr(name)]

    def get_attr(self, name: str) -> list[Any]:
        return [env.get_wrapper_attr(name) for env in self.envs]

    def set_attr(self, name: str, value: Any) -> None:
        if not all(env.has_wrapper_attr(name) for env in self.envs):
            raise AttributeError(f"{self.name} has no attribute {name!r}.")
        if self._journal:
            self._journal.note_change(name)
        for env in self.envs:
            env.set_wrapper_attr(name, value)

    def state(self) -> list[Any]:
        episodes = self._journal.episodes() if self._journal else [None] * self.num_envs
        return [{"own": own_state(env), "episode": episode} for env, episode in zip(self.envs, episodes, strict=True)]

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        def load() -> None:
            for env, state in zip(self.envs, states, strict=True):
                load_own_state(env, state["own"])

        load()
        if not episodes or not any(map(not_saved, self.envs)):
            return {}
        if self._journal is None:
            unsafe, unsaved = (next(filter(None, map(test, self.envs)), None) for test in (not_replayable, not_saved))
            raise NotRestored(f"{unsaved} has no `state_dict`, and {unsafe} is not known to be safe to replay")
        if not all(state["episode"] for state in states):
            raise NotRestored(f"one is longer than {MAX_STEPS:,} steps, or was not recorded")
        try:
            ends = self._journal.replay([state["episode"] for state in states])
        finally:
            load()  # the replay has moved on what some layers saved
        for row, (observation, info, _) in enumerate(ends):
            self._write(row, observation, info)
        return {row: total for row, (_, _, total) in enumerate(ends)}

    def close(self) -> None:
        if self._owned:
            for env in self.envs:
                env.close()
