"""The `config.yaml` that a run leaves in its folder."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import yaml
from lightning import Callback, Trainer
from lightning.pytorch.cli import SaveConfigCallback

from lit_rl.callbacks.record import Record
from lit_rl.callbacks.safe_io import write_whole
from lit_rl.run_files import CONFIG, read_bytes
from lit_rl_datamodules.plain import UNSAVED, to_plain


class SaveResolvedConfig(SaveConfigCallback):
    """Writes the config of a run from the command line, from which `--config` repeats the run."""

    def __init__(self, *args: Any, record: Record, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._record = record

    def save_config(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if not self._record.active:
            return
        config = yaml.safe_load(self.parser.dump(copy.deepcopy(self.config), skip_none=False))
        for section, owner in ((config["model"]["init_args"], pl_module), (config["data"], pl_module.task)):
            section.update({name: v for name, v in owner.arguments.items() if name in section and v != UNSAVED})
        config.pop("run_dir", None)
        if config["ckpt_path"] == f"{self._record.folder}/checkpoints/last.ckpt":
            config |= {"ckpt_path": None} | _sources(self._record)  # what repeats it is how it first began
        _write(self._record, config)


class SaveArguments(Callback):
    """Writes the config of a run from Python, in the same form.

    Args:
        record: The callback that owns the folder. It must come first.
        trainer_arguments: Those that the user gave. Objects among them are left out.
    """

    def __init__(self, record: Record, trainer_arguments: Mapping[str, Any]) -> None:
        self._record = record
        self._trainer = {name: value for name, value in to_plain(trainer_arguments, ()).items() if value != UNSAVED}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._record.active:
            return
        cls, seed = type(pl_module), os.environ.get("PL_GLOBAL_SEED")
        arguments = {name: value for name, value in pl_module.arguments.items() if name in pl_module.own_arguments}
        config = {
            "seed_everything": None if seed is None else int(seed),
            "trainer": self._trainer or None,
            "model": {"class_path": f"{cls.__module__}.{cls.__qualname__}", "init_args": arguments},
            "data": pl_module.task.arguments,
        }
        _write(self._record, config | (_sources(self._record) if trainer.ckpt_path else {}))


def _write(record: Record, config: Mapping[str, Any]) -> None:
    given = {key: value for key, value in config.items() if value is not None}
    write_whole(f"{record.folder}/{CONFIG}", yaml.safe_dump(given, sort_keys=False, encoding="utf-8"))


def _sources(record: Record) -> dict[str, Any]:
    """The checkpoint that the folder's earlier config starts from."""
    config = yaml.safe_load(read_bytes(f"{record.folder}/{CONFIG}")) or {}
    return {key: config[key] for key in ("ckpt_path", "init_from") if key in config}
