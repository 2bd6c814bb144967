"""A folder in which a run starts or continues."""

import os
from typing import Any

import fsspec
from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_rl.callbacks.files import Best, Last


class RunDir:
    """Holds one run's logs, `checkpoints/best.ckpt` and `checkpoints/last.ckpt`, however often it is stopped.

    Args:
        path: The folder. It is made when the run starts.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path) if "://" in str(path) else fsspec.url_to_fs(os.fspath(path))[1]
        self.checkpoints = f"{self.path}/checkpoints"

    @property
    def last(self) -> str | None:
        """The `ckpt_path` to continue from, or None if the run has not saved yet."""
        filesystem, inside = fsspec.url_to_fs(path := f"{self.checkpoints}/last.ckpt")
        return path if filesystem.exists(inside) else None

    def logger(self) -> TensorBoardLogger:
        return TensorBoardLogger(self.path, name="", version="")

    def trainer(self, monitor: str = "val/return", mode: str = "max", **kwargs: Any) -> Trainer:
        """A stock Trainer that logs and saves here.

        Args:
            monitor: The logged value that picks `best.ckpt`.
            mode: "max" or "min": whether more or less of it is better.
            kwargs: For the Trainer.
        """
        given = kwargs.pop("callbacks", None) or []
        callbacks = [*(given if isinstance(given, list | tuple) else [given])]
        callbacks += [Best(monitor, mode, self.checkpoints), Last(self.checkpoints)]
        defaults: dict[str, Any] = {"default_root_dir": self.path, "logger": self.logger()}
        return Trainer(callbacks=callbacks, **defaults | kwargs)
