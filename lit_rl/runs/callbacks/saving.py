"""Saves on a timer, on signals and on errors, and the triggers of `ModelCheckpoint` that miss here."""

import signal
import threading
import time
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lit_rl import internals
from lit_rl.runs.continuation import Continuation, is_dev_run, present_state
from lit_rl.runs.learner import learner
from lit_rl.runs.rescue import Rescue
from lit_rl.runs.signals import STOPS, Signals, Stop, may_end_process
from lit_rl_datamodules.support.ranks import sum_over_ranks

SAVE_SECONDS = 600.0
"""The most time between two checkpoints from which a run can continue."""
CLOSE_SECONDS = 4.0
"""How long the environments may take to close after a signal."""


class Saving(Checkpoint):
    """Acts between cycles, where the state is whole and all ranks can agree. Make it before `fit` sets signals.

    It is a `Checkpoint` because Lightning ends an epoch with the callbacks of that class, when all else is done.
    """

    def __init__(self, trainer: Trainer, continuation: Continuation) -> None:
        self._trainer, self._continuation = trainer, continuation
        requeue = getattr(internals.cluster_environment(trainer), "requeue_signal", None)
        self.rescue = Rescue(trainer, continuation)
        self.signals = Signals([requeue] if requeue else [], self.rescue.save, self.rescue.quit)
        self._agreed: list[int] = []
        self._leaving: int | None = None
        self._wants_point = False
        """Set after a save, so that the run never goes back to before its newest checkpoint."""

    def start(self) -> None:
        """Call this when the run has started."""
        trainer = self._trainer
        callbacks = [] if is_dev_run(trainer) else trainer.checkpoint_callbacks
        self._savers = [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]
        self._updates, self._now = trainer.global_step, time.monotonic()
        self._saved_at = [self._now] * (len(self._savers) + 1)
        """When each callback's own interval last passed, and then ours."""
        self._late = [False] * len(self._saved_at)
        self.rescue.start(self._save_to_continue if self._savers else None)
        self.signals.channel = self.rescue.channel

    def end_cycle(self) -> None:
        """Let the ranks agree on whether to stop, to take a restore point, to save and to heed a signal."""
        trainer, then, self._now = self._trainer, self._now, time.monotonic()
        # Our interval leaves room for the next cycle, and for its being slower than this one.
        periods = [*map(internals.save_seconds, self._savers), 0.9 * SAVE_SECONDS - (self._now - then)]
        late = [self._now - at >= period for at, period in zip(self._saved_at, periods, strict=True)]
        own = [trainer.should_stop, self._wants_point or self.rescue.point_is_due, *late, *self._pending()]
        trainer.should_stop, self._wants_point, *flags = self._on_any_rank(own)
        self._late, self._agreed = flags[: len(late)], list(compress(self.signals.numbers, flags[len(late) :]))
        self._leaving = self._leaving or next((number for number in self._agreed if number in STOPS), None)
        if not (trainer.is_last_batch or trainer.should_stop):
            self._act()
        for saver in self._savers:  # it would skip a save after cycles without an update, as in the warm-up
            internals.set_saved(saver, trainer, bool(internals.save_steps(saver)))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._wants_point = True
        self._act()

    def _act(self) -> None:
        """Do what the last cycle called for. In an epoch's last, that waits: a resumed run would skip its end."""
        trainer, late, self._late = self._trainer, self._late, [False] * len(self._saved_at)
        self._saved_at = [self._now if due else at for due, at in zip(late, self._saved_at, strict=True)]
        steps = [internals.save_steps(saver) for saver in self._savers]
        passed = [bool(every) and trainer.global_step // every > self._updates // every for every in steps]
        if self._wants_point or self._leaving or any(late + passed):
            self.rescue.take_point()
        for saver, due, has_passed in zip(self._savers, late, passed, strict=False):
            if due or has_passed:
                internals.save_now(saver, trainer)
        self._updates = trainer.global_step
        if late[-1] and self._savers and not self._leaving:
            self._save_to_continue()
        for number in set(self._agreed) & self.signals.lightnings.keys():
            self.signals.received.discard(number)
            self.signals.lightnings[number](number, None)
        self._agreed, self._wants_point, self.rescue.between_cycles = [], False, False
        self._leave_if_asked()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._wants_point = True
        for logger in trainer.loggers:  # if the process is killed, the logs then reach as far as the checkpoint
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()
            elif isinstance(logger, CSVLogger):
                logger.save()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._continuation.end(present_state(trainer))
        self._continuation.leave(trainer, stopped=False)
        self.signals.channel = None
        flags = self._on_any_rank(self._pending())
        self._leaving = self._leaving or next(compress(STOPS, flags), None)
        self._leave_if_asked()

    def guard(self, run: Callable[[], None]) -> None:
        """Call the fit loop's `run`, and save if it raises. In spawned ranks, Lightning calls no `on_exception`."""
        try:
            run()
        except BaseException as exception:
            self.signals.hold()
            self.signals.save(exception)
            if isinstance(exception, Stop):
                self._close_environments(exception)
            raise

    def _close_environments(self, stop: Stop) -> None:
        """End the process if that takes long, since an environment that hangs in `step` may well hang in `close`."""
        timer = threading.Timer(CLOSE_SECONDS, self.rescue.quit, [stop])
        if may_end_process(stop):
            timer.start()
        try:
            learner(self._trainer.lightning_module).data_source.teardown("exception")
        finally:
            timer.cancel()
        if not self._leaving and stop.number == signal.SIGTERM:
            self.rescue.end_helpers()

    def _leave_if_asked(self) -> None:
        if self._leaving:
            self.signals.hold()
            raise Stop(self._leaving)

    def _pending(self) -> list[bool]:
        return [number in self.signals.received for number in self.signals.numbers]

    def _on_any_rank(self, flags: list[bool]) -> list[bool]:
        if self._trainer.world_size == 1:
            return flags
        counts = sum_over_ranks(torch.tensor(flags, dtype=torch.int32, device=self._trainer.strategy.root_device))
        return [count > 0 for count in counts.tolist()]

    def _save_to_continue(self) -> str:
        """Refresh the file that holds the latest state, or make one beside the other checkpoints."""
        trainer = self._trainer
        whole = [saver for saver in self._savers if not saver.save_weights_only]
        if saver := next((saver for saver in whole if saver.save_last is True), None):
            internals.save_last_now(saver, trainer)
            path = saver.last_model_path
        elif saver := next((saver for saver in whole if saver.monitor is None and saver.save_top_k == 1), None):
            internals.save_now(saver, trainer)
            path = saver.best_model_path
        else:
            trainer.save_checkpoint(path := f"{self._savers[0].dirpath}/resume.ckpt", weights_only=False)
        return path
