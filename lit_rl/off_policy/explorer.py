"""What acts for an off-policy algorithm, and keeps its normalisers up to date."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lit_rl.networks.heads import BoxHead
from lit_rl_datamodules import Collector, Replay
from lit_rl_datamodules.collection.rollout import Step
from lit_rl_datamodules.spaces.values import is_finite
from lit_rl_datamodules.support.arrays import Array

if TYPE_CHECKING:
    from lit_rl.off_policy.base import OffPolicy

STATISTICS_STEPS = 256
"""The normalisers take in a rank's steps in blocks of about this many, and sooner at the start of a run."""


class ReplayExplorer:
    """Acts at random until `learning_starts`, and then with the policy and the algorithm's noise."""

    def __init__(self, model: OffPolicy[Any], collector: Collector, replay: Replay) -> None:
        self._model, self._collector, self._replay = model, collector, replay
        if not model.env_steps:
            model.networks.standardise_huge(collector.inputs[0])
        self._acting = model.acting(collector)
        self._head, rows = model.policy.head, collector.envs.num_envs
        self._noise = torch.zeros(rows, *self._head.noise_shape, dtype=collector.dtype).numpy()
        """The latest step's. It starts from 0 in each episode."""
        self._floats = isinstance(self._head, BoxHead)
        self._block = np.zeros((max(1, STATISTICS_STEPS // rows), 3, rows))
        """For each step that the normalisers have not seen: rewards, endings and idle rows."""
        self._unseen = 0
        self.largest_reward = 0.0
        """Of this rank's steps, so it is known before replay can draw it."""
        collector.on_new_episodes.append(self._begin)

    def _begin(self) -> None:
        """Count the episodes in progress as truncated, as when validation has used the training environments."""
        self._replay.begin(self._collector.arrays)
        self._noise[:] = 0

    def prepare(self) -> None:
        """Take in what may have changed in the policy since the last cycle."""
        self._sample = self._acting.sampler()
        self._normalizes = self._model.networks.keeps_statistics or self._model.reward_normalizer is not None

    def act(self) -> Sequence[Array]:
        model = self._model
        if before_step := model.progress.before_step:
            before_step(model.done.steps)
        if model.done.steps < model.pace.learning_starts:
            sample = self._head.uniform(len(self._noise), self._collector.inputs[1], model.generator)
            return sample, self._head.to_env(sample)
        result = self._sample(model.exploration_noise(self._noise))
        if self._floats and not is_finite(result[0]):  # before an environment acts on it
            raise model.diverged()
        return result

    def observe(self, step: Step) -> None:
        ended = [ending.row for ending in step.endings] if step.endings else []
        if ended or step.idle:
            self._noise[ended + step.idle] = 0
        self.largest_reward = max(self.largest_reward, *step.reward.tolist())
        if self._normalizes:
            row = self._block[self._unseen]
            row[0], row[1:] = step.reward, 0
            row[1, ended], row[2, step.idle] = 1, 1
            self._unseen += 1
            ticks = self._model.done.ticks
            if self._unseen == len(self._block) or (ticks < len(self._block) and ticks.bit_count() == 1):
                self._update_normalizers()

    def _update_normalizers(self) -> None:
        model, block, self._unseen = self._model, self._block[: self._unseen], 0
        model.networks.update_normalizers(self._replay.latest(int((block[:, 2] == 0).sum())))
        if model.reward_normalizer is not None:
            reward, ended, idle = torch.from_numpy(block).to(model.policy.anchor).unbind(1)
            model.reward_normalizer.update(reward, ended != 0, idle == 0, model.gamma)

    def state_dict(self) -> dict[str, Any]:
        arrays = {"noise": torch.tensor(self._noise), "block": torch.tensor(self._block[: self._unseen])}
        return arrays | {"largest_reward": self.largest_reward}

    def load_state_dict(self, state: Mapping[str, Any], continues: bool) -> None:
        self.largest_reward = state.get("largest_reward", 0.0)  # format 1 has none
        if continues:
            self._noise[:] = state["noise"].numpy()
        else:
            self._replay.begin(self._collector.arrays)
        # Whether or not this rank's episodes go on, its normalisers must stay in step with the other ranks'.
        if state["block"].shape[1:] == self._block.shape[1:]:
            self._unseen = len(state["block"])
            self._block[: self._unseen] = state["block"].numpy()
