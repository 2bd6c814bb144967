"""Swinging a pendulum up with a motor that is too weak to lift it."""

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

MAX_SPIN, MAX_TORQUE, SECONDS = 8.0, 2.0, 0.05


class Pendulum(TensorTask):
    """A rod of 1 m and 1 kg, whose angle is 0 when it is upright. Angle, spin and torque all cost.

    Args:
        g: Gravity.
        velocities: False hides the spin, so that the task needs a memory.
    """

    max_steps, render_fps = 200, 1 / SECONDS

    def __init__(self, g: float = 10.0, velocities: bool = True) -> None:
        self._shown = 3 if checks.flag("velocities", velocities) else 2
        high = np.array([1, 1, MAX_SPIN], np.float32)[: self._shown]
        self.observation_space, self.action_space = spaces.Box(-high, high), spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,))
        self.g = g

    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        return {"start": torch.from_numpy(rng.uniform([-math.pi, -1], [math.pi, 1], (count, 2)))}

    def reset(self, instance: Batch) -> Batch:
        return {"angle": instance["start"][:, 0], "spin": instance["start"][:, 1]}

    def step(self, instance: Batch, state: Batch, action: Tensor) -> tuple[Batch, Tensor, Tensor]:
        angle, spin, torque = state["angle"], state["spin"], action[:, 0].clamp(-MAX_TORQUE, MAX_TORQUE)
        off_upright = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = off_upright**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + SECONDS * (1.5 * self.g * angle.sin() + 3 * torque)).clamp(-MAX_SPIN, MAX_SPIN)
        return {"angle": angle + SECONDS * spin, "spin": spin}, -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, instance: Batch, state: Batch) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["spin"]][: self._shown], 1)

    def render(self, instance: Batch, state: Batch) -> NDArray[np.uint8]:
        tip = 1j * cmath.exp(1j * float(state["angle"]))
        return draw([Line(0, tip, 0.08, ORANGE), Line(0, 0.01 * tip, 0.04, DARK)], 110, 256, 256)
