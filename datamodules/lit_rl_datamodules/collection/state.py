"""The acting step as collection sees it, and the state that it carries through an episode."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.spaces import Tree, tree_map


class State(NamedTuple):
    """What a policy knows of its episodes beside their present observations. For most policies both parts are empty."""

    encoding: Tree
    """[B, ...] Of the observations' part that stays the same. It is made again when that or the weights change."""
    carry: Tree
    """[N, ...] What each step hands to the next, such as a recurrent layer's output. It starts from zeros."""


class History(NamedTuple):
    """What networks with memory read in place of observations: `S` sequences of `length` steps.

    Step `t` of sequence `s` is row `t * S + s` of each tensor.
    """

    observation: Tree
    starts: Tensor
    """True where an episode begins, so that the memory is cleared before this step."""
    carry: Tree
    """Its first `S` rows are what the sequences start from. If it is empty, they start from zeros."""
    length: int = 1
    picks: Tensor | None = None
    """[B] The rows that the networks answer for. By default all."""


def on_steps(function: Callable[[Tree], Tree], observation: Tree) -> Tree:
    """Apply a function of [B, ...] observations to such, or to those inside a `History`."""
    if isinstance(observation, History):
        return observation._replace(observation=function(observation.observation))
    return function(observation)


def steps_of(observation: Tree) -> Tree:
    """The observations inside a `History`. Plain ones stay as they are."""
    return observation.observation if isinstance(observation, History) else observation


def with_length(observation: Tree, length: int) -> Tree:
    """The rows of a `History` as sequences of another length. Plain observations stay as they are."""
    return observation._replace(length=length) if isinstance(observation, History) else observation


class PolicyLike(Protocol):
    """A policy that acts in `N` episodes of `B` instances. Those of one instance are adjacent rows."""

    def split(self, observation: Tree) -> tuple[Tree, Tree]:
        """The part of an observation that stays the same during an episode, and the rest."""

    def encode(self, constant: Tree) -> Tree:
        """`State.encoding`, from the [B, ...] constant parts."""

    def zero_carry(self, rows: int) -> Tree:
        """`State.carry` as an episode begins."""

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        """Noise for one `step`."""

    def step(
        self, observation: Tree, mask: Tensor | None, state: State, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, State]:
        """The actions, the samples that they stand for, and the next state."""


class EpisodeState:
    """Holds the state of `rows` episodes between a policy's steps. Its owner clears a row when an episode begins."""

    _encoded: Tree
    _encoding: Tree

    def __init__(self, policy: PolicyLike, rows: int) -> None:
        self._policy, self.rows, self.carry = policy, rows, policy.zero_carry(rows)
        self.noise: NDArray[Any] | None = None
        """[N, ...] The latest step's noise, where exploration draws the next from it."""
        self.forget_encoding()

    def step(self, observation: Tree, mask: Tensor | None, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Take the policy's step and keep its state. Return the actions and the samples."""
        action, sample, state = self._policy.step(observation, mask, self.current(observation), noise)
        self.carry = state.carry
        return action, sample

    def current(self, observation: Tree) -> State:
        """The state in which to act on these observations."""
        if constant := self._policy.split(observation)[0]:
            self._encode_changes(constant)
        return State(self._encoding, self.carry)

    def _encode_changes(self, constant: Tree) -> None:
        """Encode only the rows whose constant part is new, as it is when an episode begins."""
        known = self._encoded
        if not known or any(known[key].shape != part.shape for key, part in constant.items()):
            self._encoded, self._encoding = tree_map(torch.clone, constant), self._policy.encode(constant)
        elif (new := torch.stack([(constant[key] != known[key]).flatten(1).any(1) for key in known]).any(0)).any():
            parts = tree_map(lambda part: part[new], constant)
            fresh = parts, self._policy.encode(parts)
            tree_map(lambda old, part: old.index_put_((new,), part), (known, self._encoding), fresh)

    def forget_encoding(self) -> None:
        """Call this when the weights may have changed."""
        self._encoded, self._encoding = {}, {}

    def clear(self, rows: list[int]) -> None:
        """Begin new episodes in these rows."""
        # This makes new tensors, since the carry may share its memory with actions that the caller has kept.
        self.carry = tree_map(lambda part: part.index_fill(0, torch.tensor(rows).to(part.device), 0), self.carry)
        if self.noise is not None:
            for row in rows:  # For a few rows, this is several times as fast as one assignment.
                self.noise[row] = 0
