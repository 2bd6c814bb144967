"""The noise that a deterministic policy explores with."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rl.core.schedules import ScheduleLike, check_schedule
from lit_rl_datamodules import InputError, checks

NoiseLike = float | dict[str, Any]

_KEYS = {"normal": ("sigma",), "ornstein-uhlenbeck": ("sigma", "theta", "dt")}


class ActionNoise:
    """Gaussian noise or an Ornstein-Uhlenbeck process, which is apart for each environment and action.

    Args:
        given: The argument `action_noise`.
    """

    def __init__(self, given: NoiseLike | None) -> None:
        if not isinstance(given, Mapping):
            given = {"sigma": checks.number("action_noise", 0.0 if given is None else given)}
        values = dict(given)
        kind = checks.choice("action_noise.kind", values.pop("kind", "normal"), *_KEYS)
        for key in values:
            checks.choice("a key of action_noise", key, *_KEYS[kind])
        if "sigma" not in values:
            raise InputError("`action_noise` needs a `sigma`.")
        self.sigma: ScheduleLike = check_schedule("action_noise", values["sigma"])
        self._memory, self._gain = 0.0, 1.0
        if kind != "normal":
            dt = checks.number("action_noise.dt", values.get("dt", 0.01), low=1e-9)
            theta = checks.number("action_noise.theta", values.get("theta", 0.15), high=1 / dt)
            self._memory, self._gain = 1 - theta * dt, math.sqrt(dt)

    def advance(self, state: NDArray[Any], sigma: float, generator: np.random.Generator) -> NDArray[Any]:
        """Turn the [N, A] noise of the last step into that of the next, in place."""
        state *= self._memory
        state += sigma * self._gain * generator.standard_normal(state.shape)
        return state


def check_noise(name: str, given: NoiseLike | ActionNoise | None) -> ActionNoise:
    """The noise that the argument `action_noise` stands for."""
    return given if isinstance(given, ActionNoise) else ActionNoise(given)
