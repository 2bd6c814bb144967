"""The callback that keeps the weights at regular steps."""

from typing import Any

from lightning import Callback, Trainer

from lit_rl.runs.callbacks.record import Record
from lit_rl.runs.layout import SNAPSHOTS
from lit_rl_datamodules import checks


class Snapshots(Callback):
    """Keeps the weights in `snapshots/` after each cycle that reaches a multiple of `every` environment steps."""

    def __init__(self, every: checks.Count, record: Record) -> None:
        self.every, self._record = checks.count("snapshot_every", every), record

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._steps = pl_module.env_steps

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        before, self._steps = self._steps, pl_module.env_steps
        if self._steps // self.every > before // self.every and not pl_module.is_dev_run:
            path = f"{self._record.folder}/{SNAPSHOTS}/step_{self._steps:09d}.ckpt"  # only rank 0's is used
            trainer.save_checkpoint(path, weights_only=True)

    def state_dict(self) -> dict[str, Any]:
        return {"snapshot_every": self.every}  # for the command line, which takes it from the checkpoint
