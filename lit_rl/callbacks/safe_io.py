"""Checkpoint writes that leave either the old file or the whole new one, and reads that run no code."""

import glob
import os
from pathlib import Path
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_rl_datamodules.files import read_plain


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning's own writer copies, and hides a `PermissionError`."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        filesystem, local = fsspec.url_to_fs(os.fspath(path))
        if storage_options is not None or not isinstance(filesystem, LocalFileSystem):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target = Path(local)
        target.parent.mkdir(parents=True, exist_ok=True)
        for left_by_a_kill in target.parent.glob(f".{glob.escape(target.name)}.*.part"):
            left_by_a_kill.unlink(missing_ok=True)
        partial = target.with_name(f".{target.name}.{os.getpid()}.part")
        try:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__  # PyTorch buries a full disk
            if not isinstance(cause, OSError):
                raise
            raise type(cause)(cause.errno, f"The checkpoint cannot be written: {cause.strerror}", local) from error
        finally:
            partial.unlink(missing_ok=True)

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """Lightning's own reader unpickles anything that comes from a URL."""
        return super().load_checkpoint(path, weights_only=False) if weights_only is False else read_plain(path)
