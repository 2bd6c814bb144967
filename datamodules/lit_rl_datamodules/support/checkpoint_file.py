"""Reading checkpoint files safely."""

import io
import os
import re
import sys
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import torch
from lightning import LightningDataModule

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.support.paths import local_path, locate

type Source = str | os.PathLike[str] | IO[bytes] | dict[str, Any]

KEY = "lit_rl"
"""The entry that marks a checkpoint as ours. It holds the format, the algorithm and the run's settings."""
DATA_KEY = LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY
FORMAT = 1


def read_checkpoint(source: Source) -> dict[str, Any]:
    """A lit_rl checkpoint from a path, a URL, an open file or memory."""
    return check_format(source) if isinstance(source, dict) else check_format(read_plain(source), str(source))


def read_plain(source: Any, weights_only: bool = True) -> Any:
    """Load a file onto the CPU, by default as plain data only. A local file's tensors stay on disk until used."""
    try:
        if not isinstance(source, str | os.PathLike):
            file = source
        elif path := local_path(source):
            check_undamaged(path)
            # Windows cannot replace a file that is mapped, as the next save of a resumed run must.
            return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=sys.platform != "win32")
        else:
            filesystem, inside = locate(source)
            file = io.BytesIO(filesystem.cat_file(inside))
        start = file.tell()
        _check_sums(file, str(source))
        file.seek(start)
        return torch.load(file, map_location="cpu", weights_only=weights_only)
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"The checkpoint {source} cannot be opened: {error.strerror or 'not found'}.") from error
    except Exception as error:  # a damaged file fails in many ways, from KeyError to UnpicklingError
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(f"{source} holds a {refused[1]}, and only plain data is safe to load.") from error
        if "://" in str(source) and type(error).__module__.startswith("aiohttp"):
            raise InputError(f"The checkpoint {source} cannot be fetched: {error}") from error
        raise InputError(f"{source} is not a lit_rl checkpoint, or it is damaged or cut short.") from error


def check_undamaged(path: Path) -> None:
    """Refuse a local checkpoint whose bytes are not those that were written, which `torch.load` does not notice."""
    status = path.stat()
    _check_version(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=8)
def _check_version(path: Path, version: tuple[int, ...]) -> None:
    """A command opens its checkpoint several times, and reads all of each `version` only once."""
    _check_sums(path, str(path))


def _check_sums(file: Path | IO[bytes], name: str) -> None:
    with zipfile.ZipFile(file) as archive:
        if "policy.pth" in archive.namelist():
            raise InputError(
                f"{name} is from Stable-Baselines3. Convert it with `lit-rl import --sb3 {name} --env ID`."
            )
        has_sums = any(member.CRC for member in archive.infolist())  # `set_crc32_options(False)` leaves them out
        if has_sums and (damaged := archive.testzip()):  # this reads a megabyte at a time
            raise InputError(f"The checkpoint {name} is damaged: the CRC of its part {damaged} is wrong.")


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
