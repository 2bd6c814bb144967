"""The callbacks that keep `best.ckpt` and `last.ckpt`."""

import math
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from lit_rl.checkpoints.models import task_changes
from lit_rl.checkpoints.writing import write_whole
from lit_rl.runs.earlier import changed_arguments
from lit_rl_datamodules import checks
from lit_rl_datamodules.support.checkpoint_file import DATA_KEY, KEY, read_checkpoint
from lit_rl_datamodules.support.paths import exists, read_bytes

DEFAULT_MONITOR = "val/return"
_DECIDE_THE_EPISODES = {"eval_episodes", "eval_seed"}


class Best(ModelCheckpoint):
    """Keeps `best.ckpt`, which holds only weights.

    One that was picked on another task, evaluation or monitor is no rival, and stays as `best_until_<steps>.ckpt`.
    """

    def __init__(self, monitor: str, mode: str, folder: str | None = None) -> None:
        super().__init__(
            folder,
            filename="best",
            monitor=monitor,
            mode=checks.choice("mode", mode, "max", "min"),
            save_weights_only=True,
            save_on_train_epoch_end=True,
            enable_version_counter=False,
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._same_choice = True
        self._outdated: str | None = None
        """On rank 0, where to keep the present file before it is replaced."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        choices = [state["choice"] for key, state in checkpoint.get("callbacks", {}).items() if key.startswith("Best{")]
        self._same_choice = not choices or self.state_dict()["choice"] in choices

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """The score to beat is in the file itself, which may be newer than `last.ckpt` or have been moved."""
        super().on_train_start(trainer, pl_module)
        self.best_k_models, self.best_model_path, self.best_model_score = {}, "", None
        path = self.format_checkpoint_name({})
        if self.file_exists(path, trainer):
            score = trainer.strategy.broadcast(self._score_in(path, pl_module) if trainer.is_global_zero else None)
            if score is not None:
                rival = torch.tensor(score, dtype=pl_module.dtype)
                self.best_model_score = self.kth_value = self.best_k_models[path] = rival
                self.best_model_path = self.kth_best_model_path = path

    def _score_in(self, path: str, model: Any) -> float | None:
        saved = read_checkpoint(path)
        score: float | None = saved[KEY].get("metrics", {}).get(self.monitor)
        changed = changed_arguments(saved[DATA_KEY], model.task.arguments) & _DECIDE_THE_EPISODES
        if score is None or changed or task_changes(saved, model.task) or not self._same_choice:
            self._outdated = f"{self.dirpath}/best_until_{model.env_steps:09d}.ckpt"
            return None
        worst = -math.inf if self.mode == "max" else math.inf
        return worst if math.isnan(score) else score  # as Lightning counts it, since nothing beats NaN

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            if self._outdated and not exists(self._outdated):
                write_whole(self._outdated, read_bytes(self.format_checkpoint_name({})))
            super().on_train_epoch_end(trainer, pl_module)
        elif trainer.enable_validation or self.monitor != DEFAULT_MONITOR:
            # Not an error yet: a value in `info` may appear only once the agent gets that far.
            rank_zero_warn(
                f"best.ckpt waits for {self.monitor}. So far there are: {', '.join(trainer.callback_metrics)}"
            )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"choice": {"monitor": self.monitor, "mode": self.mode}}


class Last(ModelCheckpoint):
    """Keeps `last.ckpt`."""

    def __init__(self, folder: str | None = None) -> None:
        super().__init__(folder, filename="last", save_on_train_epoch_end=True, enable_version_counter=False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The saved path is that at which the checkpoint was written, which may be in another run's folder."""
        path = self.format_checkpoint_name({})
        self.best_model_path = path if exists(path) else ""
