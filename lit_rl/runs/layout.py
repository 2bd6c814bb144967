"""The files through which other programs follow a run: their names, their JSON, and how to read them."""

import json
import math
import socket
from typing import Any

import psutil

from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.paths import locate

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
UNDONE = "metrics_undone.jsonl"
"""The rows that were past the checkpoint from which a run continued."""
STATUS = "status.json"
BEST, LAST, SNAPSHOTS = "checkpoints/best.ckpt", "checkpoints/last.ckpt", "snapshots"
OLD_CONFIG = "config_until_{:09d}.yaml"
"""The settings up to the step at which a continued run changed them."""
EARLIER = "earlier"
"""Holds a numbered folder for each attempt that ended before its first save."""

STEPS, SECONDS = AXES = ("env_steps", "seconds")
"""The keys that every row of `metrics.jsonl` has."""

Row = dict[str, Any]


def strict_json(value: Any, indent: int | None = None) -> bytes:
    """JSON and a line break. NaN and infinity, which JSON lacks, become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False).encode() + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def parse_row(line: bytes) -> Row | None:
    """A line of `metrics.jsonl`, or None if it is not a whole row."""
    try:
        row = json.loads(line)
    except ValueError, RecursionError:
        return None
    return row if isinstance(row, dict) and all(is_number(row.get(key)) for key in AXES) else None


def exists(path: str) -> bool:
    filesystem, inside = locate(path)
    return bool(filesystem.exists(inside))


def read_bytes(path: str) -> bytes:
    """The content of a file or URL. One that does not exist is empty."""
    filesystem, inside = locate(path)
    try:
        return bytes(filesystem.cat_file(inside))
    except FileNotFoundError:
        return b""


def read_status(folder: str) -> dict[str, Any] | None:
    """A run's `status.json`, whose state is "killed" if the process that was training on this machine has gone."""
    if not (text := read_bytes(path := f"{folder}/{STATUS}")):
        return None
    try:
        status: dict[str, Any] = json.loads(text)
        if status["state"] == "training" and status["host"] == socket.gethostname() and not _writer_lives(status):
            # Unless it has ended in good order since the file was read.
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
