"""The folder of a run that was given none: a new `version_N`, also when several runs start at once."""

from contextlib import suppress
from itertools import count

from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_rl import internals
from lit_rl_datamodules.support.paths import local_path


@rank_zero_only
def new_folder(trainer: Trainer) -> str:
    """On rank 0, the folder of the first logger. Without a logger, it is the one that a logger would have made."""
    reserve_versions(trainer)
    if not (logger := trainer.logger):
        _reserve_version(logger := CSVLogger(trainer.default_root_dir))
    return logger_folder(logger, trainer.default_root_dir)


def logger_folder(logger: Logger, root: str) -> str:
    """Where a logger writes. For one that writes elsewhere, it is the folder above Lightning's own checkpoints."""
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    folder = logger.log_dir or f"{logger.save_dir or root}/{logger.name}/{version}"
    return str(local_path(folder) or folder)


def reserve_versions(trainer: Trainer) -> None:
    """Make the folder of each logger that would pick a `version_N`.

    Lightning looks for a free number at first and makes the folder only later, by when another run may have taken it.
    """
    if trainer.local_rank == trainer.node_rank == 0:  # the global rank is not known yet
        for logger in trainer.loggers:
            if isinstance(logger, CSVLogger | TensorBoardLogger):
                _reserve_version(logger)


def _reserve_version(logger: CSVLogger | TensorBoardLogger) -> None:
    if internals.has_version(logger):
        return
    for version in count(int(logger.version)):
        internals.set_version(logger, version)
        if not (folder := local_path(logger.log_dir)):
            return  # an object store has no folders to make
        folder.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            folder.mkdir()
            return
