"""Keeps Lightning's advertisements, and its lines that tell a user nothing, out of the output."""

import logging
import re

_DROPPED = re.compile(
    r"💡 Tip: "
    r"|[GT]PU available: False"
    r"|LOCAL_RANK: \d+ - CUDA_VISIBLE_DEVICES"
    r"|You are using a CUDA device .* that has Tensor Cores"
    r"|`weights_only` was not set"  # it is about what a save includes, and reads like a matter of safety
    r"|Restoring states from"  # "Restored all states from" follows
)
_LOGGERS = (
    "lightning.fabric.utilities.rank_zero",
    "lightning.pytorch.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
    "lightning.pytorch.trainer.connectors.checkpoint_connector",
)


def drop_idle_lines() -> None:
    """For the whole process, since a Trainer prints them before it meets any of our code. Warnings all pass."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_is_kept)


def _is_kept(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or not _DROPPED.match(str(record.msg))
