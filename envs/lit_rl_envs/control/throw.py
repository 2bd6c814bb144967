"""A task with mixed actions, in which the best value depends on the choice."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lit_rl_envs.control.pictures import DARK, ORANGE, Line, draw

REACH = (1.0, 2.0, 4.0)
"""How far each ball flies at full strength."""


class Throw(gym.Env[Any, Any]):
    """Choose one of the balls at hand, and how hard to throw it. Each of five throws costs its distance from a target.

    Which balls are at hand is told by the mask alone.
    """

    metadata = {"replayable": True, "render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space, self.render_mode = spaces.Box(0, 1, (1,)), render_mode
        self.action_space = spaces.Dict(ball=spaces.Discrete(len(REACH)), strength=spaces.Box(0, 1, ()))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._throws, self._last = 0, (0.0, 0.0)
        return self._next_target()

    def step(self, action: dict[str, Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        landed = REACH[action["ball"]] * float(action["strength"])
        self._throws, self._last = self._throws + 1, (self._target, landed)
        reward = -abs(landed - self._target)
        observation, info = self._next_target()
        return observation, reward, False, self._throws == 5, info

    def _next_target(self) -> tuple[Any, dict[str, Any]]:
        self._target, at_hand = self.np_random.uniform(0.2, 1), self.np_random.random(len(REACH)) < 0.3
        at_hand[self.np_random.integers(len(REACH))] = True
        return np.float32([self._target]), {"action_mask": {"ball": at_hand.astype(np.int8)}}

    def render(self) -> Any:
        """The latest throw and its target."""
        target, landed = (place - 0.75 for place in self._last)
        marks = [Line(target - 0.1j, target + 0.1j, 0.01, DARK), Line(landed, landed + 0.001, 0.04, ORANGE)]
        return draw([Line(-0.75 - 0.1j, 0.75 - 0.1j, 0.01, DARK), *marks], 300, 128, 512)
