"""The checkpoints that a run keeps."""

from typing import TYPE_CHECKING, Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from lit_rl_datamodules import checks
from lit_rl_datamodules.files import KEY, read_checkpoint

if TYPE_CHECKING:
    from lit_rl.callbacks.record import Record


class Best(ModelCheckpoint):
    """Keeps `best.ckpt`, which holds only weights."""

    def __init__(self, monitor: str, mode: str, folder: str | None = None) -> None:
        super().__init__(
            folder,
            filename="best",
            monitor=monitor,
            mode=mode,
            save_weights_only=True,
            save_on_train_epoch_end=True,
            enable_version_counter=False,
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The score to beat is in the file itself, which may be newer than `last.ckpt` or have been moved."""
        super().on_train_start(trainer, pl_module)
        self.best_k_models, self.best_model_path, self.best_model_score = {}, "", None
        path = self.format_checkpoint_name({})
        if self.file_exists(path, trainer):
            scores = read_checkpoint(path)[KEY].get("metrics", {}) if trainer.is_global_zero else {}
            if (score := trainer.strategy.broadcast(scores.get(self.monitor))) is not None:
                self.best_model_score = self.kth_value = self.best_k_models[path] = torch.tensor(score)
                self.best_model_path = self.kth_best_model_path = path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor in trainer.callback_metrics:
            super().on_train_epoch_end(trainer, pl_module)
        elif trainer.enable_validation or self.monitor != "val/return":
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


class Snapshots(Callback):
    """Keeps the weights in `snapshots/` after each cycle that reaches a multiple of `every` environment steps."""

    def __init__(self, every: checks.Count, record: Record) -> None:
        self.every, self._record = checks.count("snapshot_every", every), record

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._steps = pl_module.env_steps

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        before, self._steps = self._steps, pl_module.env_steps
        if self._steps // self.every > before // self.every and not pl_module.is_dev_run:
            path = f"{self._record.folder}/snapshots/step_{self._steps:09d}.ckpt"  # only rank 0's is used
            trainer.save_checkpoint(path, weights_only=True)

    def state_dict(self) -> dict[str, Any]:
        return {"snapshot_every": self.every}  # for the command line, which takes it from the checkpoint
