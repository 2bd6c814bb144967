"""Running trials, and the log that keeps them."""

import copy
import json
import math
import os
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl_datamodules import InputError
from lit_rl_datamodules.adapters.base import seed_globals

type Objective = Callable[[dict[str, Any]], Any]

_NOT_FINITE = "The loss is"


class Trial(NamedTuple):
    """A trial that failed has an `error` in place of a `loss`."""

    number: int
    settings: dict[str, Any]
    loss: float | None
    error: str | None
    seconds: float

    @property
    def has_raised(self) -> bool:
        """Whether it failed by an exception, and not by a loss that is not finite."""
        return self.error is not None and not self.error.startswith(_NOT_FINITE)


def run(objective: Objective, number: int, settings: dict[str, Any], seed: int) -> Trial:
    """One trial, with global generators that are seeded for it and restored afterwards."""
    started, loss, error = time.perf_counter(), None, None
    with isolate_rng():
        seed_globals((seed * 1_000_003 + number) % 2**32)
        try:
            loss = float(objective(copy.deepcopy(settings)))
        except (Exception, SystemExit) as failure:
            if isinstance(failure, SystemExit) and _was_stopped(failure):
                raise
            place = traceback.extract_tb(failure.__traceback__)[-1]
            error = f"{type(failure).__name__}: {failure} ({Path(place.filename).name}, line {place.lineno})"
    if loss is not None and not math.isfinite(loss):
        loss, error = None, f"{_NOT_FINITE} {loss}."
    return Trial(number, settings, loss, error, round(time.perf_counter() - started, 4))


def _was_stopped(leaving: SystemExit) -> bool:
    """Whether a Trainer inside the objective left on a signal, as opposed to a script that gave up."""
    return leaving.code in (None, 130, 143) or isinstance(leaving.__context__, KeyboardInterrupt)


def name_of(objective: Any) -> str:
    """What tells the logs of two objectives apart: its `name`, or its code's, with a partial's plain arguments."""
    if isinstance(objective, partial):
        arguments = [objective.args, objective.keywords]
        given = json.dumps(arguments, default=lambda value: type(value).__name__, skipkeys=True)
        return f"{name_of(objective.func)} {given}"
    if isinstance(name := getattr(objective, "name", None), str):
        return name
    name = getattr(objective, "__name__", type(objective).__name__)
    return f"{name} {objective.__code__.co_names}" if name == "<lambda>" else str(name)


class Log:
    """A file of JSON lines: what is searched, and then each trial as it ends. Only `resume` opens one with trials."""

    def __init__(self, path: str | os.PathLike[str], search: Mapping[str, Any], resume: bool) -> None:
        self.path, header = Path(path), json.loads(json.dumps(search))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        content = self.path.read_bytes() if self.path.exists() else b""
        lines = [line for line in content.decode("utf-8-sig", "replace").splitlines() if line.strip()]
        records = [_record(line) for line in lines]
        if records and not (records[0] and records[0].keys() == header.keys()):
            raise InputError(f"{path} exists, but is no log of trials. Choose another file.")
        if len(records) > 1 and not resume:
            raise InputError(
                f"{path} already holds the trials of a search. Continue it with `resume=True` (--resume) if the "
                "objective is unchanged, or choose another file."
            )
        for key in header if records else ():
            if records[0][key] != header[key]:
                raise InputError(
                    f"{path} is the log of a search with another {key}: {records[0][key]}. Choose another file."
                )
        cut_short = bool(records) and not records[-1] and not content.endswith(b"\n")  # by a kill or a full disk
        whole = records[1 : len(records) - cut_short]
        self.trials = [self._trial(number, record) for number, record in enumerate(whole, 1)]
        if cut_short:
            os.truncate(path, content.rfind(b"\n") + 1)
        elif not records or not content.endswith(b"\n"):
            self._write("" if records else json.dumps(header))
        self._size = self.path.stat().st_size

    def append(self, trial: Trial) -> None:
        if self.path.stat().st_size != self._size:
            raise InputError(f"Something else writes to {self.path}. Give each search a log of its own.")
        self._write(json.dumps(trial._asdict()))
        self._size = self.path.stat().st_size

    def _trial(self, number: int, record: dict[str, Any]) -> Trial:
        loss = record.get("loss")
        has_loss = loss is None or (type(loss) in (int, float) and math.isfinite(loss))
        if not (record.keys() == set(Trial._fields) and has_loss and isinstance(record["settings"], dict)):
            raise InputError(f"{self.path}: the line of trial {number} is damaged. Mend it or remove it.")
        return Trial(**record)._replace(number=number)

    def _write(self, line: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
            file.flush()
            os.fsync(file.fileno())


def _record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError, RecursionError:
        return {}
    return record if isinstance(record, dict) else {}
