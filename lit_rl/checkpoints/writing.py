"""Writes that leave either the old file or the whole new one, and checkpoint reads that run no code."""

import glob
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_rl_datamodules.support.checkpoint_file import read_plain
from lit_rl_datamodules.support.paths import local_path

_READER_SECONDS = 10.0
"""How long a file's reader is waited for on Windows."""


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace a file or URL, so that a reader finds either the old content or all of the new."""
    target = local_path(path)
    try:
        with _replacing(target) if target else fsspec.open(path, "wb") as file:
            file.write(content)
    except OSError as error:
        raise _unwritten("The file", path, error) from error


@contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    target.parent.mkdir(parents=True, exist_ok=True)
    for left_by_a_kill in target.parent.glob(f".{glob.escape(target.name)}.*.part"):
        left_by_a_kill.unlink(missing_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        with partial.open("wb") as file:
            yield file
        _rename(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while another process has the target open, as a plot or a virus scanner may for a moment."""
    deadline = time.monotonic() + (_READER_SECONDS if sys.platform == "win32" else 0)
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.02)


def _unwritten(what: str, path: str | os.PathLike[str], cause: OSError) -> OSError:
    return OSError(cause.errno, f"{what} cannot be written: {cause.strerror or cause}", os.fspath(path))


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning's own writer copies, and hides a `PermissionError`."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if storage_options is not None or (target := local_path(path)) is None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        try:
            with _replacing(target) as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__  # PyTorch buries a full disk
            if not isinstance(cause, OSError):
                raise
            raise _unwritten("The checkpoint", target, cause) from error

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """Lightning's own reader unpickles anything that comes from a URL, and does not check a file's sums."""
        return read_plain(path, weights_only is not False)
