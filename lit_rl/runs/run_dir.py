"""A folder in which a run starts or continues."""

import os
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_rl.runs.callbacks.config import SaveConfig, plain_only
from lit_rl.runs.callbacks.keepers import Best, Last, Snapshots
from lit_rl.runs.callbacks.record import Record
from lit_rl.runs.layout import LAST, exists, read_status
from lit_rl_datamodules import InputError
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.support.paths import locate


class RunDir:
    """Holds one run's config, status, logs and checkpoints, however often it is stopped.

    Args:
        path: The folder. It is made when the run starts.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not (text := os.fspath(path)):
            raise InputError("The name of the run's folder is empty.")
        try:
            inside = locate(text)[1]
        except (ImportError, ValueError) as error:
            raise InputError(f"The folder {text} cannot be used: {error}") from error
        self.path = (text if "://" in text else inside).rstrip("/")
        self.checkpoints = f"{self.path}/checkpoints"

    @property
    def last(self) -> str | None:
        """The `ckpt_path` to continue from, or None if the run has not saved yet."""
        return path if exists(path := f"{self.path}/{LAST}") else None

    def status(self) -> dict[str, Any] | None:
        """What `status.json` says, or None before the run starts. Any process may ask.

        The state is "killed" in place of "training" if the run was on this machine and its process has gone.
        """
        return read_status(self.path)

    def logger(self) -> TensorBoardLogger:
        # The slash keeps fsspec from taking the end of a name such as `exp::base` for a file system.
        return _FolderLogger(f"{self.path}/", name="", version="")

    def trainer(
        self, monitor: str = "val/return", mode: str = "max", snapshot_every: Count | None = None, **kwargs: Any
    ) -> Trainer:
        """A stock Trainer that logs and saves here. If there is a run already, `fit` needs `ckpt_path=self.last`.

        Args:
            monitor: The logged value that picks `best.ckpt`.
            mode: "max" or "min": whether more or less of it is better.
            snapshot_every: Also keep the weights each time this many environment steps have passed.
            kwargs: For the Trainer.
        """
        given = kwargs.pop("callbacks", None) or []
        if kwargs.pop("default_root_dir", None) is not None:
            raise InputError("A `RunDir` is the Trainer's `default_root_dir`. Leave that out.")
        if kwargs.get("logger", True) in (None, True):
            kwargs["logger"] = self.logger()
        best = None if (monitor, mode) == ("val/return", "max") else {"monitor": monitor, "mode": mode}
        config = plain_only({"trainer": plain_only(kwargs) or None, "best": best, "snapshot_every": snapshot_every})
        record = Record(self.path)
        callbacks: list[Callback] = [record, SaveConfig(record, config)]
        callbacks += given if isinstance(given, list | tuple) else [given]
        callbacks += [] if snapshot_every is None else [Snapshots(snapshot_every, record)]
        callbacks += [Best(monitor, mode, self.checkpoints), Last(self.checkpoints)]
        return Trainer(callbacks=callbacks, default_root_dir=f"{self.path}/", **kwargs)


class _FolderLogger(TensorBoardLogger):
    @property
    def log_dir(self) -> str:
        """As it was given. Lightning would expand a `$NAME` in it, and log apart from the run's other files."""
        return self.save_dir
