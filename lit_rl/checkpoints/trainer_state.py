"""The Trainer's part of a run, kept in memory."""

import copy
from contextlib import suppress
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from lit_rl_datamodules.support.packing import map_tensors, pack, unpack

_CYCLES, _VALIDATIONS = "epoch_loop.batch_progress", "epoch_loop.val_loop.batch_progress"


class TrainerState:
    """What a checkpoint holds of the Trainer. Unlike a save, taking it calls no hook and involves no other rank."""

    def __init__(self, trainer: Any, copied: bool = False) -> None:
        """The optimisers' tensors are shared with the Trainer's, unless they are `copied`."""
        states = [optimizer.state_dict() for optimizer in trainer.optimizers]
        self.optimizers: list[dict[str, Any]] = map_tensors(Tensor.clone, states) if copied else states
        self.schedulers = [copy.deepcopy(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs]
        self.precision = trainer.precision_plugin.state_dict()
        self.loops: dict[str, Any] = trainer.fit_loop.state_dict()
        self.callbacks: dict[str, Any] = {}
        for callback in trainer.callbacks:
            # A state may not be plain data, as a save will say, or may not exist before the first validation.
            with suppress(Exception):
                if state := callback.state_dict():
                    self.callbacks[callback.state_key] = pack(state)

    def before_validation(self, trainer: Trainer) -> None:
        """Make a Trainer that loads this validate first. It does so only if a validation looks half done."""
        if trainer.should_stop:  # which ends the epoch early, and is not saved
            cycles = self.loops[_CYCLES]
            cycles.update(current=dict.fromkeys(cycles["current"], trainer.num_training_batches), is_last_batch=True)
        self.loops[_VALIDATIONS] = {
            "total": {"ready": 1, "started": 1, "processed": 0, "completed": 0},
            "current": {"ready": 0, "started": 0, "processed": 0, "completed": 0},
            "is_last_batch": False,
        }

    def before_cycle(self) -> None:
        """Uncount a cycle that has begun."""
        cycles = self.loops[_CYCLES]
        for counts in (cycles["total"], cycles["current"]):
            counts.update(dict.fromkeys(counts, counts["completed"]))
        cycles["is_last_batch"] = False

    def load_optimizers(self, trainer: Trainer) -> None:
        for optimizer, state in zip(trainer.optimizers, self.optimizers, strict=True):
            optimizer.load_state_dict(map_tensors(Tensor.clone, state))
        if self.precision:
            trainer.precision_plugin.load_state_dict(self.precision)

    def load_position(self, trainer: Any, savers: bool) -> None:
        """The loops, schedulers and callbacks. Those that keep checkpoints count only with `savers`."""
        trainer.fit_loop.load_state_dict(self.loops)
        for config, state in zip(trainer.lr_scheduler_configs, self.schedulers, strict=False):
            config.scheduler.load_state_dict(state)
        for callback in trainer.callbacks:
            if callback.state_key in self.callbacks and (savers or not isinstance(callback, Checkpoint)):
                callback.load_state_dict(unpack(self.callbacks[callback.state_key]))


def owes_validation(loops: dict[str, Any]) -> bool:
    """Whether a fit loop's state was taken `before_validation`."""
    counts = loops[_VALIDATIONS]["total"]
    return bool(counts["processed"] == counts["started"] - 1)
