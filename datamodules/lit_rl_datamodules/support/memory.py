"""Whether and where something large fits."""

import gc
import sys
from pathlib import Path

import psutil
import torch

from lit_rl_datamodules.checks import InputError

DEVICE_SHARE = 0.7
"""How much of a GPU's free memory a buffer may take. The rest is for the updates."""

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
LARGE_BUFFER = 10**8
"""Before a buffer of this many bytes is placed, a garbage collection is worth its time."""


def place_buffer(size: int, wanted: torch.device, ranks_here: int = 1) -> torch.device:
    """`wanted` if it has room for `size` bytes, or else the CPU, whose memory `ranks_here` processes share."""
    if size >= LARGE_BUFFER:
        gc.collect()  # a dropped model and its Trainer refer to each other, and so would keep their buffer for long
    if wanted.type == "cuda" and size <= DEVICE_SHARE * torch.cuda.mem_get_info(wanted)[0]:
        return wanted
    free = min(psutil.virtual_memory().available, _container_limit() - psutil.Process().memory_info().rss) / ranks_here
    if size > free:
        raise InputError(
            f"The replay buffer needs {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
            f"{' for each rank' if ranks_here > 1 else ''}. Lower `buffer_size`."
        )
    return torch.device("cpu")


def check_fits(size: float, subject: str, advice: str, device: torch.device | None = None) -> None:
    """Refuse what needs at least `size` bytes, if `device` or the machine does not have them even when it is idle."""
    if device is not None and device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
    else:
        total = min(psutil.virtual_memory().total, _container_limit())
    if size > total:
        raise InputError(
            f"{subject} would need over {size / 1e9:,.1f} GB of memory, and there are {total / 1e9:,.1f} GB. {advice}."
        )


def _container_limit() -> int:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return int(limit) if limit.isdigit() else sys.maxsize
