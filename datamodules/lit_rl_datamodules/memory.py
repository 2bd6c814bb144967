"""Where a large buffer fits."""

from pathlib import Path

import psutil
import torch

from lit_rl_datamodules.checks import InputError

DEVICE_SHARE = 0.7
"""How much of a GPU's free memory a buffer may take. The rest is for the updates."""

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def place_buffer(size: int, wanted: torch.device, ranks_here: int = 1) -> torch.device:
    """`wanted` if it has room for `size` bytes, or else the CPU, whose memory `ranks_here` processes share."""
    if wanted.type == "cuda" and size <= DEVICE_SHARE * torch.cuda.mem_get_info(wanted)[0]:
        return wanted
    free = free_memory() / ranks_here
    if size > free:
        raise InputError(
            f"The replay buffer needs {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
            f"{' for each rank' if ranks_here > 1 else ''}. Lower `buffer_size`."
        )
    return torch.device("cpu")


def free_memory() -> int:
    """The bytes that this process can still take."""
    free: int = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(free, int(limit) - int(psutil.Process().memory_info().rss))
    return free
