"""Balancing a pole on a cart (Barto, Sutton and Anderson 1983)."""

import cmath
import math

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules import checks
from lit_rl_datamodules.tasks.base import Batch, TensorTask
from lit_rl_envs.control.pictures import DARK, ORANGE, Line, draw

GRAVITY, FORCE, SECONDS = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)
KEYS = ("position", "speed", "angle", "spin")


class CartPole(TensorTask):
    """Push left or right. Each step earns 1, until the pole tilts too far or the cart leaves the track.

    Args:
        velocities: False hides the speed and the spin, so that the task needs a memory.
    """

    max_steps, render_fps = 500, 1 / SECONDS

    def __init__(self, velocities: bool = True) -> None:
        shown = slice(None, None, 1 if checks.flag("velocities", velocities) else 2)
        self._keys, high = KEYS[shown], np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)[shown]
        self.observation_space, self.action_space = spaces.Box(-high, high), spaces.Discrete(2)

    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        return {"start": torch.from_numpy(rng.uniform(-0.05, 0.05, (count, len(KEYS))))}

    def reset(self, instance: Batch) -> Batch:
        return dict(zip(KEYS, instance["start"].unbind(1), strict=True))

    def step(self, instance: Batch, state: Batch, action: Tensor) -> tuple[Batch, Tensor, Tensor]:
        position, speed, angle, spin = (state[key] for key in KEYS)
        sin, cos, moment = angle.sin(), angle.cos(), POLE_MASS * HALF_LENGTH
        push = (FORCE * (2 * action.to(angle.dtype) - 1) + moment * spin**2 * sin) / TOTAL_MASS
        twist = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS))
        rates = speed, push - moment * twist * cos / TOTAL_MASS, spin, twist
        after = {key: state[key] + SECONDS * rate for key, rate in zip(KEYS, rates, strict=True)}
        fallen = (after["position"].abs() > MAX_POSITION) | (after["angle"].abs() > MAX_ANGLE)
        return after, torch.ones_like(position), fallen

    def observe(self, instance: Batch, state: Batch) -> Tensor:
        return torch.stack([state[key] for key in self._keys], 1)

    def render(self, instance: Batch, state: Batch) -> NDArray[np.uint8]:
        cart, pole = float(state["position"]) - 0.5j, 2j * HALF_LENGTH * cmath.exp(-1j * float(state["angle"]))
        track = Line(-MAX_POSITION - 0.65j, MAX_POSITION - 0.65j, 0.015, DARK)
        body = Line(cart - 0.2, cart + 0.2, 0.13, DARK)
        return draw([track, body, Line(cart, cart + pole, 0.04, ORANGE)], 90, 192, 496)
