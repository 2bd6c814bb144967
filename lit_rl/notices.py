"""Keeps Lightning's advertisements, and its lines that tell a user nothing, out of the output."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

_DROPPED = re.compile(
    r"💡 Tip: "
    r"|[GT]PU available: False"
    r"|LOCAL_RANK: \d+ - CUDA_VISIBLE_DEVICES"
    r"|You are using a CUDA device .* that has Tensor Cores"
    r"|No CUDA runtime is found"  # from the compiler, on a machine without a GPU
    r"|`weights_only` was not set"  # it is about what a save includes, and reads like a matter of safety
    r"|Restoring states from"  # "Restored all states from" follows
)
RANK_ZERO_LOGGERS = ("lightning.fabric.utilities.rank_zero", "lightning.pytorch.utilities.rank_zero")
"""Where `rank_zero_info` writes, depending on which was imported last."""
_LOGGERS = (
    *RANK_ZERO_LOGGERS,
    "torch.utils.cpp_extension",
    "lightning.pytorch.accelerators.cuda",
    "lightning.pytorch.trainer.connectors.checkpoint_connector",
)


def drop_idle_lines() -> None:
    """For the whole process, since a Trainer prints them before it meets any of our code."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(lambda record: not _DROPPED.match(str(record.msg)))


@contextmanager
def without_notes(up_to: int = logging.INFO) -> Iterator[None]:
    """Log nothing of this level or below."""
    before = logging.root.manager.disable
    logging.disable(max(before, up_to))
    try:
        yield
    finally:
        logging.disable(before)
