"""The callback through which a run can be followed from outside."""

import os
import socket
import time
import uuid
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakKeyDictionary

from lightning import Callback, LightningModule, Trainer
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from lit_rl.checkpoints.writing import write_whole
from lit_rl.runs.callbacks.keepers import Best, Last
from lit_rl.runs.earlier import Earlier
from lit_rl.runs.layout import SECONDS, STATUS, STEPS, strict_json
from lit_rl.runs.lock import claim
from lit_rl.runs.rows import RowLogger
from lit_rl.runs.status import outcome, read_status
from lit_rl.runs.versions import logger_folder
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.paths import local_path

RECORD_KEY = "lit_rl_record"
"""The checkpoint's entry with the id of the run, the seconds so far and the open row."""
LOCAL_SECONDS, REMOTE_SECONDS = 1.0, 30.0
"""The least time between two updates of the files."""
_SEEN_BY_A_PARENT = (ProcessExitedException, ProcessRaisedException, KeyboardInterrupt)
"""Under `ddp_spawn`, only the ranks' parent is told of an exception."""
_RUN_OF: WeakKeyDictionary[LightningModule, str] = WeakKeyDictionary()
"""The id of each model's latest run, which a second `fit` continues from memory."""


class Record(Callback):
    """During `fit`, rank 0 locks the run's folder and keeps `metrics.jsonl` and `status.json` in it.

    It refuses to overwrite another run. A start that is refused, or has nothing to train, leaves the folder as it is.

    Args:
        folder: The run's folder. The default is that of the first logger.
    """

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder
        self.continues = False
        """Whether the run is the one that the folder already held."""
        self._made = time.time()
        self._run: str
        self._held: ExitStack | None = None
        self._rows: RowLogger | None = None
        self._saved: dict[str, Any] = {}
        self._due = 0.0
        self._pace: deque[tuple[float, int]] = deque(maxlen=300)
        """The time and the budget spent at the latest updates."""

    @property
    def active(self) -> bool:
        """Whether this process writes to the folder now."""
        return self._held is not None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit" and self._open(trainer) and self._earlier.is_free:
            self._write_status(trainer, "training")

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(RECORD_KEY, {})

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        refusal = None
        try:
            if self.active:
                self._enter(os.fspath(trainer.ckpt_path) if trainer.ckpt_path else None, pl_module)
        except InputError as error:
            refusal = str(error)
        if refusal := trainer.strategy.broadcast(refusal):
            raise InputError(refusal)

    def _enter(self, ckpt_path: str | None, model: Any) -> None:
        run = self._saved.get("run") if ckpt_path else _RUN_OF.get(model)
        self.continues = self._earlier.is_continued_by(ckpt_path, run, model.env_steps)
        if self.continues:
            self._run = run or self._earlier.status.get("run") or self._run
        else:
            self._earlier.check_room(ckpt_path)
            self._earlier.set_aside()
        self._start = model.env_steps

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._held:
            return
        _RUN_OF[pl_module] = self._run
        if self._earlier.status.get("state") == "completed" and pl_module.budget.spent >= pl_module.budget.total:
            return
        self._rows = RowLogger(str(self.folder), trainer, self._saved)
        self._held.callback(setattr, trainer, "loggers", trainer.loggers)
        trainer.loggers = [*trainer.loggers, self._rows]
        if not self._earlier.is_free:
            self._write_status(trainer, "training")

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        if self._rows and (now := time.monotonic()) >= self._due:
            self._due = now + self._period
            self._pace.append((now, pl_module.budget.spent))
            self._rows.flush()
            with suppress(PermissionError):  # on Windows a reader holds it up, which must not end the run
                self._write_status(trainer, "training")

    on_train_epoch_start = on_train_batch_end  # validation and saving may have taken long

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._rows:
            checkpoint[RECORD_KEY] = self._rows.state() | {"run": self._run}
        elif pl_module in _RUN_OF:  # a save after the run
            checkpoint[RECORD_KEY] = {"run": _RUN_OF[pl_module]}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(trainer, "completed")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn != "fit":
            return
        # What goes wrong here must not hide the exception. The folder may be full, or another process's.
        with suppress(OSError, InputError):
            if self.active or not isinstance(exception, _SEEN_BY_A_PARENT):
                self._open(trainer)  # an environment can fail before `setup`
                self._end(trainer, *outcome(exception), refused=isinstance(exception, InputError))
            elif self.folder and trainer.is_global_zero:
                _conclude(self.folder, self._made, *outcome(exception))

    def _open(self, trainer: Trainer) -> bool:
        if not self._held and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.folder = self.folder or run_folder(trainer)
            self._period = LOCAL_SECONDS if local_path(self.folder) else REMOTE_SECONDS
            self._held, self._saved, self._due = claim(self.folder), {}, 0.0
            self._earlier, self._run, self.continues = Earlier(self.folder), uuid.uuid4().hex, False
            self._pace.clear()
        return self.active

    def _end(self, trainer: Trainer, state: str, error: str | None = None, refused: bool = False) -> None:
        if not self._held:
            return
        with self._held:
            self._held.callback(self._forget)
            if not (self._rows or self._earlier.is_free):
                return  # the status is still that of the earlier run
            model: Any = trainer.lightning_module
            try:
                if self._rows:
                    self._rows.flush(ending=True)
            finally:
                if refused and self.continues and self._earlier.status and model.env_steps == self._start:
                    write_whole(f"{self.folder}/{STATUS}", self._earlier.status_file)
                else:
                    self._write_status(trainer, state, error)

    def _forget(self) -> None:
        self._held = self._rows = None

    def _write_status(self, trainer: Trainer, state: str, error: str | None = None) -> None:
        model: Any = trainer.lightning_module
        rows, budget = self._rows, model.budget
        savers: dict[type, Any] = {type(saver): saver for saver in trainer.checkpoint_callbacks}
        status = {
            "state": state,
            "error": error,
            STEPS: model.env_steps,
            "progress": min(1.0, budget.spent / budget.total),
            "budget": {"unit": budget.unit, "spent": budget.spent, "total": budget.total},
            SECONDS: rows.seconds if rows else None,
            "seconds_left": self._seconds_left(budget.total) if state == "training" else None,
            "best": _best(savers.get(Best)),
            "last": (Last in savers and savers[Last].best_model_path) or None,
            "metrics": rows.latest if rows else {},
            "accelerator": trainer.strategy.root_device.type,
            "ranks": trainer.world_size,
            "precision": trainer.precision,
            "run": self._run,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "updated": round(time.time(), 3),
        }
        write_whole(f"{self.folder}/{STATUS}", strict_json(status, indent=2))

    def _seconds_left(self, total: int) -> float | None:
        """At the pace of the last few minutes. The first cycle, which may compile, does not count."""
        if len(self._pace) < 3:
            return None
        (then, before), (now, spent) = self._pace[1], self._pace[-1]
        return round(max(0, total - spent) * (now - then) / (spent - before), 1) if spent > before else None


def _conclude(folder: str, since: float, state: str, error: str) -> None:
    """Say how a run ended whose rank 0 could not, and keep the progress that it last wrote."""
    if (status := read_status(folder)) and status["state"] == "killed" and status["updated"] >= since:
        write_whole(f"{folder}/{STATUS}", strict_json(status | {"state": state, "error": error}, indent=2))


def run_folder(trainer: Any) -> str:
    """The folder of the Trainer's `Record`, or else of its first logger, or else its `default_root_dir`."""
    if known := next((each.folder for each in trainer.callbacks if isinstance(each, Record)), None):
        return known
    return logger_folder(trainer.logger, trainer.default_root_dir) if trainer.logger else str(trainer.default_root_dir)


def _best(saver: Best | None) -> dict[str, Any] | None:
    if saver is None or saver.best_model_score is None:
        return None
    score = float(saver.best_model_score)
    return {"path": saver.best_model_path, "monitor": saver.monitor, "mode": saver.mode, "score": score}
