"""Saves on a timer and on signals, and the triggers of `ModelCheckpoint` that miss under manual optimisation."""

import signal
import threading
import time
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lit_rl import internals
from lit_rl_datamodules.ranks import sum_over_ranks

SAVE_SECONDS = 600.0
"""The most time between two checkpoints from which a run can continue."""

_STOPS = (signal.SIGINT, signal.SIGTERM)


class Saving:
    """Acts between cycles, where the state is whole and all ranks can agree. Make it before `fit` sets signals."""

    def __init__(self, trainer: Trainer, model: Any) -> None:
        self._trainer, self._model = trainer, model
        requeue = getattr(internals.cluster_environment(trainer), "requeue_signal", None)
        self._signals = [*_STOPS, *([requeue] if requeue else [])]
        self._users_handlers = {number: signal.getsignal(number) for number in self._signals}
        self._received: set[int] = set()
        self._agreed: list[int] = []
        self._leaving: int | None = None
        self._requeue: Any = None

    def start(self) -> None:
        """Take over from Lightning's handlers. The Trainer puts the user's back when it ends."""
        trainer = self._trainer
        callbacks = [] if self._model.is_dev_run else trainer.checkpoint_callbacks
        self._savers = [callback for callback in callbacks if isinstance(callback, ModelCheckpoint)]
        self._updates, self._now = trainer.global_step, time.monotonic()
        self._saved_at = [self._now] * (len(self._savers) + 1)
        """When each callback's own interval last passed, and then ours."""
        self._late = [False] * len(self._saved_at)
        if threading.current_thread() is not threading.main_thread():
            return
        signal.signal(signal.SIGTERM, self._note)
        if trainer.received_sigterm:
            self._received.add(signal.SIGTERM)
        if self._users_handlers[signal.SIGINT] is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._note)
        for number in self._signals[len(_STOPS) :]:
            if signal.getsignal(number) != self._users_handlers[number]:
                self._requeue = signal.signal(number, self._note)

    def stop(self) -> None:
        """Put the user's handlers back. The Trainer fails to if an `on_exception` hook raises, as a save there may."""
        for number, handler in self._users_handlers.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler or signal.SIG_DFL)  # None stands for one that Python did not set

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and (number in self._received or self._leaving == number):
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self._received.add(number)
        if number == signal.SIGTERM and callable(handler := self._users_handlers[number]):
            handler(number, frame)

    def end_cycle(self) -> None:
        trainer, then, self._now = self._trainer, self._now, time.monotonic()
        # Our interval leaves room for the next cycle, and for its being slower than this one.
        periods = [*map(internals.save_seconds, self._savers), 0.9 * SAVE_SECONDS - (self._now - then)]
        late = [self._now - at >= period for at, period in zip(self._saved_at, periods, strict=True)]
        trainer.should_stop, *flags = self._on_any_rank([trainer.should_stop, *late, *self._pending()])
        self._late, self._agreed = flags[: len(late)], list(compress(self._signals, flags[len(late) :]))
        self._leaving = self._leaving or next((number for number in self._agreed if number in _STOPS), None)
        if not (trainer.is_last_batch or trainer.should_stop):
            self.act()
        elif self._leaving:  # in case the job is killed during the validation
            self._save_to_continue()
        for saver in self._savers:  # it takes a `global_step` that stands still for a run that does
            internals.set_saved(saver, trainer, bool(internals.save_steps(saver)))

    def act(self) -> None:
        """Do what the last cycle called for. In an epoch's last, that waits: a resumed run would skip its end."""
        trainer, late, self._late = self._trainer, self._late, [False] * len(self._saved_at)
        self._saved_at = [self._now if due else at for due, at in zip(late, self._saved_at, strict=True)]
        for saver, due in zip(self._savers, late, strict=False):
            every = internals.save_steps(saver)
            if due or (every and trainer.global_step // every > self._updates // every):
                internals.save_now(saver, trainer)
        self._updates = trainer.global_step
        if (late[-1] or self._leaving) and (path := self._save_to_continue()) and self._leaving:
            rank_zero_info(f"\nStopping on a signal. The run can continue from {path}")
        for number in set(self._agreed) - set(_STOPS) if self._requeue else ():
            self._received.discard(number)
            self._requeue(number, None)
        self._agreed = []
        self._leave_if_asked()

    def end_run(self) -> None:
        flags = self._on_any_rank(self._pending())
        self._leaving = self._leaving or next(compress(_STOPS, flags), None)
        self._leave_if_asked()

    def _leave_if_asked(self) -> None:
        if self._leaving:
            self._model.progress.end(self._model, whole=True)
            raise SystemExit(128 + self._leaving)

    def _pending(self) -> list[bool]:
        return [number in self._received for number in self._signals]

    def _on_any_rank(self, flags: list[bool]) -> list[bool]:
        if self._trainer.world_size == 1:
            return flags
        counts = sum_over_ranks(torch.tensor(flags, dtype=torch.int32, device=self._trainer.strategy.root_device))
        return [count > 0 for count in counts.tolist()]

    def _save_to_continue(self) -> str | None:
        """Refresh the file that holds the latest state, or make one beside the other checkpoints."""
        trainer = self._trainer
        if not self._savers:
            return None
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


class OnException(Callback):
    """Calls `action`. As the first callback, it does so even if another one's hook raises."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._action()


class AfterEpoch(Checkpoint):
    """Calls `action` when all else that ends an epoch is done. Lightning runs the callbacks of this class last."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._action()
