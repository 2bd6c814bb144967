"""Reading checkpoint files safely."""

import io
import os
import re
from typing import IO, Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning import LightningDataModule, LightningModule

from lit_rl_datamodules.checks import InputError

type Source = str | os.PathLike[str] | IO[bytes] | dict[str, Any]

KEY = "lit_rl"
"""The entry that marks a checkpoint as ours. It holds the format, the algorithm and the run's settings."""
MODEL_KEY = LightningModule.CHECKPOINT_HYPER_PARAMS_KEY
DATA_KEY = LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY
RUN_KEY = "lit_rl_run"
"""The entry with each rank's generators, episodes in progress and replay."""
FORMAT = 1


def read_checkpoint(source: Source) -> dict[str, Any]:
    """A lit_rl checkpoint from a path, a URL, an open file or memory."""
    return check_format(source) if isinstance(source, dict) else check_format(read_plain(source), str(source))


def read_plain(source: Any) -> Any:
    """Load a file onto the CPU, as plain data only. A local file's tensors are read only when they are used."""
    try:
        if not isinstance(source, str | os.PathLike):
            return torch.load(source, map_location="cpu", weights_only=True)
        filesystem, path = fsspec.url_to_fs(os.fspath(source))
        if isinstance(filesystem, LocalFileSystem):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return torch.load(io.BytesIO(filesystem.cat_file(path)), map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"The checkpoint {source} cannot be opened: {error.strerror or 'not found'}.") from error
    except Exception as error:  # a damaged file fails in many ways, from KeyError to UnpicklingError
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(f"{source} holds a {refused[1]}, and only plain data is safe to load.") from error
        if "://" in str(source) and type(error).__module__.startswith("aiohttp"):
            raise InputError(f"The checkpoint {source} cannot be fetched: {error}") from error
        raise InputError(f"{source} is not a lit_rl checkpoint, or it is damaged or cut short.") from error


def check_format(checkpoint: Any, name: str = "The file") -> dict[str, Any]:
    header = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(header, dict):
        raise InputError(f"{name} is not a lit_rl checkpoint.")
    if header.get("format") != FORMAT:
        raise InputError(
            f"{name} has checkpoint format {header.get('format')}, and this lit_rl reads format {FORMAT}. "
            "Upgrade lit_rl."
        )
    return dict(checkpoint)
