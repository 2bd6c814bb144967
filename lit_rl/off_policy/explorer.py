"""What acts for an off-policy algorithm, and keeps its normalisers up to date."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lit_rl.core.acting import Acting
from lit_rl.networks.base import Networks
from lit_rl.networks.heads import BoxHead
from lit_rl.networks.normalizers import RewardNormalizer
from lit_rl.runs.learner import Diverged
from lit_rl_datamodules.collection.rollout import Step
from lit_rl_datamodules.replay.n_step import NStep
from lit_rl_datamodules.replay.pace import Pace
from lit_rl_datamodules.spaces.values import is_finite
from lit_rl_datamodules.support.arrays import Array

STATISTICS_STEPS = 256
"""The normalisers take in a rank's steps in blocks of about this many, and sooner at the start of a run."""


@dataclass(eq=False)
class ReplayExplorer:
    """Acts at random until `learning_starts`, and then with the policy and the algorithm's noise.

    Args:
        acting: The policy in its training environments.
        minibatches: What reads their steps from replay.
        networks: Their observation normalisers are updated from those steps.
        reward_normalizer: Likewise, if there is one.
        gamma: Gives the present discount of the returns that it follows.
        pace: How far the run is, and how many of its steps act at random.
        generator: The source of those actions.
        draw_noise: From the latest step's [N, ...] noise, which is 0 as an episode begins, to the next, in place.
        before_step: Called at each moment from which the run could be resumed.
    """

    acting: Acting
    minibatches: NStep
    networks: Networks[Any]
    reward_normalizer: RewardNormalizer | None
    gamma: Callable[[], float]
    pace: Pace
    generator: torch.Generator
    draw_noise: Callable[[NDArray[Any]], NDArray[Any]]
    before_step: Callable[[], None]

    def __post_init__(self) -> None:
        collector, rows, self._head = self.acting.collector, self.acting.rows, self.acting.policy.head
        self._noise = torch.zeros(rows, *self._head.noise_shape, dtype=collector.dtype).numpy()
        self.acting.state.noise = self._noise  # so that a row is cleared when its episode ends
        self._floats, self._is_recurrent = isinstance(self._head, BoxHead), self.acting.policy.is_recurrent
        self._block = np.zeros((max(1, STATISTICS_STEPS // rows), 3, rows))
        """For each step that the normalisers have not seen: rewards, endings and idle rows."""
        self._unseen = 0
        self.largest_reward = 0.0
        """The largest of this rank's steps. It is known before replay can draw it."""
        collector.on_new_episodes.append(self._begin)
        self._begin()
        if not self.pace.counters.steps:
            self.networks.standardise_huge(collector.inputs[0])

    def _begin(self) -> None:
        """Store the first observations after a reset. Any episodes in progress then count as truncated."""
        self.minibatches.replay.begin(self.acting.collector.arrays)

    def prepare(self) -> None:
        """Take in what may have changed in the policy since the last cycle."""
        self._sample = self.acting.sampler()
        self._normalizes = self.networks.keeps_statistics or self.reward_normalizer is not None

    def act(self) -> Sequence[Array]:
        self.before_step()
        if self.pace.counters.steps < self.pace.learning_starts:
            if self._is_recurrent:  # its state must follow the episode, though its choice is not used
                self._sample(self._noise)
            sample = self._head.uniform(len(self._noise), self.acting.collector.inputs[1], self.generator)
            return self._head.to_env(sample), sample
        result = self._sample(self.draw_noise(self._noise))
        if self._floats and not is_finite(result[1]):  # found here, so that no environment is blamed for it
            raise Diverged.near(self.pace.counters.steps)
        return result

    def observe(self, step: Step) -> None:
        self.minibatches.observe(step)
        self.largest_reward = max(self.largest_reward, *step.reward.tolist())
        if self._normalizes:
            row = self._block[self._unseen]
            row[0], row[1:] = step.reward, 0
            row[1, [ending.row for ending in step.endings]], row[2, step.idle] = 1, 1
            self._unseen += 1
            # Until the first block is full, the statistics are updated at ticks 1, 2, 4, 8 and so on.
            ticks = self.pace.counters.ticks
            if self._unseen == len(self._block) or (ticks < len(self._block) and ticks.bit_count() == 1):
                self._update_normalizers()

    def _update_normalizers(self) -> None:
        block, self._unseen = self._block[: self._unseen], 0
        self.networks.update_normalizers(self.minibatches.latest(int((block[:, 2] == 0).sum())))
        if self.reward_normalizer is not None:
            reward, ended, idle = torch.from_numpy(block).to(self.acting.policy.anchor).unbind(1)
            self.reward_normalizer.update(reward, ended != 0, idle == 0, self.gamma())

    def state_dict(self) -> dict[str, Any]:
        arrays = {"noise": torch.tensor(self._noise), "block": torch.tensor(self._block[: self._unseen])}
        return arrays | {"largest_reward": self.largest_reward}

    def load_state_dict(self, state: Mapping[str, Any], continues: bool) -> None:
        self.largest_reward = state.get("largest_reward", 0.0)  # format 1 has none
        if continues:
            self._noise[:] = state["noise"].numpy()
        else:
            self._begin()
        # Whether or not this rank's episodes go on, its normalisers must stay in step with the other ranks'.
        if state["block"].shape[1:] == self._block.shape[1:]:
            self._unseen = len(state["block"])
            self._block[: self._unseen] = state["block"].numpy()
