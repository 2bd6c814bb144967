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
MAX_GRADIENT_STEPS = 1_000_000
MAX_TRAIN_FREQ = 10_000_000


def check_train_freq(name: str, given: Any) -> TrainFreq:
    """Return a whole number of steps, or such a number and its unit."""
    if not isinstance(given, list | tuple):
        return checks.count(name, given, high=MAX_TRAIN_FREQ)
    if len(given) != 2:
        raise InputError(f"`{name}` must be a number or a pair such as (1, 'episode'), not {given!r}.")
    unit = checks.choice(f"the unit of {name}", given[1], "step", "episode")
    return checks.count(name, given[0], high=MAX_TRAIN_FREQ), unit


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

    def __init__(self, train_freq: TrainFreq, gradient_steps: int, learning_starts: int) -> None:
        every, unit = train_freq if isinstance(train_freq, tuple) else (train_freq, "step")
        self.every, self.by_episode = int(every), unit == "episode"
        self.gradient_steps, self.learning_starts = gradient_steps, learning_starts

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

    def rounds_left(self, done: Counters, total_steps: int, steps_per_tick: int) -> int:
        """At most how many rounds of updates a run still has, whose last one may pass `total_steps`."""
        period = 1 if self.by_episode else self.every * steps_per_tick
        start = done.steps - (0 if self.by_episode else done.collected)
        idle = max(0, done.first_step + self.learning_starts - start) // period
        return max(0, math.ceil((total_steps - start) / period) - idle)

    def updates_per_tick(self, num_envs: int) -> float:
        """For each step of a rank's environments. An episode is taken to last 100 steps."""
        if self.gradient_steps < 0:
            return num_envs
        return self.gradient_steps / self.every * (num_envs / 100 if self.by_episode else 1)

    def cycle_ticks(self, num_envs: int) -> int:
        """The most steps of each environment that a cycle should have."""
        by_updates = CYCLE_UPDATES / max(self.updates_per_tick(num_envs), 1e-9)
        return math.ceil(min(by_updates, CYCLE_STEPS, 64 * CYCLE_STEPS / num_envs))
