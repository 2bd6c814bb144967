"""One search's trials, whatever proposes their settings."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from lit_rl.runs.outputs import PathLike
from lit_rl.tuning.space import SearchSpace
from lit_rl.tuning.trials import Log, Objective, Trial, run
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.checks import Count

MAX_TRIALS = 1_000_000
PATIENCE = 5
"""A search ends once so many of its trials have raised, and none has given a number."""


class BudgetSpent(InputError):
    """A step would have been one trial too many."""


class History:
    """Runs trials within a budget, and keeps them.

    Args:
        objective: From a dict of settings to the loss.
        space: For each setting, `{low, high, log, integer}` or `{choices}`.
        trials: The budget, which includes the trials in `log`. A trial beyond it raises `BudgetSpent`.
        initial: The first trial's settings.
        log: A file that keeps the trials. One that already has some is refused, unless `resume` is set.
        resume: Continue the search in `log`, if there is one.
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
        log: PathLike | None = None,
        resume: bool = False,
        seed: Count = 0,
        name: str = "",
        on_trial: Callable[[Trial, Trial | None], None] | None = None,
    ) -> None:
        self.objective, self.space, self.on_trial = objective, SearchSpace(space), on_trial
        self.budget = checks.count("trials", trials, high=MAX_TRIALS)
        self.seed = checks.count("seed", seed, 0, 2**32 - 1)
        self.initial = None if initial is None else dict(initial)
        if initial is not None:
            self.space.action(initial)
        ranges = {key: each._asdict() for key, each in self.space.ranges.items()}
        if checks.choice("resume", resume, True, False) and log is None:
            raise InputError("`resume` needs the `log` of the search to continue.")
        self.log = None if log is None else Log(log, {"objective": name, "space": ranges}, resume)
        self.trials: list[Trial] = list(self.log.trials) if self.log else []
        """Every trial so far, logged ones included."""
        for trial in self.trials:
            self.space.action(trial.settings)
        self.best = best_of(*self.trials)
        self._raised = 0 if self.best is None else None
        """How many trials have raised since this object was made, or None once any has not."""

    @property
    def is_spent(self) -> bool:
        return len(self.trials) >= self.budget

    def attempt(self, settings: dict[str, Any]) -> Trial:
        """Run one more trial."""
        if self.is_spent:
            raise BudgetSpent(f"The budget of {self.budget} trials is spent.")
        self.trials.append(trial := run(self.objective, len(self.trials) + 1, settings, self.seed))
        self.best = best_of(self.best, trial)
        if self.log:
            self.log.append(trial)
        if self.on_trial:
            self.on_trial(trial, self.best)
        self._raised = self._raised + 1 if trial.has_raised and self._raised is not None else None
        if self._raised == PATIENCE:
            raise self.failure()
        return trial

    def failure(self) -> InputError:
        """The error of a search in which no trial has succeeded."""
        advice = f" Once that is mended, start a new log: {self.log.path} keeps these failures." if self.log else ""
        return InputError(f"All {len(self.trials)} trials failed. The last: {self.trials[-1].error}.{advice}")


def best_of(*trials: Trial | None) -> Trial | None:
    """The first with the lowest loss, or None if all have failed."""
    return min((trial for trial in trials if trial and trial.loss is not None), key=attrgetter("loss"), default=None)
