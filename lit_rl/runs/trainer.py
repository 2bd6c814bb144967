"""The one place where a Trainer is given a run's folder, for `RunDir.trainer` and for `lit-rl fit`."""

from collections.abc import Mapping
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_rl.runs.callbacks.config import SaveConfig
from lit_rl.runs.callbacks.keepers import Best, Last, Snapshots
from lit_rl.runs.callbacks.record import Record
from lit_rl.runs.continuation import is_dev_run
from lit_rl.runs.layout import CHECKPOINTS
from lit_rl.runs.versions import new_folder
from lit_rl_datamodules.checks import Count


def make_trainer(
    folder: str | None, config: Mapping[str, Any], monitor: str, mode: str, snapshot_every: Count | None, **options: Any
) -> Trainer:
    """A stock Trainer with the callbacks that write a run's status, metrics, config and checkpoints.

    Args:
        folder: The run's folder. Without one, the run gets its logger's, such as a new `lightning_logs/version_N`.
        config: The settings for `config.yaml`, as `SaveConfig` takes them.
        monitor: The logged value that picks `best.ckpt`.
        mode: "max" or "min": whether more or less of it is better.
        snapshot_every: Also keep the weights each time this many environment steps have passed.
        options: For the Trainer.
    """
    if folder:
        # The slash keeps fsspec from taking the end of a name such as `exp::base` for a file system.
        options["default_root_dir"] = root = f"{folder}/"
        if options.get("logger") in (None, True):
            options["logger"] = _FolderLogger(root, name="", version="")
    checkpoints = folder and f"{folder}/{CHECKPOINTS}"
    best, last = Best(monitor, mode, checkpoints), Last(checkpoints)
    record, given = Record(folder, best, last), options.pop("callbacks", None) or []
    # `Record` comes first, because it claims the folder before anything else writes there.
    callbacks = [record, SaveConfig(record, config), *(given if isinstance(given, list | tuple) else [given])]
    if snapshot_every is not None:
        callbacks.append(Snapshots(snapshot_every, record))
    if folder or options.get("enable_checkpointing") is not False:
        callbacks += [best, last]  # in this order, last.ckpt knows the best score
    trainer = Trainer(callbacks=callbacks, **options)
    # Rank 0 chooses the folder before the other ranks start. Lightning then tells them where the checkpoints go.
    if not folder and not is_dev_run(trainer) and (chosen := new_folder(trainer)):
        record.folder = chosen
        best.dirpath = last.dirpath = f"{chosen}/{CHECKPOINTS}"
    return trainer


class _FolderLogger(TensorBoardLogger):
    @property
    def log_dir(self) -> str:
        """The folder as it was given. Lightning would expand a `$NAME` in it, and log apart from the run's files."""
        return self.save_dir
