"""The callbacks that keep `best.ckpt`, `last.ckpt` and snapshots."""

import math
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from lit_rl.checkpoints.arguments import changed_arguments
from lit_rl.checkpoints.format import Checkpoint
from lit_rl.checkpoints.writing import write_whole
from lit_rl.runs.callbacks.record import Record
from lit_rl.runs.continuation import is_dev_run
from lit_rl.runs.layout import SNAPSHOTS
from lit_rl.runs.learner import Learner, learner
from lit_rl_datamodules import checks
from lit_rl_datamodules.support.paths import exists, read_bytes

DEFAULT_MONITOR = "val/return"
_DECIDE_THE_EPISODES = {"eval_episodes", "eval_seed"}


class Best(ModelCheckpoint):
    """Keeps `best.ckpt`, which holds only weights.

    A file that was picked in another environment, or by other episodes or another monitor, cannot be compared with new
    scores. It stays as `best_until_<steps>.ckpt`, and the search for the best starts anew.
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
        """Whether the run that continues had this monitor and mode."""
        self._outdated: str | None = None
        """On rank 0, where to keep the present file before it is replaced."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        states = Checkpoint(checkpoint).callbacks
        choices = [state["choice"] for key, state in states.items() if key.startswith("Best{")]
        self._same_choice = not choices or self.state_dict()["choice"] in choices

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The score to beat is in the file itself, which may be newer than `last.ckpt` or have been moved."""
        super().on_train_start(trainer, pl_module)
        self.best_k_models, self.best_model_path, self.best_model_score = {}, "", None
        path = self.format_checkpoint_name({})
        if self.file_exists(path, trainer):
            score = self._score_in(Checkpoint.read(path), learner(pl_module)) if trainer.is_global_zero else None
            if (score := trainer.strategy.broadcast(score)) is not None:
                rival = torch.tensor(score, dtype=torch.float64).to(pl_module.dtype)
                self.best_model_score = self.kth_value = self.best_k_models[path] = rival
                self.best_model_path = self.kth_best_model_path = path

    def _score_in(self, saved: Checkpoint, model: Learner) -> float | None:
        """The score of the present best.ckpt, or None if new scores cannot be compared with it."""
        score, datamodule = saved.header.get("metrics", {}).get(str(self.monitor)), model.data_source
        other_episodes = changed_arguments(saved.data_arguments, datamodule.arguments) & _DECIDE_THE_EPISODES
        other_problem = any(datamodule.changes(saved.header, saved.data_arguments))
        if score is None or other_episodes or other_problem or not self._same_choice:
            self._outdated = f"{self.dirpath}/best_until_{model.env_steps:09d}.ckpt"
            return None
        worst = -math.inf if self.mode == "max" else math.inf
        return worst if math.isnan(score) else score  # no score would ever beat NaN

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            if self._outdated and not exists(self._outdated):
                write_whole(self._outdated, read_bytes(self.format_checkpoint_name({})))
            super().on_train_epoch_end(trainer, pl_module)
        elif trainer.enable_validation or self.monitor != DEFAULT_MONITOR:
            # This is no error yet, because a value in `info` may appear only once the agent gets that far.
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
        """Look for the file in this folder. The saved path may be in that of another run."""
        path = self.format_checkpoint_name({})
        self.best_model_path = path if exists(path) else ""


class Snapshots(Callback):
    """Keeps the weights in `snapshots/` after each cycle that reaches a multiple of `every` environment steps."""

    def __init__(self, every: checks.Count, record: Record) -> None:
        self.every, self._record = checks.count("snapshot_every", every), record

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps = learner(pl_module).env_steps

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        before, self._steps = self._steps, learner(pl_module).env_steps
        if self._steps // self.every > before // self.every and not is_dev_run(trainer):
            path = f"{self._record.folder}/{SNAPSHOTS}/step_{self._steps:09d}.ckpt"  # only rank 0 writes
            trainer.save_checkpoint(path, weights_only=True)

    def state_dict(self) -> dict[str, Any]:
        return {"snapshot_every": self.every}  # for the command line, which takes it from the checkpoint
