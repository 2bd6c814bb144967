"""When an off-policy algorithm updates, in Stable-Baselines3's terms."""

import math
from dataclasses import dataclass
from typing import Any

from lit_rl_datamodules import checks
from lit_rl_datamodules.checks import Count, InputError

TrainFreq = Count | tuple[Count, str]

CYCLE_UPDATES = 256
"""About how many updates a cycle has at most. They share the Trainer's cost for a batch."""
CYCLE_STEPS = 2048
"""The same for the steps of each environment."""


@dataclass
class Counters:
    """How far a run is. Every rank has the same numbers."""

    steps: int = 0
    """Environment steps over all ranks."""
    ticks: int = 0
    """Steps of each environment."""
    updates: int = 0
    owed: int = 0
    """Updates that come before the next step."""
    waited: int = 0
    """Steps of each environment, or episodes, over all ranks since the last round of updates."""
    collected: int = 0
    """Environment steps since then."""
    steps_at_target: int = 0
    """The value of `steps` when a target network that goes by steps last moved."""
    first_step: int = 0
    """The value of `steps` when the buffer was empty."""


class Pace:
    """Turns steps into the updates that they earn. The arguments are documented with the algorithms."""

    def __init__(self, train_freq: Any, gradient_steps: Count, learning_starts: Count) -> None:
        pair = train_freq if isinstance(train_freq, list | tuple) else (train_freq, "step")
        if len(pair) != 2:
            raise InputError(f"`train_freq` must be a number or a pair such as (1, 'episode'), not {train_freq!r}.")
        self.every = checks.count("train_freq", pair[0])
        self.by_episode = checks.choice("the unit of train_freq", pair[1], "step", "episode") == "episode"
        self.gradient_steps = checks.count("gradient_steps", gradient_steps, low=-1)
        self.learning_starts = checks.count("learning_starts", learning_starts, low=0)

    def advance(self, done: Counters, steps: int, episodes: int, world_size: int) -> None:
        """Count one step of every environment, which made `steps` real steps and ended `episodes` on all ranks."""
        done.steps += steps
        done.collected += steps
        done.ticks += 1
        done.waited += episodes if self.by_episode else world_size
        if done.waited >= self.every * world_size:
            if done.steps > done.first_step + self.learning_starts:
                done.owed = self.gradient_steps if self.gradient_steps >= 0 else done.collected // world_size
            done.waited = done.collected = 0

    def updates_per_tick(self, num_envs: int) -> float:
        """For each step of a rank's environments. An episode is taken to last 100 steps."""
        if self.gradient_steps < 0:
            return num_envs
        return self.gradient_steps / self.every * (num_envs / 100 if self.by_episode else 1)

    def cycle_ticks(self, num_envs: int) -> int:
        """The most steps of each environment that a cycle should have."""
        by_updates = CYCLE_UPDATES / max(self.updates_per_tick(num_envs), 1e-9)
        return math.ceil(min(by_updates, CYCLE_STEPS, 64 * CYCLE_STEPS / num_envs))
