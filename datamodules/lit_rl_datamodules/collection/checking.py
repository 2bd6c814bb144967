"""Refuses values from environments that no network could learn from."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from lit_rl_datamodules.adapters.base import Ending, Envs
from lit_rl_datamodules.spaces.conversion import BadValue
from lit_rl_datamodules.spaces.values import value_checks
from lit_rl_datamodules.support.arrays import Array


class Checker:
    """Each method raises `BadValue` for a row that is at fault. They run at every step, so the good case is fast."""

    def __init__(self, envs: Envs) -> None:
        self._envs, self._checks = envs, value_checks(envs.observation_space)
        self._max_reward = min(torch.finfo(envs.dtype).max, 1e150)
        """A reward must fit the policy's floats, and its square must fit float64."""

    def check_outcome(self, rewards: NDArray[np.float64], endings: Sequence[Ending]) -> None:
        """Check [N] rewards, and the last observations of the episodes that ended."""
        # A long dot product would wake NumPy's threads, which then compete with PyTorch's for a tenth of a second.
        row = int(np.abs(rewards).argmax())  # the first NaN, if there is one
        if not abs(reward := rewards[row]) <= self._max_reward:
            why = f", which is too large for {self._envs.dtype}" if math.isfinite(reward) else ""
            raise BadValue(f"reward is {reward}{why}").at(row)
        for ending in endings:
            for field, problem, passes in self._checks:
                if not passes(ending.final[field]):
                    raise BadValue(problem).at(ending.row)

    def check_seen(self, seen: Sequence[Array], acts: bool = True) -> None:
        """Check [N, ...] fields, ordered as `Envs.seen`. If the policy `acts` on them, a mask may not be empty."""
        for field, problem, passes in self._checks:
            if not passes(seen[field]):
                raise BadValue(problem).at([bool(passes(row)) for row in seen[field]].index(False))
        if acts and self._envs.mask_source and (stuck := self._envs.masks.stuck(seen[-1])).any():
            problem = "the action mask allows no action, but the episode has not ended"
            raise BadValue(problem).at(stuck.tolist().index(True))
