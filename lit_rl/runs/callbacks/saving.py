"""Saves on a timer, on signals and on errors, and the triggers of `ModelCheckpoint` that miss here."""

import signal
import threading
import time
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from lit_rl import internals
from lit_rl.runs.continuation import Continuation, is_dev_run, present_state
from lit_rl.runs.learner import learner
from lit_rl.runs.rescue import Rescue, quit_process
from lit_rl.runs.signals import STOPS, Signals, Stop, may_end_process
from lit_rl_datamodules.support.ranks import SideChannel, sum_over_ranks

SAVE_SECONDS = 600.0
"""The most time between two checkpoints from which a run can continue."""
CLOSE_SECONDS = 4.0
"""How long the environments may take to close after a signal."""


class Saving:
    """Acts between cycles, where the state is whole and all ranks can agree. Make it before `fit` sets signals."""

    def __init__(self, trainer: Trainer, continuation: Continuation) -> None:
        self._trainer, self._continuation = trainer, continuation
        requeue = getattr(internals.cluster_environment(trainer), "requeue_signal", None)
        self.signals = Signals([requeue] if requeue else [], self._save_on_exception, self._quit)
        self._rescue: Rescue | None = None
        self._channel: SideChannel | None = None
        self._agreed: list[int] = []
        self._leaving: int | None = None
        self.wants_point = False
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
        self.signals.channel = self._channel = SideChannel() if trainer.world_size > 1 else None
        self._rescue = Rescue(
            trainer, self._continuation, self._save_to_continue if self._savers else None, self._channel
        )

    def between_steps(self) -> None:
        if self._rescue and not self._channel:  # ranks would have to agree at every step
            self._rescue.between_steps()

    def note_cycle(self) -> None:
        """Call this as soon as a cycle has ended."""
        assert self._rescue is not None
        self._rescue.note_cycle()

    def end_cycle(self) -> None:
        assert self._rescue is not None
        trainer, then, self._now = self._trainer, self._now, time.monotonic()
        # Our interval leaves room for the next cycle, and for its being slower than this one.
        periods = [*map(internals.save_seconds, self._savers), 0.9 * SAVE_SECONDS - (self._now - then)]
        late = [self._now - at >= period for at, period in zip(self._saved_at, periods, strict=True)]
        own = [trainer.should_stop, self.wants_point or self._rescue.point_is_due, *late, *self._pending()]
        trainer.should_stop, self.wants_point, *flags = self._on_any_rank(own)
        self._late, self._agreed = flags[: len(late)], list(compress(self.signals.numbers, flags[len(late) :]))
        self._leaving = self._leaving or next((number for number in self._agreed if number in STOPS), None)
        if not (trainer.is_last_batch or trainer.should_stop):
            self._act()
        for saver in self._savers:  # it takes a `global_step` that stands still for a run that does
            internals.set_saved(saver, trainer, bool(internals.save_steps(saver)))

    def start_validation(self) -> None:
        assert self._rescue is not None
        self._rescue.take_point(before_validation=True)

    def end_epoch(self) -> None:
        self.wants_point = True
        self._act()

    def _act(self) -> None:
        """Do what the last cycle called for. In an epoch's last, that waits: a resumed run would skip its end."""
        assert self._rescue is not None
        trainer, late, self._late = self._trainer, self._late, [False] * len(self._saved_at)
        self._saved_at = [self._now if due else at for due, at in zip(late, self._saved_at, strict=True)]
        steps = [internals.save_steps(saver) for saver in self._savers]
        passed = [bool(every) and trainer.global_step // every > self._updates // every for every in steps]
        if self.wants_point or self._leaving or any(late + passed):
            self._rescue.take_point()
        for saver, due, has_passed in zip(self._savers, late, passed, strict=False):
            if due or has_passed:
                internals.save_now(saver, trainer)
        self._updates = trainer.global_step
        if late[-1] and self._savers and not self._leaving:
            self._save_to_continue()
        for number in set(self._agreed) & self.signals.lightnings.keys():
            self.signals.received.discard(number)
            self.signals.lightnings[number](number, None)
        self._agreed, self.wants_point, self._rescue.between_cycles = [], False, False
        self._leave_if_asked()

    def end_run(self) -> None:
        self._continuation.end(present_state(self._trainer))
        self._continuation.leave(self._trainer, stopped=False)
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

    def close(self) -> None:
        self.signals.close()
        if channel := self._channel:
            self._channel = None
            channel.close()
        self._rescue = None

    def _save_on_exception(self, exception: BaseException) -> None:
        if self._rescue:
            self._rescue.save(exception)

    def _close_environments(self, stop: Stop) -> None:
        """One that hangs in `step` may well hang in `close`."""
        timer = threading.Timer(CLOSE_SECONDS, self._quit, [stop])
        if may_end_process(stop):
            timer.start()
        try:
            learner(self._trainer.lightning_module).data_source.teardown("exception")
        finally:
            timer.cancel()
        if self._rescue and not self._leaving and stop.number == signal.SIGTERM:
            self._rescue.end_helpers()

    def _quit(self, exception: BaseException) -> None:
        if self._rescue:
            self._rescue.end_helpers()
        quit_process(self._trainer, exception)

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


class First(Callback):
    """As the first callback, it tells `saving` of an event even if another one's hook raises.

    For the same reason, it calls the hook `tidy_up` after an exception.
    """

    def __init__(self, saving: Saving, tidy_up: Callable[[Trainer, LightningModule, BaseException], None]) -> None:
        self._saving, self._tidy_up = saving, tidy_up

    def on_train_batch_end(self, *args: Any) -> None:
        self._saving.note_cycle()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saving.start_validation()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._tidy_up(trainer, pl_module, exception)


class AfterEpoch(Checkpoint):
    """Calls `action` when all else that ends an epoch is done. Lightning runs the callbacks of this class last."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._action()
