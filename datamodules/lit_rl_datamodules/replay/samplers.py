"""Samplers decide which stored transitions a minibatch starts from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lit_rl_datamodules.replay.storage import Replay
from lit_rl_datamodules.support.arrays import Array

MIN_PRIORITY = 1e-6
"""Added to each error, so that every transition can be drawn again."""


class Sampler(ABC):
    """Chooses transitions by their ids, which it gets from `replay`. Each rank has its own, and its own replay.

    A subclass defines `choose`, and the other methods only where it needs them.
    """

    def __init__(self, replay: Replay) -> None:
        self.replay = replay

    @abstractmethod
    def choose(self, count: int, generator: np.random.Generator) -> Array:
        """The ids of `count` transitions, which may repeat. A run resumes exactly if only `generator` is random."""

    def weights(self, ids: Array) -> Array | None:
        """A [B] factor on the value loss of each chosen transition, or None if all count alike."""
        return None

    def feedback(self, ids: Array, errors: Array) -> None:  # noqa: B027 (optional)
        """Called after each update with the [B] absolute errors, as the kind of array that `choose` returned."""

    def state_dict(self) -> dict[str, Any]:
        """Plain data to save with the run, such as a counter. Priorities are saved with the replay."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        """Take back what `state_dict` returned."""


class UniformSampler(Sampler):
    """Every stored transition is equally likely."""

    def choose(self, count: int, generator: np.random.Generator) -> Array:
        return self.replay.random(count, generator)


class PrioritizedSampler(Sampler):
    """Proportional prioritised replay (Schaul et al. 2016, arXiv:1511.05952, algorithm 1).

    Args:
        replay: The storage.
        alpha: The power of a transition's last error that is its priority.
        beta: Gives the present power of the importance weights. At 1 they undo the priorities' bias in full.
    """

    def __init__(self, replay: Replay, alpha: float, beta: Callable[[], float] = lambda: 1.0) -> None:
        super().__init__(replay)
        self.alpha, self.beta = alpha, beta
        self.priorities = replay.keep_priorities(on_device=True)

    def choose(self, count: int, generator: np.random.Generator) -> Array:
        return self.priorities.draw(count, generator)

    def weights(self, ids: Array) -> Array:
        priority = self.priorities[ids]
        return (priority.min() / priority) ** self.beta()

    def feedback(self, ids: Array, errors: Array) -> None:
        self.priorities[ids] = (errors + MIN_PRIORITY) ** self.alpha
