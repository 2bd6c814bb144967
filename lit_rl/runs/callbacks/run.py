"""The one callback that every algorithm brings."""

import os
import re
import signal
import threading
import warnings
import zipfile
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lit_rl.checkpoints import models as checkpoints
from lit_rl import internals
from lit_rl.engine.compile.allocator import keeping_freed_memory
from lit_rl.runs.callbacks.progress import StepAxis, in_place_of
from lit_rl.checkpoints.writing import SafeCheckpointIO
from lit_rl.runs.callbacks.saving import AfterEpoch, First, Saving
from lit_rl.runs.signals import heed_interrupts
from lit_rl.runs.versions import reserve_versions
from lit_rl.checkpoints.trainer_state import owes_validation
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.checkpoint_file import MODEL_KEY, check_undamaged
from lit_rl_datamodules.support.paths import local_path
from lit_rl_datamodules.support.ranks import on_one_machine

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

    It replaces only defaults: the epoch limit, the sanity check, the bar and the summary, the way checkpoints are
    written and read, the signal handlers, the x-axis of logs, the number of threads and cuDNN's algorithms.
    """

    def __init__(self) -> None:
        self.fitting = False
        self.log_every = 0
        """The Trainer's `log_every_n_steps`, which counts optimiser steps here."""
        self.saved_threads: int | None = None
        self._loops: dict[str, Any] | None = None
        """The state from which the fit loop was restored."""
        self._validates_first = self._finishes_later = False
        self._undo = ExitStack()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy, or a spawned process, has nothing to undo

    def lift_epoch_limit(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit" and trainer.state.status == "running" and trainer.max_epochs is None:
            self._replace(trainer.fit_loop, "max_epochs", -1)

    def finish(self, trainer: Trainer) -> None:
        """End the run, with a last validation, even if the Trainer's `min_epochs` or `min_steps` are not met."""
        if self._validates_first:  # a Trainer that should stop would not begin
            self._finishes_later = True
            return
        trainer.should_stop = True
        self._replace(trainer.fit_loop, "min_epochs", None)
        self._replace(trainer.fit_loop.epoch_loop, "min_steps", None)

    def attach(self, trainer: Any) -> list[Callback]:
        """The callbacks that `configure_callbacks` should return."""
        for name, advice in _REFUSED.items():
            if (getattr(trainer, name) or 0) != int(name == "accumulate_grad_batches"):
                self._undo.close()
                raise InputError(f"{advice}, not `{name}`.")
        reserve_versions(trainer)
        self._undo.callback(setattr, trainer, "callbacks", trainer.callbacks)
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        self._undo.callback(heed_interrupts, signal.getsignal(signal.SIGINT))
        theirs = [in_place_of(callback) for callback in trainer.callbacks]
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
            self._loops, self._validates_first, self._finishes_later = None, False, False
            self._saving = Saving(trainer, pl_module)
            self._undo.callback(self._saving.close)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            # This stays, for `trainer.save_checkpoint` after the run. It writes the same files.
            trainer.strategy.checkpoint_io = SafeCheckpointIO()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._loops = checkpoint.get("loops", {}).get("fit_loop")

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        _check_checkpoint(trainer)
        self._choose_threads(pl_module)
        self._undo.enter_context(keeping_freed_memory())
        pl_module.threads = torch.get_num_threads()
        self._options = [
            [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ]
        if not torch.backends.cudnn.benchmark:  # its fastest convolutions add up in any order
            self._replace(torch.backends.cudnn, "deterministic", True)
        vars(trainer.fit_loop)["run"] = partial(self._saving.guard, trainer.fit_loop.run)
        self._undo.callback(vars(trainer.fit_loop).pop, "run")
        pl_module.progress.prepare(pl_module)
        if pl_module.progress.continues:
            self._continue_from_memory(trainer, pl_module)
        self._saving.signals.watch()

    def _continue_from_memory(self, trainer: Trainer, model: Any) -> None:
        """What the Trainer does with a checkpoint. After a run that ended by itself, its limits count anew."""
        left = model.progress.left
        left.trainer.load_optimizers(trainer)
        model.progress.new_options = not left.stopped or checkpoints.options_differ(model, {MODEL_KEY: left.arguments})
        if left.stopped:
            left.trainer.load_position(trainer, savers=True)
            self._loops, model.assigned_in_run = left.trainer.loops, dict(left.assigned)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.progress.new_options:  # restoring an optimiser has brought back its old ones
            for optimizer, options in zip(trainer.optimizers, self._options, strict=True):
                for group, wanted in zip(optimizer.param_groups, options, strict=True):
                    group.update(wanted)
        self._saving.signals.take_over()
        if trainer.received_sigterm:
            self._saving.signals.received.add(signal.SIGTERM)
        if self._loops and owes_validation(self._loops) and trainer.enable_validation:
            self._validates_first = True
            internals.forget_validations(trainer)
        first, last = First(self._saving, self.on_exception), AfterEpoch(self._saving.end_epoch)
        trainer.callbacks = [first, *trainer.callbacks, last]  # type: ignore[attr-defined]
        if trainer.world_size > 1 and trainer.num_nodes == 1 and pl_module.device.type == "cpu":
            self._undo.enter_context(on_one_machine())
        pl_module.start_training()
        self._saving.start(self._loops)
        pl_module.progress.forget_last()

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._move_on(trainer)

    def _move_on(self, trainer: Trainer) -> None:
        """The validation that a stop had cut short begins, or will not come. No later checkpoint may ask for it."""
        if self._loops and owes_validation(self._loops):
            trainer.fit_loop.epoch_loop.val_loop.batch_progress.total.reset()
        self._loops, self._validates_first = None, False

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._saving.end_cycle()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._saving.end_run()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.fitting:
            self._saving.wants_point = True
        # If the process is killed, the logs then reach as far as the checkpoint.
        for logger in trainer.loggers if self.fitting else ():
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()
            elif isinstance(logger, CSVLogger):
                logger.save()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.fitting:
            self._move_on(trainer)
            if self._finishes_later:
                self.finish(trainer)
            return
        _check_checkpoint(trainer)
        self._choose_threads(pl_module)
        if threading.current_thread() is threading.main_thread():  # Lightning's handler waits for a training batch
            signal.signal(signal.SIGTERM, self._on_sigterm or signal.SIG_DFL)

    on_test_start = on_validation_start

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.fitting, self.saved_threads = False, None
        pl_module.updates = ()
        self._undo.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        pl_module.progress.running, pl_module.progress.before_step = False, None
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


def _check_checkpoint(trainer: Trainer) -> None:
    """A user's own `CheckpointIO` may have read it without a look at its sums."""
    if trainer.ckpt_path and (path := local_path(trainer.ckpt_path)) and zipfile.is_zipfile(path):
        check_undamaged(path)
