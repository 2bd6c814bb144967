"""Turns the transitions that a sampler chooses into a minibatch with n-step returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules import checks
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collection.rollout import Step
from lit_rl_datamodules.replay.samplers import PrioritizedSampler, Sampler, UniformSampler
from lit_rl_datamodules.replay.storage import GOES_ON, NO_STEP, TERMINATES, rows_of
from lit_rl_datamodules.spaces import Tree
from lit_rl_datamodules.support.arrays import Array, like, writable


class Transitions(NamedTuple):
    """A minibatch of `B` windows of up to `n_steps` steps. The target is `reward + discount * value(next)`."""

    observation: Tree
    action: Tensor
    """[B, ...] The policy's own sample: an index from 0, or floats from -1 to 1."""
    reward: Tensor
    """[B] The discounted sum over the window."""
    discount: Tensor
    """[B] Gamma to the power of the window's length, or 0 if the episode terminated in it."""
    next_observation: Tree
    next_mask: Tensor | None
    weight: Tensor | None
    """[B] The sampler's weights, if it has any."""
    mask: Tensor | None = None
    """[B, choices] The legal actions for `observation`, as `next_mask` has those for `next_observation`."""


class NStep:
    """Reads a window of `n_steps` steps from each chosen transition on. It ends early with the episode or the data."""

    def __init__(self, sampler: Sampler, gamma: float, n_steps: int = 1) -> None:
        self.sampler, self.replay, self.n_steps = sampler, sampler.replay, n_steps
        self._discounts = writable(torch.empty(3, dtype=self.replay.fields.dtype, device=self.replay.device))
        self._discounts[NO_STEP], self._discounts[GOES_ON], self._discounts[TERMINATES] = 1.0, gamma, 0.0
        self._gamma = gamma
        self._trusted = type(sampler).choose in (UniformSampler.choose, PrioritizedSampler.choose)
        # Errors are fetched only for a sampler that reads them, since that may mean waiting for the device.
        self._wants_errors = type(sampler).feedback is not Sampler.feedback

    def discount_by(self, gamma: float) -> None:
        """Use another discount from the next minibatch on."""
        if gamma != self._gamma:
            self._discounts[GOES_ON] = self._gamma = checks.number("gamma", gamma, high=1)

    def sample(self, count: int, generator: np.random.Generator) -> Transitions:
        """A minibatch of `count` windows, on the device that learns."""
        self._ids = self._choose(count, generator)
        return self._windows(like(self._ids, self._discounts), generator)

    def _windows(self, first: Array, generator: np.random.Generator) -> Transitions:
        reward, discount, last = self._returns(first)
        return self._transitions(first, last, reward, discount, *map(self.replay.observations, (first, last)))

    def _returns(self, first: Array) -> tuple[Array, Array, Array]:
        """Each window's discounted reward, the discount after it, and the slot that it leads to."""
        reward, outcome, last = self._follow(first)
        discount = rows_of(self._discounts, outcome)
        for _ in range(self.n_steps - 1):  # past a window's end the reward is 0, the discount 1, and `last` stays
            later_reward, outcome, last = self._follow(last)
            reward += discount * later_reward
            discount *= rows_of(self._discounts, outcome)
        return reward, discount, last

    def _transitions(
        self, first: Array, last: Array, reward: Array, discount: Array, observation: Tree, following: Tree
    ) -> Transitions:
        replay, weight = self.replay, self.sampler.weights(self._ids)
        return Transitions(
            observation,
            replay.actions(first),
            replay.deliver(reward),
            replay.deliver(discount),
            following,
            replay.masks(last),
            None if weight is None else replay.deliver(torch.as_tensor(weight, dtype=torch.float32)),
            replay.masks(first),
        )

    def _follow(self, slots: Array) -> tuple[Array, Array, Array]:
        return self.replay.follow(slots)

    def observe(self, step: Step) -> None:
        """Called after each step has been stored."""

    def latest(self, count: int) -> Tree:
        """The observations of the latest `count` steps, as minibatches would show them. Normalisers take these in."""
        return self.replay.latest(count)

    def state_dict(self) -> dict[str, Any]:
        return {"sampler": self.sampler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("sampler"):
            self.sampler.load_state_dict(state["sampler"])

    def feed_back(self, errors: Tensor | None) -> None:
        """Tell the sampler the [B] absolute errors of the latest minibatch."""
        if self._wants_errors:
            if errors is None:
                raise InputError(
                    "`prioritized_replay` needs a [B] `td_error` in the loss's statistics, as does any sampler with "
                    "a `feedback`."
                )
            self.sampler.feedback(self._ids, like(errors.float(), self._ids))

    def _choose(self, count: int, generator: np.random.Generator) -> Array:
        ids = self.sampler.choose(count, generator)
        # A wrong id would give a transition that never happened. On a device, the check would mean waiting for it.
        if self._trusted or (isinstance(ids, Tensor) and not ids.is_cpu):
            return ids
        ids = np.asarray(ids)
        if ids.shape != (count,) or not self.replay.holds(ids):
            raise InputError(
                f"{type(self.sampler).__name__}.choose must return {count} ids of stored transitions, as "
                "`replay.random`, `replay.newest` and the `draw` of priorities that are not all 0 give them."
            )
        return ids
