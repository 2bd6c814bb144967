"""Minibatches for policies with memory: transitions, with the steps that led up to them (Kapturowski et al. 2019)."""

import math

import numpy as np

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collection.state import History
from lit_rl_datamodules.replay.n_step import NStep, Transitions
from lit_rl_datamodules.replay.samplers import Sampler, UniformSampler
from lit_rl_datamodules.support.arrays import Array

MAX_DRAWS = 8
"""How often the first steps of sequences are looked for. A buffer may hold none, if its episodes began long ago."""


class Sequences(NStep):
    """Draws pieces of episodes, and then transitions from those. Their observations are a `History` of the pieces.

    An episode is cut into pieces of `length` steps. The `burn_in` steps before each only fill the memory, which starts
    from zeros. An episode's first steps need no burn-in, so they join its first piece. Each step is in exactly one
    piece, whatever follows it, so the draw does not favour the steps after which an episode happened to go on.

    The sampler's replay must keep ages.
    """

    def __init__(self, length: int, burn_in: int, sampler: Sampler, gamma: float, n_steps: int = 1) -> None:
        if type(sampler) is not UniformSampler:
            raise InputError(
                "`recurrent` draws whole pieces of episodes, so it takes no `prioritized_replay` or other sampler."
            )
        super().__init__(sampler, gamma, n_steps)
        self.length, self.burn_in = length, burn_in

    def sample(self, count: int, generator: np.random.Generator) -> Transitions:
        replay, span = self.replay, self.burn_in + self.length
        first, is_whole = self._first_steps(math.ceil(count / self.length), generator)
        slots = self._walk(first, span + self.n_steps)
        learned = replay.has_step(slots[:span])
        learned[: self.burn_in] &= is_whole
        rows = generator.permutation(np.flatnonzero(learned))
        rows = np.resize(rows, count)  # short episodes may have too few steps, which then repeat
        self._ids = slots.ravel()[rows]
        reward, discount, last = self._returns(self._ids)
        ahead = replay.ages(last) - replay.ages(self._ids)
        starts = replay.deliver(np.zeros(slots.size, bool))
        history = History(replay.observations(slots.ravel()), starts, (), len(slots), replay.deliver(rows))
        following = history._replace(picks=replay.deliver(rows + ahead * len(first)))
        return self._transitions(self._ids, last, reward, discount, history, following)

    def _first_steps(self, count: int, generator: np.random.Generator) -> tuple[Array, Array]:
        """Where `count` sequences begin, and whether each is learned from without a burn-in."""
        replay, found = self.replay, np.empty(0, np.int64)
        for _ in range(MAX_DRAWS):
            drawn = self.sampler.choose(2 * count * (self.length + self.burn_in), generator)
            ids = drawn[replay.ages(drawn) % self.length == 0]
            has_piece = replay.has_step(self._walk(ids, self.burn_in + 1)[-1])
            found = np.concatenate([found, ids[has_piece | (replay.ages(ids) == 0)]])
            if len(found) >= count:
                break
        if not len(found):
            return drawn[:count], np.ones(count, bool)
        found = np.resize(found, count)
        return found, replay.ages(found) == 0

    def _walk(self, first: Array, steps: int) -> Array:
        """The [steps, S] slots from each of the [S] `first` on. Past an episode's end, its last slot repeats."""
        slots = np.empty((steps, len(first)), np.int64)
        slots[0] = first
        for step in range(1, steps):
            slots[step] = self.replay.successors(slots[step - 1])
        return slots
