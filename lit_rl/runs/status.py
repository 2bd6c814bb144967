"""Whether a folder's run is alive, or how it has ended: by its lock, its `status.json` or an exception."""

import json
import signal
import socket
import traceback
from contextlib import ExitStack
from typing import Any

import psutil
from filelock import FileLock, Timeout
from torch.multiprocessing.spawn import ProcessExitedException

from lit_rl.runs.layout import STATUS
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.paths import local_path, read_bytes

_SIGNALS = {128 + signal.SIGINT: "SIGINT", 128 + signal.SIGTERM: "SIGTERM"}
"""The signal for which a process leaves with each exit code."""


def claim(folder: str) -> ExitStack:
    """Keep other runs out of a local folder until the result is closed, or this process ends in any way."""
    held = ExitStack()
    if path := local_path(folder):
        path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(path / ".lock", blocking=False, thread_local=False))
        except Timeout:
            raise InputError(f"{_owner(folder)} is training in {folder}. Stop it, or use another folder.") from None
        except OSError:
            pass  # the file system has no locks, or it takes no files, which the first write will report
    return held


def _owner(folder: str) -> str:
    status = read_status(folder)
    return f"Process {status['pid']} on {status['host']}" if status and status["state"] == "training" else "A process"


def read_status(folder: str) -> dict[str, Any] | None:
    """A run's `status.json`, whose state is "killed" if the process that was training on this machine has gone."""
    if not (text := read_bytes(path := f"{folder}/{STATUS}")):
        return None
    try:
        status: dict[str, Any] = json.loads(text)
        if status["state"] == "training" and status["host"] == socket.gethostname() and not _writer_lives(status):
            # The process may have ended in good order since the file was read, so the file is read again.
            killed = status | {"state": "killed", "seconds_left": None}
            return killed if read_bytes(path) == text else read_status(folder)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not the status of a lit_rl run: {error!r}") from error
    return status


def _writer_lives(status: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(status["pid"])
        # A process that began after the last update has only inherited the number.
        return process.status() != psutil.STATUS_ZOMBIE and bool(process.create_time() < status["updated"] + 2)
    except psutil.NoSuchProcess:
        return False


def outcome(exception: BaseException) -> tuple[str, str]:
    """The state in which an exception leaves the run, and its cause."""
    if isinstance(exception, KeyboardInterrupt):
        return "interrupted", "SIGINT"
    if isinstance(exception, ProcessExitedException) and exception.exit_code in _SIGNALS:
        return "interrupted", _SIGNALS[exception.exit_code]
    if isinstance(exception, SystemExit) and exception.code in (None, 0, *_SIGNALS):
        return "interrupted", _SIGNALS.get(int(exception.code or 0), type(exception).__name__)
    return "failed", "".join(traceback.format_exception_only(exception)).strip()
