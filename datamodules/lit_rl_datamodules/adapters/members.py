"""The single environments inside Gymnasium's `SyncVectorEnv` and `AsyncVectorEnv`.

Those classes convert what their members return without a check, and keep a last observation without copying it. So
while a run lasts, a `Member` stands between them. It may be in another process, which must not have to import PyTorch.
"""

import copy
import gc
import pickle
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from lit_rl_datamodules.adapters.layers import Facts, copy_spaces, facts_of, reward_tap, seed_generators, seed_host
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces.conversion import BadValue, as_flag, as_info, as_reward, storable

ATTRIBUTE = "lit_rl_member"
PROBLEM_KEY = "lit_rl_problem"
"""The key in `info` for a bad value's description, since an exception would end the member's process."""


class Member:
    """Stands in for one environment's `reset` and `step`. Calling it calls the method with the given name."""

    def __init__(self, env: gym.Env[Any, Any], own_process: bool) -> None:
        self._env, self._own_process, self._tap = env, own_process, reward_tap(env)
        self._replaced = {name: value for name, value in vars(env).items() if name in ("reset", "step")}
        self._reset, self._step = env.reset, env.step
        copy_spaces(env)
        vars(env).update({"reset": self.reset, "step": self.step, ATTRIBUTE: self})

    def __call__(self, name: str) -> Any:
        return getattr(self, name)()

    def reset(self, **kwargs: Any) -> Any:
        if (seed := kwargs.get("seed")) is not None:
            seed_generators(self._env, seed)
            if self._own_process:
                seed_host(seed)
        observation, info = self._reset(**kwargs)
        try:
            return _checked(self._env.observation_space, observation), as_info(info)
        except BadValue as problem:
            return self._env.observation_space.sample(), {PROBLEM_KEY: (str(problem), True)}

    def step(self, action: Any) -> Any:
        try:
            observation, reward, terminated, truncated, given = self._step(action)
            observation, info = _checked(self._env.observation_space, observation), as_info(given)
            reward, flags = as_reward(reward), (as_flag(terminated, "terminated"), as_flag(truncated, "truncated"))
        except BadValue as problem:
            return self._env.observation_space.sample(), 0.0, False, False, {PROBLEM_KEY: (str(problem), False)}
        # A batch of infos gets the type of its first number, so a 0 would turn the next member's 0.5 into 0.
        info = {
            key: float(value) if type(value) is int and abs(value) < 2**53 else value for key, value in info.items()
        }
        if any(flags):  # the reset that follows may overwrite the arrays in place
            observation = copy.deepcopy(observation)
            info = {key: copy.deepcopy(value) if hasattr(value, "dtype") else value for key, value in info.items()}
        if flags[1] and self._env.has_wrapper_attr("action_masks"):  # after a reset it would be too late to ask
            info.setdefault("action_mask", copy.deepcopy(self._env.get_wrapper_attr("action_masks")()))
        return observation, reward, *flags, info

    def facts(self) -> Facts:
        return facts_of(self._env)

    def unscaled(self) -> float | None:
        return as_reward(self._tap.take()) if self._tap else None

    def leave(self) -> None:
        for name in ("reset", "step", ATTRIBUTE):
            vars(self._env).pop(name, None)
        vars(self._env).update(self._replaced)
        if self._tap:
            self._tap.remove()


def _checked(space: spaces.Space[Any], value: Any, field: str = "observation") -> Any:
    """An observation in the types of its space."""
    try:
        if isinstance(space, spaces.Dict):
            return {**value} | {key: _checked(part, value[key], f"{field}[{key!r}]") for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(_checked(part, value[key], f"{field}[{key}]") for key, part in enumerate(space))
    except KeyError, IndexError, TypeError:
        raise BadValue(f"{field} lacks a part of {space}") from None
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return value
    assert space.dtype is not None
    return storable(value, space.shape or (), space.dtype, field).astype(space.dtype, copy=False)[()]


class Members:
    """Puts a `Member` in front of each environment inside a vector environment, until `leave`."""

    def __init__(self, env: SyncVectorEnv | AsyncVectorEnv) -> None:
        self._env = env
        self.leave()  # an earlier run may have ended without removing its members
        if isinstance(env, SyncVectorEnv):
            for member in env.envs:
                Member(member, own_process=False)
        else:
            env.set_attr(ATTRIBUTE, _PickledByValue())
            env.call(ATTRIBUTE)
        self.facts: tuple[Facts, ...] = env.call(ATTRIBUTE, "facts")
        self.rescale_rewards = any(reward is not None for reward in self.unscaled())

    def unscaled(self) -> tuple[float | None, ...]:
        """Each member's rewards since the last call, before its wrappers rescaled them. None if they do not."""
        return self._env.call(ATTRIBUTE, "unscaled")

    def check(self, info: Mapping[str, Any]) -> None:
        """Raise what a member has reported in this `info`."""
        if PROBLEM_KEY in info:
            row, (problem, at_reset) = next((row, each) for row, each in enumerate(info[PROBLEM_KEY]) if each)
            raise BadValue(problem).at(row, at_reset)

    def leave(self) -> None:
        with suppress(gym.error.Error, OSError, EOFError, AttributeError):  # it is closed, or an error has broken it
            if all(self._env.call("has_wrapper_attr", ATTRIBUTE)):
                self._env.call(ATTRIBUTE, "leave")


class _MemberMaker:
    """Makes a `Member` in another process.

    `AsyncVectorEnv` can set and call an attribute there, but does not pass it the environment. So this asks the garbage
    collector which environment holds it.
    """

    def __call__(self) -> None:
        holders = gc.get_referrers(self)
        holders += [owner for each in holders if type(each) is dict for owner in gc.get_referrers(each)]
        Member(next(each for each in holders if isinstance(each, gym.Env)), own_process=True)


class _PickledByValue:
    """Unpickles as a `_MemberMaker` with all the code that it needs, so that the receiver imports nothing of ours."""

    def __reduce__(self) -> tuple[Any, ...]:
        with ExitStack() as by_value:
            for name in (__name__, facts_of.__module__, BadValue.__module__, InputError.__module__):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                by_value.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            return pickle.loads, (cloudpickle.dumps(_MemberMaker()),)
