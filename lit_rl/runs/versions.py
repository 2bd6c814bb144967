"""A numbered folder for each run, also when several start at once."""

from itertools import count

from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lit_rl import internals
from lit_rl_datamodules.support.paths import local_path


def reserve_versions(trainer: Trainer) -> None:
    """Make the folder of each logger that would pick a `version_N`. Lightning looks first and makes it later."""
    if trainer.local_rank == trainer.node_rank == 0:  # the global rank is not known yet
        for logger in trainer.loggers:
            if isinstance(logger, CSVLogger | TensorBoardLogger):
                reserve_version(logger)


def reserve_version(logger: CSVLogger | TensorBoardLogger) -> None:
    if internals.has_version(logger):
        return
    for version in count(int(logger.version)):
        internals.set_version(logger, version)
        if not (folder := local_path(logger.log_dir)):
            return  # an object store has no folders to make
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return
