"""One training run of a sweep, in a folder of its own."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Callback, LightningModule, Trainer

from lit_rl.checkpoints.writing import write_whole
from lit_rl.runs.layout import STATUS, strict_json
from lit_rl.runs.learner import learner
from lit_rl.runs.status import outcome, read_status

type Fit = Callable[[Sequence[str], Sequence[Callback]], None]
"""Runs `lit-rl` with these words, and with further callbacks."""

STAGES = 10
"""A run is compared with others once in each of so many parts of it."""


class Failed(Exception):
    """A run has ended in an error, or without its score."""


class Pruned(Exception):
    """A run was stopped because others were better at the same stage."""


class Runner(NamedTuple):
    """Trains with the `flags` that all runs share. A run's score is the last value of `monitor`."""

    fit: Fit
    flags: Sequence[str]
    monitor: str

    def run(
        self, folder: Path, settings: Mapping[str, Any], judge: Callable[[int, float], bool] | None = None
    ) -> float:
        """Start or continue a run. `judge` gets each stage and its score, and says whether to stop."""
        watcher, status = _Watcher(self.monitor, judge), read_status(str(folder))
        if not status or status["state"] not in ("completed", "pruned"):
            self._fit(folder, settings, watcher)
            status = read_status(str(folder)) or {}
        if watcher.has_stopped or status["state"] == "pruned":
            write_whole(f"{folder}/{STATUS}", strict_json(status | {"state": "pruned"}, indent=2))
            raise Pruned
        if (score := status["metrics"].get(self.monitor)) is None or not math.isfinite(score):
            raise Failed(f"The run in {folder} has no finite {self.monitor}.")
        return float(score)

    def _fit(self, folder: Path, settings: Mapping[str, Any], watcher: Callback) -> None:
        own = [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]
        words = [
            "fit",
            "--trainer.enable_progress_bar=false",
            *self.flags,
            *own,
            "--trainer.devices=1",
            f"--run_dir={folder}",
        ]
        folder.parent.mkdir(parents=True, exist_ok=True)
        log = folder.with_suffix(".log")
        try:
            with log.open("a", encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(file):
                self.fit(words, [watcher])
        except (Exception, SystemExit) as error:
            if (cause := outcome(error))[0] == "interrupted":
                raise
            # The parser prints its message, and then leaves with a number.
            is_parser = isinstance(error, SystemExit) and isinstance(error.code, int)
            message = log.read_text("utf-8").rpartition("error: ")[2].strip() if is_parser else cause[1]
            if not (folder / STATUS).exists():  # it was refused before it began
                write_whole(f"{folder}/{STATUS}", strict_json({"state": "failed", "error": message}, indent=2))
            raise Failed(message) from error


class _Watcher(Callback):
    def __init__(self, monitor: str, judge: Callable[[int, float], bool] | None) -> None:
        self._monitor, self._judge, self._stage = monitor, judge, 0
        self.has_stopped = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        budget, score = learner(pl_module).budget, trainer.callback_metrics.get(self._monitor)
        if (
            self._judge
            and score is not None
            and self._stage < (stage := STAGES * budget.spent // budget.total) < STAGES
        ):
            self._stage = stage
            if self._judge(stage, float(score)):
                trainer.should_stop = self.has_stopped = True
