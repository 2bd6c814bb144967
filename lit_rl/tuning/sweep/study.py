"""A sweep's trials in Optuna's storage, which several processes and machines may share."""

import socket
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
import sqlalchemy
import yaml
from optuna.trial import FrozenTrial, TrialState

from lit_rl.runs.layout import CONFIG
from lit_rl.tuning import samplers
from lit_rl.tuning.history import PATIENCE
from lit_rl.tuning.space import SearchSpace
from lit_rl.tuning.sweep.runs import STAGES, Failed, Pruned, Runner
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.extras import advice

HEARTBEAT = 30
"""Seconds. A trial that has missed four is taken for dead, and another takes its place in the budget."""
STARTUP_TRIALS, WARMUP_STAGES = 5, 3
"""Nothing is pruned before so many trials have finished, nor before this stage of a trial's first run."""


@dataclass
class Sweep:
    """All that a worker needs. `lit-rl sweep --help` describes the fields."""

    runner: Runner
    space: SearchSpace
    folder: Path
    trials: int
    seeds: int
    seed: int
    maximize: bool
    prunes: bool
    storage: str | None
    name: str

    def open(self) -> optuna.Study:
        url = self.storage or sqlalchemy.URL.create("sqlite", database=str(self.folder / "study.db")).render_as_string()
        patient = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {"pool_pre_ping": True}
        pruner = (
            optuna.pruners.MedianPruner(STARTUP_TRIALS, WARMUP_STAGES) if self.prunes else optuna.pruners.NopPruner()
        )
        try:
            with samplers.quiet():
                storage = optuna.storages.RDBStorage(
                    url, patient, heartbeat_interval=HEARTBEAT, grace_period=4 * HEARTBEAT
                )
                direction: Any = "maximize" if self.maximize else "minimize"
                return optuna.create_study(
                    storage=storage, pruner=pruner, study_name=self.name, direction=direction, load_if_exists=True
                )
        except (ImportError, sqlalchemy.exc.SQLAlchemyError) as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise InputError(f"--storage cannot be used: {cause}. {advice(error.__cause__)}".rstrip()) from None

    def take_over(self, study: optuna.Study, signature: Mapping[str, Any]) -> None:
        """Refuse another sweep's study, and queue again what this folder's last sweep left unfinished.

        The caller holds the folder's lock, so none of those trials still runs.
        """
        self._tie_folder_to(study)
        for key, value in signature.items():
            if study.user_attrs.get(key, value) != value:
                raise InputError(f"The study {self.name!r} has another {key}. Use another --run_dir.")
            study.set_user_attr(key, value)
        trials = study.get_trials(deepcopy=False)
        continued = {trial.user_attrs.get("continues") for trial in trials}
        for trial in trials:
            if trial.user_attrs.get("owner") == self._owner and trial.number not in continued and not _has_ended(trial):
                if trial.state is TrialState.RUNNING:
                    study.tell(trial.number, state=TrialState.FAIL)
                if trial.params.keys() == self.space.ranges.keys():
                    study.enqueue_trial(trial.params, {"continues": trial.number, "folder": trial.user_attrs["folder"]})

    def _tie_folder_to(self, study: optuna.Study) -> None:
        """The folder's runs are named by the trials' numbers, so another study would take them for its own."""
        own, mark = study.user_attrs.get("id") or uuid.uuid4().hex, self.folder / "study.id"
        if mark.exists() and mark.read_text("utf-8") != own:
            raise InputError(f"{self.folder} holds the runs of another study. Use another --run_dir.")
        study.set_user_attr("id", own)
        mark.write_text(own, "utf-8")

    @property
    def _owner(self) -> str:
        return f"{socket.gethostname()}:{self.folder}"

    def work(self) -> None:
        """Run trials until the study has enough."""
        study = self.open()
        optuna.logging.set_verbosity(optuna.logging.CRITICAL)
        before = len(study.get_trials(deepcopy=False))
        while len(trials := counted(study)) < self.trials or self._drops_dead(study):
            # Earlier failures do not count, since the user may have mended their cause.
            new = [trial.state for trial in trials if trial.number >= before][:PATIENCE]
            if new == [TrialState.FAIL] * PATIENCE:
                return
            with samplers.quiet():
                own = [self.seed, len(study.get_trials(deepcopy=False))]
                study.sampler = optuna.samplers.TPESampler(seed=samplers.seed_from(own), constant_liar=True)
            study.optimize(self._score, n_trials=1, catch=Failed)

    def _drops_dead(self, study: optuna.Study) -> bool:
        """Give up the trials whose machines are silent, and return whether that leaves room in the budget."""
        with samplers.quiet():
            optuna.storages.fail_stale_trials(study)
        return len(counted(study)) < self.trials

    def _score(self, trial: optuna.Trial) -> float:
        # Two workers may have asked for the budget's last trial at once.
        if sum(each.number < trial.number for each in counted(trial.study)) >= self.trials:
            raise Failed("The budget is spent.")
        trial.set_user_attr("owner", self._owner)
        trial.set_user_attr("folder", folder := trial.user_attrs.get("folder", f"trial_{trial.number}"))
        settings, scores = samplers.suggest(trial, self.space), list[float]()

        def judge(stage: int, score: float) -> bool:
            trial.report(fmean([*scores, score]), STAGES * len(scores) + stage)
            return trial.should_prune()

        try:
            for seed in range(self.seed, self.seed + self.seeds):
                place = self.folder / folder / f"seed_{seed}"
                scores.append(self.runner.run(place, settings | {"seed_everything": seed}, judge))
                trial.set_user_attr("scores", scores)
                trial.report(fmean(scores), STAGES * len(scores))
                if len(scores) < self.seeds and trial.should_prune():
                    raise Pruned
        except Pruned:
            _say(trial.number, "pruned")
            raise optuna.TrialPruned from None
        except Failed as failure:
            trial.set_user_attr("error", str(failure))
            _say(trial.number, f"failed, {failure}")
            raise
        trial.set_user_attr("config", yaml.safe_load((place / CONFIG).read_text("utf-8")))
        _say(trial.number, f"{self.runner.monitor} {fmean(scores):.6g}")
        return fmean(scores)

    def best(self, study: optuna.Study) -> FrozenTrial:
        if not (finished := [trial for trial in counted(study) if trial.state is TrialState.COMPLETE]):
            errors = [trial.user_attrs["error"] for trial in counted(study) if "error" in trial.user_attrs]
            raise InputError(f"No trial has finished. {errors[-1] if errors else ''}".rstrip())
        return (max if self.maximize else min)(finished, key=lambda trial: trial.value or 0.0)


def counted(study: optuna.Study) -> list[FrozenTrial]:
    """The trials that have ended by themselves or are running. One that was interrupted costs no budget."""
    return [
        trial for trial in study.get_trials(deepcopy=False) if trial.state is TrialState.RUNNING or _has_ended(trial)
    ]


def _has_ended(trial: FrozenTrial) -> bool:
    return trial.state in (TrialState.COMPLETE, TrialState.PRUNED) or "error" in trial.user_attrs


def _say(number: int, text: str) -> None:
    print(f"trial {number}: {text}", file=sys.stderr, flush=True)
