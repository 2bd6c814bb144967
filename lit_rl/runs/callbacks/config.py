"""The `config.yaml` that a run leaves in its folder, which describes what trained the weights there."""

import copy
from collections.abc import Mapping
from typing import Any

import yaml
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_rl.checkpoints.arguments import changed_arguments
from lit_rl.checkpoints.format import Checkpoint
from lit_rl.checkpoints.writing import write_whole
from lit_rl.runs.callbacks.record import Record
from lit_rl.runs.layout import CONFIG, LAST, OLD_CONFIG
from lit_rl.runs.learner import Learner, learner
from lit_rl.runs.yaml_text import read_yaml
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.paths import exists, locate, read_bytes
from lit_rl_datamodules.support.plain import UNSAVED

_BEGINNING = ("seed_everything", "ckpt_path", "init_from")
"""The keys that say how a run began, which continuing it does not change."""
_SPEED = {"compile", "num_threads", "num_workers"}
"""The arguments that decide only how fast a run goes."""


class SaveConfig(Callback):
    """Writes the config from which `--config` repeats a run.

    A continued run replaces its config only with its next checkpoint, so that the config always describes the weights
    beside it. If the settings differ, the old config is kept under another name.

    Args:
        record: The callback that owns the folder. It must come first.
        given: The command line's whole config. From Python, it lacks `model` and `data`, which are added here.
    """

    def __init__(self, record: Record, given: Mapping[str, Any]) -> None:
        self._record, self._given = record, given

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._saved: Checkpoint | None = None
        """The settings of the checkpoint from which the run continues."""
        self._waits_for_save = False

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved = _settings_in(Checkpoint(checkpoint))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        argument, unit, spent, total = (model := learner(pl_module)).budget
        if self._saved and spent >= total and (names := _changed(self._saved, model) - {argument}):
            raise InputError(
                f"The run has finished its {spent:,} {unit}, so the change of `{'`, `'.join(sorted(names))}` would "
                f"train nothing. Raise `{argument}` to go on, or start a new run in another folder."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._record.active:
            return
        model = learner(pl_module)
        self._first_step = model.env_steps
        self._waits_for_save = self._record.continues and exists(self._path(CONFIG))
        if not self._waits_for_save:
            beginning: dict[str, Any] = {"seed_everything": model.run_seed}
            if self._saved:
                beginning["ckpt_path"] = None if self._record.continues else str(trainer.ckpt_path)
            self._write(model, beginning)
        elif not self._saved and exists(self._path(LAST)):  # a second `fit` of the model has loaded no checkpoint
            self._saved = _settings_in(Checkpoint.read(self._path(LAST)))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        model = learner(pl_module)
        if not (self._waits_for_save and self._record.active and model.env_steps > self._first_step):
            return
        self._waits_for_save = False
        if self._saved and not exists(kept := self._path(OLD_CONFIG.format(self._first_step))):
            header = self._saved.header
            machines = header["precision"], header["devices"] * header["num_nodes"]
            if _changed(self._saved, model) or machines != (str(trainer.precision), trainer.world_size):
                write_whole(kept, read_bytes(self._path(CONFIG)))
                _renew_hparams(trainer)
        self._write(model, beginning_of(str(self._record.folder)))

    def _write(self, model: Learner, beginning: Mapping[str, Any]) -> None:
        config: dict[str, Any] = {"seed_everything": None} | copy.deepcopy(dict(self._given)) | dict(beginning)
        record, data_arguments = model.argument_record, model.data_source.arguments
        if "model" in config:
            # The parser has filled in its defaults, where a checkpoint may have supplied other values.
            for section, used in ((config["model"]["init_args"], record.values), (config["data"], data_arguments)):
                section.update({name: value for name, value in used.items() if name in section and value != UNSAVED})
        else:
            cls, arguments = type(model), {name: value for name, value in record.values.items() if name in record.own}
            config["model"] = {"class_path": f"{cls.__module__}.{cls.__qualname__}", "init_args": arguments}
            config["data"] = data_arguments
        known = {key: value for key, value in config.items() if value is not None and key != "run_dir"}
        write_whole(self._path(CONFIG), yaml.safe_dump(known, sort_keys=False, encoding="utf-8"))

    def _path(self, name: str) -> str:
        return f"{self._record.folder}/{name}"


def beginning_of(folder: str) -> dict[str, Any]:
    """The seed and the checkpoint that a folder's config starts from."""
    config = read_yaml(read_bytes(path := f"{folder}/{CONFIG}"), path)
    return {key: config.get(key) if isinstance(config, dict) else None for key in _BEGINNING}


def _renew_hparams(trainer: Trainer) -> None:
    """Replace TensorBoard's file of arguments, which its logger writes only where there is none."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger) and exists(path := f"{logger.log_dir}/{logger.NAME_HPARAMS_FILE}"):
            filesystem, inside = locate(path)
            filesystem.rm_file(inside)
            logger.save()


def _settings_in(whole: Checkpoint) -> Checkpoint:
    """The checkpoint without its tensors, which would keep the file open."""
    kept = Checkpoint({})
    kept.header, kept.arguments, kept.data_arguments = whole.header, whole.arguments, whole.data_arguments
    return kept


def _changed(saved: Checkpoint, model: Learner) -> set[str]:
    """The arguments by which the run would now train otherwise. A default size equals the None that stands for it."""
    record = model.argument_record
    old, new = (
        {name: record.sizes.get(name) if value is None else value for name, value in arguments.items()}
        for arguments in (saved.arguments, record.values)
    )
    return (changed_arguments(old, new) | changed_arguments(saved.data_arguments, model.data_source.arguments)) - _SPEED
