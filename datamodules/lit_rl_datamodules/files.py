"""Reading checkpoint files safely."""

import os
import re
from typing import IO, Any, TypeAlias

import fsspec
import torch
from lightning import LightningDataModule, LightningModule

from lit_rl_datamodules.checks import InputError

Source: TypeAlias = str | os.PathLike[str] | IO[bytes]

KEY = "lit_rl"
"""The entry that marks a checkpoint as ours. It holds the format, the algorithm and the run's settings."""
MODEL_KEY = LightningModule.CHECKPOINT_HYPER_PARAMS_KEY
DATA_KEY = LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY
FORMAT = 1


def read_checkpoint(source: Source) -> dict[str, Any]:
    """Load a checkpoint from a path, URL or open file onto the CPU, as plain data only."""
    try:
        if isinstance(source, str | os.PathLike):
            filesystem, path = fsspec.url_to_fs(os.fspath(source))
            with filesystem.open(path, "rb") as file:
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        else:
            checkpoint = torch.load(source, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"The checkpoint {source} cannot be opened: {error.strerror or 'not found'}.") from error
    except Exception as error:  # a damaged file fails in many ways, from KeyError to UnpicklingError
        if refused := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            raise InputError(f"{source} holds a {refused[1]}, and only plain data is safe to load.") from error
        raise InputError(f"{source} is not a lit_rl checkpoint, or it is damaged or cut short.") from error
    return check_format(checkpoint, str(source))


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
