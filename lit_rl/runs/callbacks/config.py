"""The `config.yaml` that a run leaves in its folder, which describes what trained the weights there."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import yaml
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_rl.checkpoints.writing import write_whole
from lit_rl.runs.callbacks.record import Record
from lit_rl.runs.earlier import changed_arguments
from lit_rl.runs.layout import CONFIG, LAST, OLD_CONFIG
from lit_rl.runs.yaml_text import read_yaml
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.checkpoint_file import DATA_KEY, KEY, MODEL_KEY, read_checkpoint
from lit_rl_datamodules.support.paths import exists, locate, read_bytes
from lit_rl_datamodules.support.plain import UNSAVED

_BEGINNING = ("seed_everything", "ckpt_path", "init_from")
"""How a run began, which continuing it does not change."""
_SPEED = ("compile", "num_threads", "num_workers")


class SaveConfig(Callback):
    """Writes the config from which `--config` repeats a run.

    That of a continued run changes only with its next checkpoint. If the settings differ, the old config is kept.

    Args:
        record: The callback that owns the folder. It must come first.
        given: The command line's whole config, or from Python the part that the model and the task do not know.
    """

    def __init__(self, record: Record, given: Mapping[str, Any]) -> None:
        self._record, self._given = record, given
        self._due = False

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._saved: dict[str, Any] | None = None
        self._due = False

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = _settings_in(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        argument, unit, spent, total = pl_module.budget
        if self._saved and spent >= total and (names := _changed(self._saved, pl_module) - {argument}):
            raise InputError(
                f"The run has finished its {spent:,} {unit}, so the change of `{'`, `'.join(sorted(names))}` would "
                f"train nothing. Raise `{argument}` to go on, or start a new run in another folder."
            )

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._record.active:
            return
        self._start = pl_module.env_steps
        self._due = self._record.continues and exists(self._path(CONFIG))
        if self._due and not self._saved and exists(self._path(LAST)):  # it goes on from memory
            self._saved = _settings_in(read_checkpoint(self._path(LAST)))
        elif not self._due:
            beginning: dict[str, Any] = {"seed_everything": _seed()}
            if self._saved:
                beginning = {"seed_everything": self._saved[KEY]["seed"]}
                beginning["ckpt_path"] = None if self._record.continues else str(trainer.ckpt_path)
            self._write(pl_module, beginning)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not (self._due and self._record.active and pl_module.env_steps > self._start):
            return
        self._due = False
        text, kept = read_bytes(self._path(CONFIG)), self._path(OLD_CONFIG.format(self._start))
        if self._saved and not exists(kept):
            header = self._saved[KEY]
            machines = header["precision"], header["devices"] * header["num_nodes"]
            if _changed(self._saved, pl_module) or machines != (str(trainer.precision), trainer.world_size):
                write_whole(kept, text)
                self._renew_hparams(trainer)
        self._write(pl_module, beginning_of(str(self._record.folder)))

    def _write(self, model: Any, beginning: Mapping[str, Any]) -> None:
        config: dict[str, Any] = {"seed_everything": None} | copy.deepcopy(dict(self._given)) | dict(beginning)
        if "model" in config:
            for section, owner in ((config["model"]["init_args"], model), (config["data"], model.task)):
                section.update({name: v for name, v in owner.arguments.items() if name in section and v != UNSAVED})
        else:
            cls = type(model)
            arguments = {name: value for name, value in model.arguments.items() if name in model.own_arguments}
            config["model"] = {"class_path": f"{cls.__module__}.{cls.__qualname__}", "init_args": arguments}
            config["data"] = model.task.arguments
        known = {key: value for key, value in config.items() if value is not None and key != "run_dir"}
        write_whole(self._path(CONFIG), yaml.safe_dump(known, sort_keys=False, encoding="utf-8"))

    def _renew_hparams(self, trainer: Trainer) -> None:
        """TensorBoard's logger writes its file of arguments only where there is none."""
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger) and exists(path := f"{logger.log_dir}/{logger.NAME_HPARAMS_FILE}"):
                filesystem, inside = locate(path)
                filesystem.rm_file(inside)
                logger.save()

    def _path(self, name: str) -> str:
        return f"{self._record.folder}/{name}"


def beginning_of(folder: str) -> dict[str, Any]:
    """The seed and the checkpoint that a folder's config starts from."""
    config = read_yaml(read_bytes(path := f"{folder}/{CONFIG}"), path)
    return {key: config.get(key) if isinstance(config, dict) else None for key in _BEGINNING}


def _seed() -> int | None:
    return None if (seed := os.environ.get("PL_GLOBAL_SEED")) is None else int(seed)


def _settings_in(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {key: checkpoint[key] for key in (KEY, MODEL_KEY, DATA_KEY)}


def _changed(saved: Mapping[str, Any], model: Any) -> set[str]:
    """The arguments by which the run would now train otherwise. A default size equals the None that stands for it."""
    sizes = {name: setting.default_size for name, setting in model.settings.items()}
    old, new = (
        {name: sizes.get(name) if value is None else value for name, value in arguments.items()}
        for arguments in (saved[MODEL_KEY], model.arguments)
    )
    return (changed_arguments(old, new) | changed_arguments(saved[DATA_KEY], model.task.arguments)) - set(_SPEED)
