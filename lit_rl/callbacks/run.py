"""The one callback that every algorithm brings."""

import os
import re
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lit_rl.allocator import keeping_freed_memory
from lit_rl.callbacks.progress import StepAxis, StepBar, is_stock_bar
from lit_rl.callbacks.safe_io import SafeCheckpointIO
from lit_rl.callbacks.saving import AfterEpoch, OnException, Saving
from lit_rl_datamodules import InputError
from lit_rl_datamodules.ranks import on_one_machine

_THREADS_AT_IMPORT = torch.get_num_threads()
_PARALLEL_PRODUCTS = 2**23
"""Below this many multiplications in a minibatch's largest layer, one thread is faster."""

_HARMLESS_WARNINGS = (
    "The number of training batches",  # `log_every_n_steps` counts optimiser steps, and a batch has many
    "Your `IterableDataset` has `__len__` defined",  # no loader workers share it
    r"Found \d+ module\(s\) in eval mode",  # the networks that act must be the networks that learn
    "You're resuming from a checkpoint that ended before the epoch ended",  # no data is seen twice
    "Checkpoint directory .* exists and is not empty",  # as when a run continues
    "The dirpath has changed",  # a resumed run keeps its own best checkpoint, in its own folder
    re.escape("`isinstance(treespec, LeafSpec)` is deprecated"),  # raised by Lightning's own code
    re.escape("`torch.jit.script_method` is deprecated"),  # raised by the compiler's own imports
)

_REFUSED = {
    "gradient_clip_val": "The algorithm clips its own gradients. Use `max_grad_norm`",
    "accumulate_grad_batches": "A batch is a whole cycle of updates. Raise the algorithm's `batch_size`",
    "reload_dataloaders_every_n_epochs": "Reloading would drop episodes and replay. Use the datamodule's `set_attr`",
    "overfit_batches": "A batch is never seen twice. Use `fast_dev_run` or a small `total_timesteps`",
}


class Run(Callback):
    """Fits the stock Trainer to reinforcement learning for one call, and undoes that afterwards.

    It replaces only defaults: the epoch limit, the sanity check, the progress bar, the way checkpoints are
    written and read, the signal handlers, the x-axis of logs and the number of threads.
    """

    def __init__(self) -> None:
        self.fitting = False
        self.log_every = 0
        """The Trainer's `log_every_n_steps`, which counts optimiser steps here."""
        self.saved_threads: int | None = None
        self._undo = ExitStack()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy, or a spawned process, has nothing to undo

    def lift_epoch_limit(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit" and trainer.state.status == "running" and trainer.max_epochs is None:
            self._replace(trainer.fit_loop, "max_epochs", -1)

    def finish(self, trainer: Trainer) -> None:
        """End the run, with a last validation, even if the Trainer's `min_epochs` or `min_steps` are not met."""
        trainer.should_stop = True
        self._replace(trainer.fit_loop, "min_epochs", None)
        self._replace(trainer.fit_loop.epoch_loop, "min_steps", None)

    def attach(self, trainer: Any) -> list[Callback]:
        """The callbacks that `configure_callbacks` should return."""
        for name, advice in _REFUSED.items():
            if (getattr(trainer, name) or 0) != int(name == "accumulate_grad_batches"):
                self._undo.close()
                raise InputError(f"{advice}, not `{name}`.")
        self._undo.callback(setattr, trainer, "callbacks", trainer.callbacks)
        theirs = [StepBar() if is_stock_bar(callback) else callback for callback in trainer.callbacks]
        trainer.callbacks = [StepAxis(), *theirs]
        return [self]

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy):
            raise InputError(f"{type(trainer.strategy).__name__} is not supported. Use `strategy='ddp'`.")
        if trainer.precision in ("16-true", "bf16-true"):
            mixed = trainer.precision.replace("true", "mixed")
            raise InputError(f"Statistics and log-probabilities need float32. Use `precision='{mixed}'`.")
        if isinstance(trainer.val_check_interval, int) and trainer.val_check_interval > 1:
            raise InputError("A batch is a whole cycle. Use the datamodule's `eval_every`, not `val_check_interval`.")
        self._undo.enter_context(warnings.catch_warnings())
        for message in _HARMLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        self.fitting = stage == "fit"
        if self.fitting and not pl_module.task.validates:
            self._replace(trainer, "limit_val_batches", 0)
        if self.fitting:
            self._replace(trainer, "num_sanity_val_steps", 0)
            # Lightning counts batches for this, and would log a callback's values once in fifty cycles.
            self.log_every = trainer.log_every_n_steps  # type: ignore[attr-defined]
            self._replace(trainer, "log_every_n_steps", min(self.log_every, 1))
            pl_module.progress.saved, pl_module.progress.new_options = None, False
            self._saving = Saving(trainer, pl_module)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            # This stays, for `trainer.save_checkpoint` after the run. It writes the same files.
            trainer.strategy.checkpoint_io = SafeCheckpointIO()

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._choose_threads(pl_module)
        self._undo.enter_context(keeping_freed_memory())
        pl_module.threads = torch.get_num_threads()
        self._options = [
            [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.progress.new_options:  # restoring an optimiser has brought back its old ones
            for optimizer, options in zip(trainer.optimizers, self._options, strict=True):
                for group, wanted in zip(optimizer.param_groups, options, strict=True):
                    group.update(wanted)
        self._saving.start()
        first, last = OnException(self._saving.stop), AfterEpoch(self._saving.act)
        trainer.callbacks = [first, *trainer.callbacks, last]  # type: ignore[attr-defined]
        if trainer.world_size > 1 and trainer.num_nodes == 1 and pl_module.device.type == "cpu":
            self._undo.enter_context(on_one_machine())
        pl_module.start_training()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._saving.end_cycle()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.progress.end(pl_module, whole=True)
        self._saving.end_run()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # If the process is killed, the logs then reach as far as the checkpoint.
        for logger in trainer.loggers if self.fitting else ():
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()
            elif isinstance(logger, CSVLogger):
                logger.save()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.fitting:
            self._choose_threads(pl_module)

    on_test_start = on_validation_start

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.fitting, self.saved_threads = False, None
        pl_module.updates = ()
        self._undo.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        pl_module.progress.end(pl_module, whole=False)
        self.teardown(trainer, pl_module, "exception")

    def _choose_threads(self, model: Any) -> None:
        current = torch.get_num_threads()
        user_chose = current != _THREADS_AT_IMPORT or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(os.environ)
        largest = max(parameter.numel() for parameter in model.parameters())
        small = model.policy.is_small and largest * getattr(model, "batch_size", 256) < _PARALLEL_PRODUCTS
        ours = min(self.saved_threads, os.cpu_count() or 1) if self.saved_threads else 1 if small else current
        wanted = model.num_threads or (current if user_chose else ours)
        if wanted != current:
            torch.set_num_threads(wanted)
            self._undo.callback(torch.set_num_threads, current)

    def _replace(self, owner: object, name: str, value: Any) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
