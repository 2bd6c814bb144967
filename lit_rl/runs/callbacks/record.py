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
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from lit_rl.checkpoints.format import Checkpoint
from lit_rl.checkpoints.writing import write_whole
from lit_rl.runs.continuation import is_dev_run
from lit_rl.runs.earlier import Earlier
from lit_rl.runs.layout import SECONDS, STATUS, STEPS, strict_json
from lit_rl.runs.learner import learner
from lit_rl.runs.rows import RowLogger
from lit_rl.runs.status import claim, outcome, read_status
from lit_rl.runs.versions import logger_folder
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.paths import local_path

LOCAL_SECONDS, REMOTE_SECONDS = 1.0, 30.0
"""The least time between two updates of the files, on this machine and at a URL."""
_SEEN_BY_A_PARENT = (ProcessExitedException, ProcessRaisedException, KeyboardInterrupt)
"""Under `ddp_spawn`, only the ranks' parent is told of an exception."""
_RUN_OF: WeakKeyDictionary[LightningModule, str] = WeakKeyDictionary()
"""The id of each model's latest run, which a second `fit` continues from memory."""


class Record(Callback):
    """During `fit`, rank 0 locks the run's folder and keeps `metrics.jsonl` and `status.json` in it.

    It refuses to overwrite another run. A start that is refused, or has nothing to train, leaves the folder as it is.

    Args:
        folder: The run's folder. None stands for that of the first logger.
        best: The callback whose file the status names as the best.
        last: The one whose file it names as the last.
    """

    def __init__(self, folder: str | None, best: ModelCheckpoint, last: ModelCheckpoint) -> None:
        self.folder, self._best, self._last = folder, best, last
        self.continues = False
        """Whether the run is the one that the folder already held."""
        self._created = time.time()
        self._run_id: str
        self._lock: ExitStack | None = None
        """Holds the folder's lock, and whatever else is undone when the run ends."""
        self._rows: RowLogger | None = None
        self._saved: dict[str, Any] = {}
        """From the checkpoint that the run continues: its id, its seconds so far and its open row."""

    @property
    def active(self) -> bool:
        """Whether this process writes to the folder now."""
        return self._lock is not None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self._claim(trainer) and self._earlier.is_free:
            self._write_status(trainer, "training")

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved = Checkpoint(checkpoint).record

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refusal = None
        try:
            if self.active:
                self._admit(os.fspath(trainer.ckpt_path) if trainer.ckpt_path else None, pl_module)
        except InputError as error:
            refusal = str(error)
        if refusal := trainer.strategy.broadcast(refusal):  # every rank must stop, or the others would wait for rank 0
            raise InputError(refusal)

    def _admit(self, ckpt_path: str | None, pl_module: LightningModule) -> None:
        """Continue the folder's run, or make room for a new one. Anything else raises `InputError`."""
        run_id = self._saved.get("run") if ckpt_path else _RUN_OF.get(pl_module)
        self._first_step = learner(pl_module).env_steps
        self.continues = self._earlier.is_continued_by(ckpt_path, run_id, self._first_step)
        if self.continues:
            self._run_id = run_id or self._earlier.status.get("run") or self._run_id
        else:
            self._earlier.check_room(ckpt_path)
            self._earlier.set_aside()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._lock:
            return
        _RUN_OF[pl_module] = self._run_id
        budget = learner(pl_module).budget
        if self._earlier.status.get("state") == "completed" and budget.spent >= budget.total:
            return  # nothing is left to train, so the files stay as they are
        self._rows, self._next_update = RowLogger(str(self.folder), trainer, self._saved), 0.0
        self._lock.callback(setattr, trainer, "loggers", trainer.loggers)
        trainer.loggers = [*trainer.loggers, self._rows]
        if not self._earlier.is_free:
            self._write_status(trainer, "training")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self._rows and (now := time.monotonic()) >= self._next_update:
            self._next_update = now + self._period
            self._pace.append((now, learner(pl_module).budget.spent))
            self._rows.flush()
            with suppress(PermissionError):  # on Windows a reader can block the file, which must not end the run
                self._write_status(trainer, "training")

    on_train_epoch_start = on_train_batch_end  # validation and saving may have taken long

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._rows:
            Checkpoint(checkpoint).record = self._rows.state() | {"run": self._run_id}
        elif pl_module in _RUN_OF:  # a save after the run
            Checkpoint(checkpoint).record = {"run": _RUN_OF[pl_module]}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(trainer, "completed")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn != "fit":
            return
        # What goes wrong here must not hide the exception. The folder may be full, or another process's.
        with suppress(OSError, InputError):
            if self.active or not isinstance(exception, _SEEN_BY_A_PARENT):
                self._claim(trainer)  # an environment can fail before `setup`
                self._end(trainer, *outcome(exception), refused=isinstance(exception, InputError))
            elif self.folder and trainer.is_global_zero:
                _conclude(self.folder, self._created, *outcome(exception))

    def _claim(self, trainer: Trainer) -> bool:
        """On rank 0, lock the folder and look at what it holds. Return whether this process now writes to it."""
        if not self._lock and trainer.is_global_zero and not is_dev_run(trainer):
            self.folder = self.folder or run_folder(trainer)
            self._period = LOCAL_SECONDS if local_path(self.folder) else REMOTE_SECONDS
            self._lock, self._saved = claim(self.folder), {}
            self._earlier, self._run_id, self.continues = Earlier(self.folder), uuid.uuid4().hex, False
            self._pace: deque[tuple[float, int]] = deque(maxlen=300)
            """The time and the budget spent at the latest updates."""
        return self.active

    def _end(self, trainer: Trainer, state: str, error: str | None = None, refused: bool = False) -> None:
        """Write the last rows and status, and unlock. A start that was `refused` puts the earlier status back."""
        if not self._lock:
            return
        with self._lock:
            self._lock.callback(self._forget)
            if not (self._rows or self._earlier.is_free):
                return  # the status is still that of the earlier run
            steps = learner(trainer.lightning_module).env_steps
            try:
                if self._rows:
                    self._rows.flush(ending=True)
            finally:
                if refused and self.continues and self._earlier.status and steps == self._first_step:
                    write_whole(f"{self.folder}/{STATUS}", self._earlier.status_file)
                else:
                    self._write_status(trainer, state, error)

    def _forget(self) -> None:
        self._lock = self._rows = None

    def _write_status(self, trainer: Trainer, state: str, error: str | None = None) -> None:
        model = learner(trainer.lightning_module)
        rows, budget = self._rows, model.budget
        status = {
            "state": state,
            "error": error,
            STEPS: model.env_steps,
            "progress": min(1.0, budget.spent / budget.total),
            "budget": {"unit": budget.unit, "spent": budget.spent, "total": budget.total},
            SECONDS: rows.seconds if rows else None,
            "seconds_left": self._seconds_left(budget.total) if state == "training" else None,
            "best": _describe_best(self._best),
            "last": self._last.best_model_path or None,
            "metrics": rows.latest if rows else {},
            "accelerator": trainer.strategy.root_device.type,
            "ranks": trainer.world_size,
            "precision": trainer.precision,
            "run": self._run_id,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "updated": round(time.time(), 3),
        }
        write_whole(f"{self.folder}/{STATUS}", strict_json(status, indent=2))

    def _seconds_left(self, total: int) -> float | None:
        """The time left at the pace of the last few minutes. The first cycle, which may compile, does not count."""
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


def _describe_best(saver: ModelCheckpoint) -> dict[str, Any] | None:
    if saver.best_model_score is None:
        return None
    score = float(saver.best_model_score)
    return {"path": saver.best_model_path, "monitor": saver.monitor, "mode": saver.mode, "score": score}
