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
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info

from lit_rl import internals
from lit_rl.checkpoints.format import Checkpoint, Header
from lit_rl.checkpoints.trainer_state import owes_validation
from lit_rl.checkpoints.writing import SafeCheckpointIO
from lit_rl.engine.compile.allocator import keeping_freed_memory
from lit_rl.engine.compile.pipes import summing_through_pipes
from lit_rl.runs.callbacks.monitors import WaitForMetrics
from lit_rl.runs.callbacks.progress import StepAxis, in_place_of
from lit_rl.runs.callbacks.saving import Saving
from lit_rl.runs.continuation import Continuation
from lit_rl.runs.learner import Diverged, Phase, is_finite, learner
from lit_rl.runs.signals import heed_interrupts
from lit_rl.runs.threads import PARALLEL_PRODUCTS, chosen_threads
from lit_rl.runs.versions import reserve_versions
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.checkpoint_file import check_undamaged
from lit_rl_datamodules.support.paths import local_path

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
        self.continuation = Continuation()
        self.log_every = 0
        """The Trainer's `log_every_n_steps`, which counts optimiser steps here."""
        self._threads: int | None = None
        self._owes_validation = False
        """Whether a stop cut a validation short, which the continued run then begins with."""
        self._undo = ExitStack()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of a model, or a spawned process, has no run and nothing to undo

    # Called by the algorithm

    def lift_epoch_limit(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit" and trainer.state.status == "running" and trainer.max_epochs is None:
            self._replace(trainer.fit_loop, "max_epochs", -1)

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
        trainer.callbacks = [StepAxis(), *map(in_place_of, trainer.callbacks)]
        if trainer.state.fn == "fit":
            model, seed = learner(trainer.lightning_module), os.environ.get("PL_GLOBAL_SEED")
            model.run_seed, model.argument_record.assigned_in_run = None if seed is None else int(seed), {}
        return [self, WaitForMetrics()]

    def between_steps(self) -> None:
        """For an algorithm whose run could go on from between any two steps to call there."""
        self._saving.rescue.between_steps()

    def finish_if_spent(self, trainer: Trainer) -> None:
        """At its total, end the run with a last validation, even if `min_epochs` or `min_steps` are not met."""
        budget = learner(trainer.lightning_module).budget
        if budget.spent >= budget.total or 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True
            self._replace(trainer.fit_loop, "min_epochs", None)
            self._replace(trainer.fit_loop.epoch_loop, "min_steps", None)

    def save(self, trainer: Trainer, checkpoint: Checkpoint, algorithm: str) -> None:
        """Add what trained the weights and, unless the checkpoint has weights alone, the state of every rank."""
        model = learner(trainer.lightning_module)
        if not is_finite(trainer.lightning_module):
            raise Diverged.near(model.env_steps)
        header = Header(
            algorithm=algorithm,
            own_arguments=model.argument_record.own,
            assigned=dict(model.argument_record.assigned_in_run),
            seed=model.run_seed,
            precision=str(trainer.precision),
            accelerator=trainer.strategy.root_device.type,
            devices=trainer.num_devices,
            num_nodes=trainer.num_nodes,
            threads=self._threads,
            compiled=model.compiled,
            metrics={name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1},
        )
        checkpoint.complete(header, model.argument_record.values, model.data_source)
        if checkpoint.optimizers:
            checkpoint.ranks = self.continuation.all_states(trainer)

    # Called by the Trainer, in this order

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _check_supported(trainer)
        self._undo.enter_context(warnings.catch_warnings())
        for message in _HARMLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            # This stays, for `trainer.save_checkpoint` after the run. It writes the same files.
            trainer.strategy.checkpoint_io = SafeCheckpointIO()
        self.continuation.begin()
        self._replace(pl_module, "trainer_phase", Phase.STARTING if stage == "fit" else Phase.EVALUATING)
        if stage != "fit":
            return
        if not learner(pl_module).data_source.validates:
            self._replace(trainer, "limit_val_batches", 0)
        self._replace(trainer, "num_sanity_val_steps", 0)
        # Lightning counts batches for this, and would log a callback's values once in fifty cycles.
        self.log_every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        self._replace(trainer, "log_every_n_steps", min(self.log_every, 1))
        self._saving = Saving(trainer, self.continuation)
        self._undo.callback(self._saving.rescue.close)
        self._undo.callback(self._saving.signals.close)
        self._replace(pl_module, "updates", ())  # so that the model holds none once the run has ended

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_work(trainer)
        self._threads = torch.get_num_threads()
        if not torch.backends.cudnn.benchmark:  # its fastest convolutions add up in any order
            self._replace(torch.backends.cudnn, "deterministic", True)
        vars(trainer.fit_loop)["run"] = partial(self._saving.guard, trainer.fit_loop.run)
        self._undo.callback(vars(trainer.fit_loop).pop, "run")
        self.continuation.prepare(trainer)
        learner(pl_module).seed_run()
        self._saving.signals.watch()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, loops = learner(pl_module), self.continuation.loops
        model.trainer_phase = Phase.TRAINING
        self._saving.signals.take_over()
        if trainer.received_sigterm:
            self._saving.signals.received.add(signal.SIGTERM)
        self._owes_validation = bool(loops and owes_validation(loops))
        # The first callback hears of each event even if another one's hook raises.
        first = LambdaCallback(
            on_train_batch_end=self._saving.rescue.note_cycle,
            on_validation_start=lambda *_: self._saving.rescue.take_point(before_validation=True),
            on_exception=self.on_exception,
        )
        trainer.callbacks = [first, *trainer.callbacks, self._saving]  # type: ignore[attr-defined]
        if trainer.world_size > 1 and trainer.num_nodes == 1 and pl_module.device.type == "cpu" and os.name == "posix":
            self._undo.enter_context(summing_through_pipes())
        if pl_module.device.type == "cpu":  # This comes after the replay is made, which would fill the kept space.
            self._undo.enter_context(keeping_freed_memory())
        self.continuation.start(trainer)
        model.start_training()
        argument, unit, spent, total = model.budget
        if spent >= total:
            rank_zero_info(f"The model already has {spent:,} {unit}. Raise `{argument}` to go on.")
        if self._owes_validation and trainer.enable_validation:  # a Trainer that should stop would not begin it
            internals.forget_validations(trainer)
        else:
            self.finish_if_spent(trainer)
        self._saving.start()
        self.continuation.forget_last_fit()

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        if self._owes_validation:  # it begins now or will not come, so no later checkpoint may ask for it
            trainer.fit_loop.epoch_loop.val_loop.batch_progress.total.reset()
            self._owes_validation = False

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._saving.end_cycle()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if learner(pl_module).trainer_phase is Phase.EVALUATING:
            self._begin_work(trainer)
            if threading.current_thread() is threading.main_thread():  # Lightning's handler waits for a training batch
                signal.signal(signal.SIGTERM, self._on_sigterm or signal.SIG_DFL)
        elif self._owes_validation:
            self.on_train_batch_start(trainer)
            self.finish_if_spent(trainer)

    on_test_start = on_validation_start

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self.continuation.running = False
        self._undo.close()

    on_exception = teardown

    def _begin_work(self, trainer: Trainer) -> None:
        # A user's own `CheckpointIO` may have read the checkpoint without a look at its sums.
        if trainer.ckpt_path and (path := local_path(trainer.ckpt_path)) and zipfile.is_zipfile(path):
            check_undamaged(path)
        module, model = trainer.lightning_module, learner(trainer.lightning_module)
        products = max(parameter.numel() for parameter in module.parameters()) * getattr(model, "batch_size", 256)
        is_small = model.policy.is_small and products < PARALLEL_PRODUCTS
        threads = chosen_threads(model.num_threads, self.continuation.threads, is_small)
        if threads != torch.get_num_threads():
            self._undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)

    def _replace(self, owner: object, name: str, value: Any) -> None:
        """Set an attribute until the Trainer's call ends."""
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def _check_supported(trainer: Trainer) -> None:
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy):
        raise InputError(f"{type(trainer.strategy).__name__} is not supported. Use `strategy='ddp'`.")
    if trainer.precision in ("16-true", "bf16-true"):
        mixed = trainer.precision.replace("true", "mixed")
        raise InputError(f"Statistics and log-probabilities need float32. Use `precision='{mixed}'`.")
    if isinstance(trainer.val_check_interval, int) and trainer.val_check_interval > 1:
        raise InputError("A batch is a whole cycle. Use the datamodule's `eval_every`, not `val_check_interval`.")
