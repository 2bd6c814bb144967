"""What an environment's wrappers mean for a run: its time limit, its generators and its true rewards.

This also runs in the processes of a user's `AsyncVectorEnv`, which must not have to import PyTorch.
"""

import copy
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.utils import seeding
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import vector

from lit_rl_datamodules.spaces.conversion import as_array, parts_of

type AnyEnv = gym.Env[Any, Any] | VectorEnv[Any, Any, Any]
type Facts = tuple[int | None, str | None]
"""An environment's time limit, and the name of a wrapper that normalises its observations."""

REWARD_NORMALIZERS = (wrappers.NormalizeReward, vector.NormalizeReward)
_REWARD_SCALERS = (*REWARD_NORMALIZERS, wrappers.ClipReward)
_OBSERVATION_NORMALIZERS = (wrappers.NormalizeObservation, vector.NormalizeObservation)


def layers(env: AnyEnv) -> Iterator[Any]:
    """The wrappers from the outside in, then the environment."""
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield env
        env = env.env
    yield env


def facts_of(env: AnyEnv) -> Facts:
    return _time_limit(env), _observation_normalizer(env)


def _time_limit(env: AnyEnv) -> int | None:
    """A number of steps that no episode exceeds, if some layer states one."""
    inner: Any = env.unwrapped
    spec = getattr(inner, "spec", None)
    stated = [getattr(layer, "_max_episode_steps", None) for layer in layers(env)]
    # EnvPool's spec has its settings in `config`, and the Atari emulator counts frames.
    stated += [getattr(owner, "max_episode_steps", None) for owner in (inner, spec, getattr(spec, "config", None))]
    stated.append(getattr(spec, "kwargs", {}).get("max_num_frames_per_episode"))
    # The largest 32-bit integer is the way in which libraries in C++ say that there is no limit.
    return max((int(n) for n in stated if isinstance(n, int | np.integer) and 0 < n < 2**31 - 1), default=None)


def _observation_normalizer(env: AnyEnv) -> str | None:
    """The name of a wrapper whose statistics keep changing what the policy sees, if there is one."""
    for layer in layers(env):
        each = getattr(layer, "wrapper", None) if isinstance(layer, vector.VectorizeTransformObservation) else layer
        if isinstance(each, _OBSERVATION_NORMALIZERS) and each.update_running_mean:
            return type(each).__name__
    return None


class RewardTap:
    """Stands in for a layer's `step` until `remove`, and adds up the rewards that it returns."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._step, self._had_own = layer, layer.step, "step" in vars(layer)
        self._total: Any = 0.0
        layer.step = self

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        self._total = self._total + as_array(result[1], "reward").astype(np.float64).reshape(-1)
        return result

    def take(self) -> Any:
        """The sum of the rewards since the last call."""
        total, self._total = self._total, 0.0
        return total

    def remove(self) -> None:
        if self._layer.step is self:
            del self._layer.step
            if self._had_own:
                self._layer.step = self._step


def reward_tap(env: AnyEnv) -> RewardTap | None:
    """A tap on the rewards as they enter the innermost wrapper that rescales them for the learner, if there is one."""
    for layer in reversed(list(layers(env))):
        each = layer.wrapper if isinstance(layer, vector.VectorizeTransformReward) else layer
        if isinstance(each, _REWARD_SCALERS):
            step = layer.env.step
            return step if isinstance(step, RewardTap) else RewardTap(layer.env)
    return None


def copy_spaces(env: AnyEnv) -> None:
    """Give each layer spaces of its own. All instances would share a class's spaces, and so their generators."""
    for layer, name in _space_owners(env):
        if type(layer).__module__.startswith("gymnasium.envs."):
            continue  # each of Gymnasium's environments makes its own, and a copy's attributes are slower to read
        with suppress(AttributeError):  # a property may have no setter
            setattr(layer, name, copy.deepcopy(getattr(layer, name)))


def seed_generators(env: AnyEnv, seed: int) -> np.random.Generator:
    """Before `reset(seed=seed)`, seed what that may leave out.

    Returns:
        The new `np_random`. A `reset` that takes notice of its seed replaces it by an equal one.
    """
    for index, (layer, name) in enumerate(_space_owners(env), 1):
        getattr(layer, name).seed(seed + (index << 32))
    generator = np.random.default_rng(seed)
    if isinstance(env.unwrapped.np_random, np.random.Generator):
        with suppress(AttributeError):
            env.unwrapped.np_random = generator
    return generator


def space_generators(env: AnyEnv) -> list[np.random.Generator]:
    """The generators that the layers' spaces sample with."""
    return [part.np_random for layer, name in _space_owners(env) for part in _parts(getattr(layer, name))]


def _parts(space: spaces.Space[Any]) -> list[spaces.Space[Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [part for each in parts_of(space).values() for part in _parts(each)]
    return [space]


def _space_owners(env: AnyEnv) -> list[tuple[Any, str]]:
    """From the inside out, each layer and attribute that holds a space other than that of the layer within."""
    found = []
    for name in ("action_space", "observation_space"):
        within = None
        for layer in reversed(list(layers(env))):
            space = getattr(layer, name, None)
            if isinstance(space, spaces.Space) and space is not within:
                found.append((layer, name))
            within = space
    return found


@contextmanager
def seeded_construction(seed: int) -> Iterator[None]:
    """Let `seed` decide what a constructor draws, also from `np_random` and from spaces, which no reset has seeded.

    Gymnasium makes each of those generators with `seeding.np_random`, so that is replaced for the length of the block.
    """
    usual, seeds = seeding.np_random, random.Random(f"constructor {seed}")
    process: int | None = os.getpid()

    def stand_in(seed: int | None = None) -> tuple[np.random.Generator, int]:
        # Processes that the constructor forks would all repeat the same seeds.
        return usual(seeds.getrandbits(63) if seed is None and os.getpid() == process else seed)

    seed_host(seed)
    seeding.np_random = stand_in
    try:
        yield
    finally:
        # A module that was imported in the block may have kept the stand-in, which from now on only passes calls on.
        seeding.np_random, process = usual, None


def seed_host(seed: int) -> None:
    """Seed the global generators on the CPU, which some environments draw from in place of `np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
