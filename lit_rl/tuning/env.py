"""The environment whose steps are trials."""

import bisect
import math
from collections.abc import Mapping
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from lit_rl.tuning.history import History, best_of
from lit_rl.tuning.trials import Objective, Trial
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.checks import Count

NEW_BEST = 0.5
FAILED = -0.5


class SearchEnv(gym.Env[NDArray[np.float32], NDArray[np.float32]]):
    """An action proposes settings. The observation has the last settings, the best ones, and the scores of both.

    A score is between 0 and 1. A reward is the trial's score, plus 0.5 for a new best; a failure earns -0.5.

    Args:
        objective: From a dict of settings to the loss.
        space: For each setting, `{low, high, log, integer}` or `{choices}`.
        trials: The budget, which includes the trials in `log`. A step beyond it raises `BudgetSpent`.
        episode_length: Trials in an episode.
        reward: With "rank" a score is the squared share of the trials so far that were worse, whatever the losses'
            scale and sign. With "inverse" it is 1 / (1 + loss).
        options: `initial`, `log`, `resume`, `seed` and the other keywords of `History`. Each episode's first
            observation has the `initial` settings as the last ones. Steps get logged trials without running them again.
    """

    def __init__(
        self,
        objective: Objective,
        space: Mapping[str, Any],
        trials: Count,
        *,
        episode_length: Count = 4,
        reward: Literal["rank", "inverse"] = "rank",
        **options: Any,
    ) -> None:
        self.episode_length = checks.count("episode_length", episode_length)
        self.reward = checks.choice("reward", reward, "rank", "inverse")
        self.history = History(objective, space, trials, **options)
        self.space, self.trials, self.initial = self.history.space, self.history.trials, self.history.initial
        size = len(self.space.ranges)
        self._start = [0.0] * size if self.initial is None else self.space.action(self.initial)
        self.action_space = spaces.Box(-1, 1, (size,), np.float32)
        self.observation_space = spaces.Box(-1, 1, (2 * size + 2,), np.float32)
        self._known, self._age = 0, 0
        """How many trials the agent has been shown, and how many in this episode."""
        self._losses: list[float] = []
        """Those of the trials shown, in rising order. A failure counts as infinity."""
        self._best: Trial | None = None

    @property
    def best(self) -> Trial | None:
        """The first trial with the lowest loss."""
        return self.history.best

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._age = 0
        return self._observe(self._start, 0.0), {}

    def step(self, action: NDArray[np.float32]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.initial and not self._known:
            self._show(self._trial_for(self.initial))
        before, trial = self._best, self._trial_for(self.space.settings(np.ravel(action).tolist()))
        self._show(trial)
        self._age += 1
        score = self._score(trial)
        reward = FAILED if trial.loss is None else score + NEW_BEST * (self._best is not before)
        info = {} if trial.loss is None else {"loss": trial.loss}
        observation = self._observe(self.space.action(trial.settings), score)
        return observation, reward, self._age >= self.episode_length, False, info

    def _trial_for(self, settings: dict[str, Any]) -> Trial:
        """The logged trial, as long as the agent proposes what it did then. Otherwise a new one."""
        if self._known < len(self.trials):
            logged = self.trials[self._known]
            if np.allclose(self.space.action(logged.settings), self.space.action(settings), 0, 1e-3):
                return logged
            for trial in self.trials[self._known :]:
                self._show(trial)
        return self.history.attempt(settings)

    def _show(self, trial: Trial) -> None:
        """Count a trial among those that the agent knows, by which the scores and the best one go."""
        self._known, self._best = self._known + 1, best_of(self._best, trial)
        bisect.insort(self._losses, math.inf if trial.loss is None else trial.loss)

    def _score(self, trial: Trial | None) -> float:
        if trial is None or trial.loss is None:
            return 0.0
        if self.reward == "inverse":
            if trial.loss < 0:
                raise InputError(f"The 'inverse' reward needs losses from 0 up, not {trial.loss}. Use 'rank'.")
            return 1 / (1 + trial.loss)
        place = (bisect.bisect_left(self._losses, trial.loss) + bisect.bisect_right(self._losses, trial.loss)) / 2
        return (1 - place / len(self._losses)) ** 2

    def _observe(self, last: list[float], score: float) -> NDArray[np.float32]:
        best = self.space.action(self._best.settings) if self._best else self._start
        return np.array([*last, score, *best, self._score(self._best)], np.float32).clip(-1, 1)
