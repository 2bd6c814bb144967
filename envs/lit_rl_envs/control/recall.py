"""A test of memory alone."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces

from lit_rl_datamodules import checks

CUES = 4
BLANK, QUESTION = CUES, CUES + 1


class Recall(gym.Env[Any, Any]):
    """Shows one of four cues, then nothing, and then pays 1 for naming the cue.

    Args:
        blank_steps: The steps between the cue and the question.
    """

    metadata = {"replayable": True}  # noqa: RUF012

    def __init__(self, blank_steps: int = 50) -> None:
        self.observation_space, self.action_space = spaces.Discrete(QUESTION + 1), spaces.Discrete(CUES)
        self.blank_steps = checks.count("blank_steps", blank_steps, low=0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._steps = int(self.np_random.integers(CUES)), 0
        return self._cue, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        ended = self._steps == self.blank_steps + 2
        return (
            QUESTION if self._steps > self.blank_steps else BLANK,
            float(ended and action == self._cue),
            ended,
            False,
            {},
        )
