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
MIN_CYCLES = 20
"""Even a short run has this many, for the sake of logs and callbacks."""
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


@dataclass
class Pace:
    """Says when a round of updates is due and how many it has, and keeps the `counters` that decide it.

    Args:
        train_freq: The algorithm's argument.
        gradient_steps: Likewise.
        learning_starts: Likewise.
        total_steps: Where the run ends, over all ranks.
        num_envs: The environments of one rank.
        world_size: The number of ranks.
        counters: How far the run is.
    """

    train_freq: TrainFreq
    gradient_steps: int
    learning_starts: int
    total_steps: int
    num_envs: int
    world_size: int
    counters: Counters

    def __post_init__(self) -> None:
        every, unit = self.train_freq if isinstance(self.train_freq, tuple) else (self.train_freq, "step")
        self.every, self.by_episode = int(every), unit == "episode"
        self.steps_per_tick = self.num_envs * self.world_size

    def advance(self, steps: int, episodes: int) -> None:
        """Count one step of every environment, which made `steps` real steps and ended `episodes` on all ranks."""
        counters, world_size = self.counters, self.world_size
        counters.steps += steps
        counters.collected += steps
        counters.ticks += 1
        counters.waited += episodes if self.by_episode else world_size
        if counters.waited >= self.every * world_size:
            if counters.steps > counters.first_step + self.learning_starts:
                counters.owed = self.gradient_steps if self.gradient_steps >= 0 else counters.collected // world_size
            counters.waited = counters.collected = 0

    def rounds_left(self) -> int:
        """At most how many rounds of updates the run still has. Its last one may pass `total_steps`."""
        period = 1 if self.by_episode else self.every * self.steps_per_tick
        start = self.counters.steps - (0 if self.by_episode else self.counters.collected)
        warm_up = max(0, self.counters.first_step + self.learning_starts - start) // period
        return max(0, math.ceil((self.total_steps - start) / period) - warm_up)

    def why_no_update(self, policy_delay: int = 1) -> str | None:
        """Why the rest of the run will not update a policy that waits for `policy_delay` updates, if it will not."""
        rounds = self.rounds_left()
        updates = self.counters.updates + self.counters.owed + rounds * self.gradient_steps
        if rounds and self.gradient_steps > 0 and updates < policy_delay:
            return f"it has at most {updates:,} updates of the critics, and `policy_delay` is {policy_delay:,}"
        if self.gradient_steps == 0:
            return "`gradient_steps` is 0"
        if self.counters.owed or rounds:
            return None
        return (
            f"updates begin after step {self.counters.first_step + self.learning_starts:,} and the run ends at "
            f"{self.total_steps:,}. Raise `total_timesteps`, or lower `learning_starts` ({self.learning_starts:,})"
        )

    def updates_per_tick(self) -> float:
        """An estimate, for which an episode is taken to last 100 steps."""
        if self.gradient_steps < 0:
            return self.num_envs
        return self.gradient_steps / self.every * (self.num_envs / 100 if self.by_episode else 1)

    def cycle_ticks(self) -> int:
        """The most steps of each environment that a cycle should have."""
        by_updates = CYCLE_UPDATES / max(self.updates_per_tick(), 1e-9)
        by_total = self.total_steps / (MIN_CYCLES * self.steps_per_tick)
        return math.ceil(min(by_updates, by_total, CYCLE_STEPS, 64 * CYCLE_STEPS / self.num_envs))
