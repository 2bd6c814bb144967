"""Any tensor task as an ordinary Gymnasium environment."""

import copy
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from lit_rl_datamodules.checks import InputError, choice
from lit_rl_datamodules.spaces import Leaf, categories, leaves, nest
from lit_rl_datamodules.spaces.conversion import as_flag, as_reward, numeric, storable
from lit_rl_datamodules.spaces.masks import MASK_KEY, MaskFormat
from lit_rl_datamodules.support.arrays import on_host
from lit_rl_datamodules.support.packing import pack, unpack
from lit_rl_datamodules.tasks.base import Batch, TensorTask, moved

ILLEGAL_REWARD = -1.0


class TaskEnv(gym.Env[Any, Any]):
    """One episode of `task` at a time. An action that the mask forbids changes nothing, and earns -1."""

    def __init__(self, task: TensorTask, render_mode: str | None = None) -> None:
        self.task, self.observation_space, self.action_space = task, task.observation_space, task.action_space
        self._training_task: TensorTask | None = None
        self._leaves, self._action_leaves = leaves(task.observation_space), leaves(task.action_space, kind="action")
        self._masked = MaskFormat(task.action_space).is_in(task.observation_space)
        self._instance: Batch = {}
        self._state: Batch = {}
        self._steps, self._ended = 0, True
        draws = type(task).render is not TensorTask.render
        self.metadata = {**self.metadata, "render_modes": ["rgb_array"] if draws else [], "render_fps": task.render_fps}
        if render_mode and not draws:
            raise cannot_render(task)
        self.render_mode = choice("render_mode", render_mode, None, "rgb_array")

    def play_held_out(self, held_out: bool) -> None:
        """Switch to the task's `held_out` data, or back."""
        task = self._training_task or self.task
        self.task, self._training_task = (task.held_out(), task) if held_out else (task, None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._instance = moved(self.task.generate(1, self.np_random), torch.device("cpu"), torch.float32)
        self._state, self._steps, self._ended = self.task.reset(self._instance), 0, False
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._ended:
            raise InputError("No episode is running. Call `reset`.")
        self._steps += 1
        truncated = self._steps == self.task.max_steps
        if not self._is_legal(action):
            return self._observe(), ILLEGAL_REWARD, False, truncated, {"illegal": True}
        dtypes = (torch.float32 if isinstance(leaf.space, spaces.Box) else torch.int64 for leaf in self._action_leaves)
        parts = zip(self._action_leaves, dtypes, strict=True)
        given = nest(self.action_space, (torch.tensor(np.asarray(leaf.of(action)), dtype=t)[None] for leaf, t in parts))
        self._state, reward, terminated = self.task.step(self._instance, self._state, given)
        self._ended = as_flag(terminated, "terminated")
        info = self.task.info(self._instance, self._state) if self._ended or truncated else {}
        return self._observe(), as_reward(reward), self._ended, truncated, numeric(info)

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if not self._state:
            raise InputError("There is nothing to draw yet. Call `reset`.")
        return on_host(self.task.render(self._instance, self._state), None)

    def _observe(self) -> Any:
        seen = self.task.observe(self._instance, self._state)
        arrays = [_member(leaf.of(seen)[0], leaf) for leaf in self._leaves]
        observation = nest(self.observation_space, arrays)
        self._mask = copy.deepcopy(observation[MASK_KEY]) if self._masked else None
        return observation

    def _is_legal(self, action: Any) -> bool:
        if self._mask is None:
            return True
        sizes, starts = map(np.array, categories(self.action_space))
        discrete = [np.ravel(leaf.of(action)) for leaf in self._action_leaves if not isinstance(leaf.space, spaces.Box)]
        chosen, flags = np.concatenate(discrete) - starts, self._mask
        if not (isinstance(flags, np.ndarray) and isinstance(self.action_space, spaces.Discrete)):
            MaskFormat(self.action_space).write(self._mask, flags := np.empty(sizes.sum(), bool))
        return bool(((chosen >= 0) & (chosen < sizes)).all() and flags[sizes.cumsum() - sizes + chosen].all())

    def state_dict(self) -> Any:
        return pack((self._instance, self._state, self._steps, self._ended, self.np_random))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._instance, self._state, self._steps, self._ended, self.np_random = unpack(state)
        self._observe()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self, name) or hasattr(self.task, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) else self.task, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if settable := force or self.has_wrapper_attr(name):
            setattr(self.task if hasattr(self.task, name) else self, name, value)
        return settable


def _member(value: Any, leaf: Leaf) -> Any:
    """One tensor of an observation as NumPy, in the type of its space."""
    dtype = np.dtype(leaf.space.dtype)
    # The shape is not checked here, since a curriculum may change it. Whatever stores the observation checks it.
    return storable(on_host(value, None), tuple(value.shape), dtype, leaf.name).astype(dtype, copy=False)[()]


def cannot_render(task: TensorTask) -> InputError:
    return InputError(
        f"{type(task).__name__} has no `render`, so its episodes cannot be shown. "
        "`lit-rl solve --plot` draws the solutions of a task that has `plot`."
    )


def register_task(id: str, task: str | Callable[..., TensorTask]) -> None:
    """Give a task's class, or its name as `module:Class`, a Gymnasium id. A name is imported on first use."""
    gym.register(id, partial(make_task_env, task))


def make_task_env(task: str | Callable[..., TensorTask], /, render_mode: str | None = None, **kwargs: Any) -> TaskEnv:
    """The entry point of the ids that `register_task` makes."""
    return TaskEnv((pkgutil.resolve_name(task) if isinstance(task, str) else task)(**kwargs), render_mode)
