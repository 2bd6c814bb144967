"""A folder in which a run starts or continues."""

import os
from typing import Any

import fsspec
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_rl.callbacks.config import SaveArguments
from lit_rl.callbacks.files import Best, Last, Snapshots
from lit_rl.callbacks.record import Record
from lit_rl.run_files import read_status
from lit_rl_datamodules.checks import Count


class RunDir:
    """Holds one run's config, status, logs and checkpoints, however often it is stopped.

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

    def status(self) -> dict[str, Any] | None:
        """What `status.json` says, or None before the run starts. Any process may ask.

        The state is "killed" in place of "training" if the run was on this machine and its process has gone.
        """
        return read_status(self.path)

    def logger(self) -> TensorBoardLogger:
        return TensorBoardLogger(self.path, name="", version="")

    def trainer(
        self, monitor: str = "val/return", mode: str = "max", snapshot_every: Count | None = None, **kwargs: Any
    ) -> Trainer:
        """A stock Trainer that logs and saves here.

        Args:
            monitor: The logged value that picks `best.ckpt`.
            mode: "max" or "min": whether more or less of it is better.
            snapshot_every: Also keep the weights each time this many environment steps have passed.
            kwargs: For the Trainer.
        """
        given = kwargs.pop("callbacks", None) or []
        record = Record(self.path)
        callbacks: list[Callback] = [record, SaveArguments(record, kwargs)]
        callbacks += given if isinstance(given, list | tuple) else [given]
        callbacks += [] if snapshot_every is None else [Snapshots(snapshot_every, record)]
        callbacks += [Best(monitor, mode, self.checkpoints), Last(self.checkpoints)]
        defaults: dict[str, Any] = {"default_root_dir": self.path, "logger": self.logger()}
        return Trainer(callbacks=callbacks, **defaults | kwargs)
