"""Lets Lightning's monitors wait for a training value that cannot exist yet."""

from contextlib import ExitStack
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint


class WaitForMetrics(Callback):
    """Switches off the monitors of a missing `train/` value, until an episode has ended and an update was made.

    Logging a stand-in value would make a false record, and would use up the patience of `EarlyStopping`.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_update = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._undo.close()
        logged = trainer.callback_metrics
        if "train/return" in logged and trainer.global_step > self._first_update:
            return
        for callback in (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks):
            monitor = callback.monitor if isinstance(callback, EarlyStopping | ModelCheckpoint) else None
            if monitor and monitor.startswith("train/") and monitor not in logged:
                name, value = ("strict", False) if isinstance(callback, EarlyStopping) else ("save_top_k", 0)
                self._undo.callback(setattr, callback, name, getattr(callback, name))
                setattr(callback, name, value)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._undo.close()

    on_exception = teardown
