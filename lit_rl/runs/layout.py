"""The names of the files in a run's folder, and the JSON in which other programs can follow the run."""

import json
import math
from typing import Any

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
UNDONE = "metrics_undone.jsonl"
"""The rows that were past the checkpoint from which a run continued."""
STATUS = "status.json"
CHECKPOINTS, SNAPSHOTS = "checkpoints", "snapshots"
BEST, LAST = f"{CHECKPOINTS}/best.ckpt", f"{CHECKPOINTS}/last.ckpt"
OLD_CONFIG = "config_until_{:09d}.yaml"
"""The settings up to the step at which a continued run changed them."""
EARLIER = "earlier"
"""Holds a numbered folder for each attempt that ended before its first save."""

STEPS, SECONDS = AXES = ("env_steps", "seconds")
"""The keys that every row of `metrics.jsonl` has."""

Row = dict[str, Any]


def strict_json(value: Any, indent: int | None = None) -> bytes:
    """JSON and a line break. NaN and infinity, which JSON lacks, become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda name: None)
    return json.dumps(finite, indent=indent).encode() + b"\n"


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def parse_row(line: bytes) -> Row | None:
    """A line of `metrics.jsonl`, or None if it is not a whole row."""
    try:
        row = json.loads(line)
    except ValueError, RecursionError:
        return None
    return row if isinstance(row, dict) and all(is_number(row.get(key)) for key in AXES) else None
