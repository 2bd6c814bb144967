"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495). Goals are replaced as steps are drawn."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from lit_rl_datamodules import checks
from lit_rl_datamodules.adapters.base import Envs
from lit_rl_datamodules.collection.rollout import Step
from lit_rl_datamodules.replay.goals import ACHIEVED, DESIRED, Goals, note_of
from lit_rl_datamodules.replay.n_step import NStep, Transitions
from lit_rl_datamodules.replay.samplers import Sampler
from lit_rl_datamodules.replay.storage import GOES_ON, NO_STEP, TERMINATES
from lit_rl_datamodules.spaces import Tree
from lit_rl_datamodules.support.arrays import Array

MAX_AHEAD = 1000
"""A new goal is at most this many steps ahead, so that a minibatch's time is bounded in any episode."""


class Relabelling(NamedTuple):
    """The keys of the argument `hindsight`."""

    n_sampled_goal: int = 4
    """Transitions with a new goal for each with its own."""
    goal_selection_strategy: str = "future"
    """A new goal is what any later step of the episode achieved ("future"), or what its last one did ("final")."""


def check_hindsight(name: str, given: Any) -> Relabelling | None:
    if not isinstance(given, Mapping):
        return Relabelling() if checks.flag(name, given) else None
    count, strategy = Relabelling(
        **{checks.choice(f"a key of {name}", k, *Relabelling._fields): given[k] for k in given}
    )
    strategy = checks.choice(f"{name}.goal_selection_strategy", strategy, "future", "final")
    return Relabelling(checks.count(f"{name}.n_sampled_goal", count), strategy)


class Hindsight(NStep):
    """Gives most windows a goal that their episode achieved, and works out each of their rewards and endings anew.

    The sampler's replay must keep notes, which hold the steps' `info`.
    """

    def __init__(self, relabelling: Relabelling, envs: Envs, sampler: Sampler, gamma: float, n_steps: int = 1) -> None:
        super().__init__(sampler, gamma, n_steps)
        self.relabelling, self._envs, self._goals = relabelling, envs, Goals(envs)
        paths = [leaf.path for leaf in envs.leaves]
        self._achieved, self._desired = paths.index((ACHIEVED,)), paths.index((DESIRED,))

    def observe(self, step: Step) -> None:
        replay = self.replay
        replay.notes[replay.stepped] = [*map(note_of, self._envs.step_infos())]
        slots = np.arange(replay.stepped.start, replay.stepped.stop)
        reward, outcome, _ = replay.follow(slots)
        if (goes_on := outcome == GOES_ON).any():
            self._goals.learn_from(*self._real(slots[goes_on]), reward[goes_on])

    def _real(self, slots: Array) -> tuple[Array, Array, Array]:
        """What steps achieved, what they were meant to, and their notes."""
        replay = self.replay
        return (
            replay.leaf(self._achieved, replay.successors(slots)),
            replay.leaf(self._desired, slots),
            replay.notes[slots],
        )

    def _windows(self, first: Array, generator: np.random.Generator) -> Transitions:
        self._rows = np.flatnonzero(generator.integers(self.relabelling.n_sampled_goal + 1, size=len(first)))
        self._new_goals = self.replay.leaf(self._achieved, self._later(first[self._rows], generator))
        batch = super()._windows(first, generator)
        for observation in (batch.observation, batch.next_observation):
            desired = observation[DESIRED]
            desired[self._rows] = torch.from_numpy(self._new_goals).to(desired)
        return batch

    def _later(self, slots: Array, generator: np.random.Generator) -> Array:
        """For each slot, one of a later observation in its episode."""
        path = [self.replay.successors(slots)]
        while len(path) < MAX_AHEAD and (len(path) % 8 or (path[-1] != path[-2]).any()):
            path.append(self.replay.successors(path[-1]))
        if self.relabelling.goal_selection_strategy == "final":
            return path[-1]
        walked = np.array(path)
        lengths = 1 + (walked[1:] != walked[:-1]).sum(0)
        return walked[generator.integers(lengths), np.arange(len(slots))]

    def _follow(self, slots: Array) -> tuple[Array, Array, Array]:
        reward, outcome, following = super()._follow(slots)
        has_step = outcome[self._rows] != NO_STEP
        if (rows := self._rows[has_step]).size:
            (achieved, old, notes), new = self._real(slots[rows]), self._new_goals[has_step]
            reward[rows] = new_reward = self._goals.reward(achieved, new, notes)
            if (ends := outcome[rows] == TERMINATES).any():
                ends[ends] = ~self._goals.ended_by_goal(achieved[ends], old[ends], notes[ends])
            outcome[rows] = np.where(ends | self._goals.ends(achieved, new, notes, new_reward), TERMINATES, GOES_ON)
        return reward, outcome, following

    def latest(self, count: int) -> Tree:
        """Statistics of the real goals alone would clip most new ones, above all where the real goal never changes."""
        observation = super().latest(count)
        desired = observation[DESIRED]
        desired[1::2] = observation[ACHIEVED][1::2].to(desired.dtype)
        return observation

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"goals": self._goals.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._goals.load_state_dict(state["goals"])
