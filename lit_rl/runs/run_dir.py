"""A folder in which a run starts or continues."""

import os
from typing import Any

from lightning import Trainer

from lit_rl.runs.callbacks.keepers import DEFAULT_MONITOR
from lit_rl.runs.layout import LAST
from lit_rl.runs.status import read_status
from lit_rl.runs.trainer import make_trainer
from lit_rl_datamodules import InputError
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.support.paths import exists, locate
from lit_rl_datamodules.support.plain import UNSAVED, to_plain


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

    @property
    def last(self) -> str | None:
        """The `ckpt_path` to continue from, or None if the run has not saved yet."""
        return path if exists(path := f"{self.path}/{LAST}") else None

    def status(self) -> dict[str, Any] | None:
        """What `status.json` says, or None before the run starts. Any process may ask.

        The state is "killed" in place of "training" if the run was on this machine and its process has gone.
        """
        return read_status(self.path)

    def trainer(
        self, monitor: str = DEFAULT_MONITOR, mode: str = "max", snapshot_every: Count | None = None, **kwargs: Any
    ) -> Trainer:
        """A stock Trainer that logs and saves here. If there is a run already, `fit` needs `ckpt_path=self.last`.

        Args:
            monitor: The logged value that picks `best.ckpt`.
            mode: "max" or "min": whether more or less of it is better.
            snapshot_every: Also keep the weights each time this many environment steps have passed.
            kwargs: For the Trainer.
        """
        if kwargs.pop("default_root_dir", None) is not None:
            raise InputError("A `RunDir` is the Trainer's `default_root_dir`. Leave that out.")
        callbacks = kwargs.pop("callbacks", None)
        best = None if (monitor, mode) == (DEFAULT_MONITOR, "max") else {"monitor": monitor, "mode": mode}
        config = _plain_only({"trainer": _plain_only(kwargs) or None, "best": best, "snapshot_every": snapshot_every})
        return make_trainer(self.path, config, monitor, mode, snapshot_every, callbacks=callbacks, **kwargs)


def _plain_only(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a YAML file can hold, which leaves out objects such as a logger."""
    return {name: value for name, value in to_plain(arguments, ()).items() if value != UNSAVED}
