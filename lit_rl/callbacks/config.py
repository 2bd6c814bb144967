"""The `config.yaml` that a run from the command line leaves in its folder."""

import copy
from typing import Any

import fsspec
import yaml
from lightning import Trainer
from lightning.pytorch.cli import SaveConfigCallback

from lit_rl.run_dir import RunDir
from lit_rl_datamodules.plain import UNSAVED


class SaveResolvedConfig(SaveConfigCallback):
    """Writes `config.yaml`, from which `--config` repeats the run."""

    def save_config(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        # Not `trainer.log_dir`, which waits for the other ranks. Only the first one gets here.
        folder = trainer.logger and (trainer.logger.log_dir or trainer.logger.save_dir)
        if stage != "fit" or not folder:
            return
        config = yaml.safe_load(self.parser.dump(copy.deepcopy(self.config), skip_none=False))
        for section, owner in ((config["model"]["init_args"], pl_module), (config["data"], pl_module.task)):
            section.update({name: v for name, v in owner.arguments.items() if name in section and v != UNSAVED})
        path, run_dir = f"{folder}/{self.config_filename}", config.pop("run_dir", None)
        if (
            run_dir and config["ckpt_path"] and config["ckpt_path"] == RunDir(run_dir).last
        ):  # what repeats it is how it first began
            config |= {"ckpt_path": None} | _sources(path)
        with fsspec.open(path, "w", encoding="utf-8") as file:
            yaml.safe_dump({key: value for key, value in config.items() if value is not None}, file, sort_keys=False)


def _sources(config_path: str) -> dict[str, Any]:
    """The checkpoint that an earlier config starts from."""
    try:
        with fsspec.open(config_path, "rb") as file:
            config = yaml.safe_load(file) or {}
    except FileNotFoundError:
        return {}
    return {key: config[key] for key in ("ckpt_path", "init_from") if key in config}
