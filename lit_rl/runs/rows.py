"""The writer of `metrics.jsonl`."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers.logger import DummyLogger

from lit_rl.checkpoints.writing import write_whole
from lit_rl.runs.layout import AXES, METRICS, SECONDS, STEPS, UNDONE, Row, parse_row, strict_json
from lit_rl.runs.learner import learner
from lit_rl_datamodules.support.paths import local_path, read_bytes


class RowLogger(DummyLogger):
    """Gathers all that is logged at one value of `env_steps` into one row, and appends rows on `flush`.

    A row stays open until the model moves on, because validation and callbacks add to it. A checkpoint therefore
    carries the open row, and all earlier ones are in the file. Its `experiment` ignores every call.

    Args:
        folder: The run's. Rows past the model's step move to another file, since the run is about to repeat them.
        trainer: The Trainer, once it has restored the model.
        saved: The `state` in the checkpoint from which the run continues, if any.
    """

    save_dir: str | None = None
    version: Any = None
    """These two take the place of Lightning's properties, which cannot be assigned."""

    def __init__(self, folder: str, trainer: Trainer, saved: Mapping[str, Any]) -> None:
        super().__init__()
        self._path, self._undone = f"{folder}/{METRICS}", f"{folder}/{UNDONE}"
        self._model = learner(trainer.lightning_module)
        # With these, joining the Trainer's loggers changes neither its `log_dir` nor a progress bar's "v_num".
        self.save_dir, self.version = trainer.default_root_dir, trainer.logger.version if trainer.logger else None
        self._rows: list[Row] = [dict(saved["row"])] if saved.get("row") else []
        """Those that are not in the file yet."""
        self.latest: dict[str, float | None] = {}
        """The latest value of each name."""
        seconds = max(saved.get(SECONDS, 0.0), self._rewind(self._model.env_steps))
        self._origin = time.monotonic() - seconds

    @property
    def seconds(self) -> float:
        """The time spent on the run, without pauses and without work that a kill has lost."""
        return round(time.monotonic() - self._origin, 3)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not (row := self._open_row()):
            self._rows.append(row := {STEPS: self._model.env_steps, SECONDS: self.seconds})
        for name, value in metrics.items():
            if name not in AXES:
                with suppress(TypeError, ValueError, RuntimeError):  # another logger may take more than numbers
                    row[name] = self.latest[name] = float(value)

    def flush(self, ending: bool = False) -> None:
        """Write the rows that are complete. When the run is `ending`, all are."""
        rows = self._rows
        self._rows = [rows.pop()] if self._open_row() and not ending else []
        _append(self._path, b"".join(map(strict_json, rows)))

    def state(self) -> dict[str, Any]:
        """For a checkpoint: the seconds so far and the open row. All earlier rows are written first."""
        self.flush()
        return {SECONDS: self.seconds, "row": dict(self._open_row())}

    def _open_row(self) -> Row:
        """The row of the model's present step. It is empty if nothing has been logged there."""
        return self._rows[-1] if self._rows and self._rows[-1][STEPS] == self._model.env_steps else {}

    def _rewind(self, steps: int) -> float:
        """Keep the whole rows before `steps`, open the one at `steps` again, and return the time of the last."""
        kept, undone, opened = [], [], self._open_row()
        for line in read_bytes(self._path).splitlines():
            if not (row := parse_row(line)):
                continue
            if row[STEPS] > steps:
                undone.append(line + b"\n")
                continue
            self.latest |= row
            if row[STEPS] == steps:
                opened |= row
            else:
                kept.append(line + b"\n")
        _append(self._undone, b"".join(undone))
        write_whole(self._path, b"".join(kept))
        self._rows = [opened] if opened else []
        self.latest |= opened
        self.latest.pop(STEPS, None)
        return self.latest.pop(SECONDS, None) or 0.0


def _append(path: str, lines: bytes) -> None:
    if lines and (local := local_path(path)):
        with local.open("ab") as file:
            file.write(lines)
    elif lines:  # object stores cannot append
        write_whole(path, read_bytes(path) + lines)
