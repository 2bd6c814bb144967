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
    """How far a run is. Every rank has the same numbers. The fields' names are keys of the saved run."""

    steps: int = 0
    """Environment steps over all ranks."""
    ticks: int = 0
    """Steps of each environment. In one tick, every environment takes a step."""
    updates: int = 0
    owed: int = 0
    """Updates that are due, and so come before the next step."""
    waited: int = 0
    """Progress towards the next round of updates: ticks, or else episodes, summed over all ranks."""
    collected: int = 0
    """Environment steps over all ranks since the last round."""
    steps_at_target: int = 0
    """The value of `steps` when a target network that goes by steps last moved."""
    first_step: int = 0
    """The value of `steps` when the buffer was empty."""


class Pace:
    """Says when a round of updates is due, and how many it has. The arguments are documented with the algorithms."""

    def __init__(self, train_freq: TrainFreq, gradient_steps: int, learning_starts: int) -> None:
        every, unit = train_freq if isinstance(train_freq, tuple) else (train_freq, "step")
        self.every, self.by_episode = int(every), unit == "episode"
        self.gradient_steps, self.learning_starts = gradient_steps, learning_starts

    def advance(self, counters: Counters, steps: int, episodes: int, world_size: int) -> None:
        """Count one step of every environment, which made `steps` real steps and ended `episodes` on all ranks."""
        counters.steps += steps
        counters.collected += steps
        counters.ticks += 1
        counters.waited += episodes if self.by_episode else world_size
        if counters.waited >= self.every * world_size:
            if counters.steps > counters.first_step + self.learning_starts:
                counters.owed = self.gradient_steps if self.gradient_steps >= 0 else counters.collected // world_size
            counters.waited = counters.collected = 0

    def rounds_left(self, counters: Counters, total_steps: int, steps_per_tick: int) -> int:
        """At most how many rounds of updates a run still has, whose last one may pass `total_steps`."""
        period = 1 if self.by_episode else self.every * steps_per_tick
        start = counters.steps - (0 if self.by_episode else counters.collected)
        warm_up = max(0, counters.first_step + self.learning_starts - start) // period
        return max(0, math.ceil((total_steps - start) / period) - warm_up)

    def updates_per_tick(self, num_envs: int) -> float:
        """An estimate, for which an episode is taken to last 100 steps."""
        if self.gradient_steps < 0:
            return num_envs
        return self.gradient_steps / self.every * (num_envs / 100 if self.by_episode else 1)

    def cycle_ticks(self, num_envs: int) -> int:
        """The most steps of each environment that a cycle should have."""
        by_updates = CYCLE_UPDATES / max(self.updates_per_tick(num_envs), 1e-9)
        return math.ceil(min(by_updates, CYCLE_STEPS, 64 * CYCLE_STEPS / num_envs))
