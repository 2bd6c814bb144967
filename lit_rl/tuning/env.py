"""The environment whose steps are trials."""

import bisect
import math
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from lit_rl.runs.outputs import PathLike
from lit_rl.tuning.space import SearchSpace
from lit_rl.tuning.trials import Log, Objective, Trial, run
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.checks import Count

MAX_TRIALS = 1_000_000
NEW_BEST = 0.5
FAILED = -0.5


class BudgetSpent(InputError):
    """A step would have been one trial too many."""


class SearchEnv(gym.Env[NDArray[np.float32], NDArray[np.float32]]):
    """An action proposes settings. The observation has the last settings, the best ones, and the scores of both.

    A score is between 0 and 1. A reward is the trial's score, plus 0.5 for a new best; a failure earns -0.5.

    Args:
        objective: From a dict of settings to the loss.
        space: For each setting, `{low, high, log, integer}` or `{choices}`.
        trials: The budget, which includes the trials in `log`. A step beyond it raises `BudgetSpent`.
        initial: The first trial's settings, and the last ones in each episode's first observation.
        episode_length: Trials in an episode.
        reward: With "rank" a score is the squared share of the trials so far that were worse, whatever the losses'
            scale and sign. With "inverse" it is 1 / (1 + loss).
        log: A file that keeps the trials. One that already has some is refused, unless `resume` is set.
        resume: Continue the search in `log`, if there is one. Steps get its trials without running them again.
        seed: With a trial's number, this seeds the global generators while the objective runs.
        name: The objective's name, which a log must match.
        on_trial: Called with each new trial and the best so far.
    """

    def __init__(
        self,
        objective: Objective,
        space: Mapping[str, Any],
        trials: Count,
        *,
        initial: Mapping[str, Any] | None = None,
        episode_length: Count = 4,
        reward: Literal["rank", "inverse"] = "rank",
        log: PathLike | None = None,
        resume: bool = False,
        seed: Count = 0,
        name: str = "",
        on_trial: Callable[[Trial, Trial | None], None] | None = None,
    ) -> None:
        self.objective, self.space, self.on_trial = objective, SearchSpace(space), on_trial
        self.budget = checks.count("trials", trials, high=MAX_TRIALS)
        self.episode_length = checks.count("episode_length", episode_length)
        self.reward = checks.choice("reward", reward, "rank", "inverse")
        self.trial_seed = checks.count("seed", seed, 0, 2**32 - 1)
        self.initial, size = None if initial is None else dict(initial), len(self.space.ranges)
        self._start = [0.0] * size if initial is None else self.space.action(initial)
        self.action_space = spaces.Box(-1, 1, (size,), np.float32)
        self.observation_space = spaces.Box(-1, 1, (2 * size + 2,), np.float32)
        ranges = {key: each._asdict() for key, each in self.space.ranges.items()}
        if checks.choice("resume", resume, True, False) and log is None:
            raise InputError("`resume` needs the `log` of the search to continue.")
        self.log = None if log is None else Log(log, {"objective": name, "space": ranges}, resume)
        self.trials: list[Trial] = list(self.log.trials) if self.log else []
        """Every trial so far, logged ones included."""
        for trial in self.trials:
            self.space.action(trial.settings)
        self._known, self._age = 0, 0
        """How many trials the agent has been shown, and how many in this episode."""
        self._losses: list[float] = []
        """Those of the trials shown, in rising order. A failure counts as infinity."""
        self._best: Trial | None = None

    @property
    def best(self) -> Trial | None:
        """The first trial with the lowest loss."""
        return _best_of(*self.trials)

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
        if len(self.trials) >= self.budget:
            raise BudgetSpent(f"The budget of {self.budget} trials is spent.")
        self.trials.append(trial := run(self.objective, len(self.trials) + 1, settings, self.trial_seed))
        if self.log:
            self.log.append(trial)
        if self.on_trial:
            self.on_trial(trial, _best_of(self._best, trial))
        return trial

    def _show(self, trial: Trial) -> None:
        """Count a trial among those that the agent knows, by which the scores and the best one go."""
        self._known, self._best = self._known + 1, _best_of(self._best, trial)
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


def _best_of(*trials: Trial | None) -> Trial | None:
    """The first with the lowest loss, or None if all have failed."""
    return min((trial for trial in trials if trial and trial.loss is not None), key=attrgetter("loss"), default=None)
