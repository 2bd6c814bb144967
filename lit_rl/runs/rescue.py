"""Saving a run that an error or a signal ends, as it was after its last whole cycle."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_info

from lit_rl.checkpoints.format import RankState
from lit_rl.runs.continuation import Continuation, present_state
from lit_rl.runs.learner import Budget, Diverged, is_finite, learner
from lit_rl.runs.restore_point import RestorePoint
from lit_rl.runs.signals import Stop
from lit_rl_datamodules.support.ranks import SideChannel, sum_over_ranks

POINT_SHARE = 0.005
"""The share of a run's time that restore points may take. Cycles that are too short for one each share one."""
MAX_POINT_SECONDS = 30.0
LONG_CYCLE_SECONDS = 1.0
"""A cycle that goes on for this long after a point was due gets one inside, if its algorithm allows that."""
_FIRST_POINTS = 4
"""So many come in any case, since the first ones take longer than the rest."""


class Rescue:
    """Keeps a restore point, and saves it in the end. All ranks take each point together.

    Args:
        trainer: As its `fit` begins.
        continuation: What gets the state from which the run can go on.
    """

    def __init__(self, trainer: Trainer, continuation: Continuation) -> None:
        self._trainer, self._continuation, self._model = trainer, continuation, learner(trainer.lightning_module)
        self._began, self._points = time.time(), 0
        self.channel: SideChannel | None = None
        """To the other ranks, if there are any."""

    def start(self, write: Callable[[], str] | None) -> None:
        """Take the first point. `write` saves the run as it is and returns the path, if there are checkpoints."""
        self._write, self._began, self._spent_at_start = write, time.time(), self._model.budget.spent
        self.channel = SideChannel() if self._trainer.world_size > 1 else None
        self.note_cycle()
        self.between_cycles = False
        """Whether the latest cycle has ended and the next has not begun."""
        self.take_point()
        # The Trainer has already moved on from the state that its loops were restored to.
        self._point.trainer.loops = self._continuation.loops or self._point.trainer.loops

    def close(self) -> None:
        """Free the point and the channel."""
        vars(self).pop("_point", None)
        channel, self.channel, self._points = self.channel, None, 0
        if channel:
            channel.close()

    def note_cycle(self, *hook_arguments: Any) -> None:
        """Call this as soon as a cycle has ended."""
        self.between_cycles = True
        self._whole_spent, self._whole_steps = self._model.budget.spent, self._model.env_steps

    @property
    def point_is_due(self) -> bool:
        return self._points < _FIRST_POINTS or time.monotonic() >= self._next_point

    def take_point(self, before_validation: bool = False) -> None:
        start, snapshot = time.monotonic(), self._model.data_source.snapshot(True)
        # All ranks must keep the same point, though one may fail in the line above or in its next step.
        self._wait_for_ranks()
        self._point = RestorePoint(self._trainer, snapshot)
        self._points, self._validating = self._points + 1, before_validation
        if before_validation:
            self._point.trainer.before_validation(self._trainer)
        self._wait_for_ranks()
        now = time.monotonic()
        self._next_point = now + min((now - start) / POINT_SHARE, MAX_POINT_SECONDS)

    def _wait_for_ranks(self) -> None:
        if self.channel:
            sum_over_ranks(torch.ones((), device=self._trainer.strategy.root_device)).item()

    def between_steps(self) -> None:
        """Take a point inside a long cycle. The continued run then finishes that cycle.

        Several ranks take none, since they would have to agree at every step.
        """
        if self.channel or time.monotonic() < self._next_point + LONG_CYCLE_SECONDS:
            return
        if self._model.budget.spent < self._model.budget.total:
            self.take_point()
            self._point.trainer.before_cycle()

    def save(self, exception: BaseException) -> None:
        """Go back to the last whole cycle, save it, and say how to go on."""
        trainer, is_error = self._trainer, not isinstance(exception, Stop | KeyboardInterrupt)
        if not (self._points and self._continuation.running):
            return
        if self.channel and not isinstance(exception, Stop):
            with suppress(RuntimeError):
                if not self.channel.news():
                    self.channel.announce(f"On rank {trainer.global_rank}: {exception!r}")
        if isinstance(exception, Diverged) or (is_error and not is_finite(trainer.lightning_module)):
            self._continuation.end(present_state(trainer, whole=False))
            if self.channel and self._write:
                with suppress(RuntimeError):
                    self.channel.meet(None)  # so that no rank saves
            return
        try:
            self._go_back_and_write(exception, is_error)
        except Exception as error:  # it must not hide the exception
            message = f"The run's last cycle could not be saved: {error}"
            if isinstance(exception, Stop):
                exception.fail(message)
            elif is_error:
                exception.add_note(message)
            else:  # Lightning does not show a KeyboardInterrupt
                print(message, file=sys.stderr)

    def _go_back_and_write(self, exception: BaseException, is_error: bool) -> None:
        in_environments = is_error and _comes_from_environments(exception)
        failed = in_environments and not self._validating
        if is_error and self.channel is None and self._point.spent < self._whole_spent:
            failed |= not self._catch_up()
        state = self._point.go_back(self._trainer)
        state["failed"] = failed
        self._continuation.end(state)
        try:
            path = self._write_with_other_ranks(state, is_error)
        finally:
            self._continuation.leave(self._trainer, stopped=True)
        if is_error and path:
            exception.add_note(_advice(self._model.budget, path, failed, in_environments and self._validating))
        elif path:
            rank_zero_info(f"\nStopping on a signal. The run can continue from {path}")

    def _catch_up(self) -> bool:
        """After an error, take a point of the present state. Return whether its episodes can go on."""
        if self.between_cycles:
            with suppress(Exception):
                self.take_point()
                return True
        # The weights and the replay are sound, and what environments save of themselves is only moments old.
        self._model.env_steps = self._whole_steps  # the broken cycle will be played again
        self._point = RestorePoint(self._trainer, self._point.snapshot)
        if not self.between_cycles:
            self._point.trainer.before_cycle()
        return False

    def _write_with_other_ranks(self, state: RankState, is_error: bool) -> str | None:
        own = self._points, is_error, state["failed"]
        if self._write is None:
            return None
        met: list[Any] = self.channel.meet(own) if self.channel else [own]
        if None in met or len({points for points, _, _ in met}) > 1:
            raise RuntimeError("the ranks have not stopped after the same cycle.")
        if any(error for _, error, _ in met) and not self._point.spent:
            return None  # a run that never began would only stand in the way of a mended one
        resumed = self._trainer.ckpt_path
        if resumed and self._point.spent == self._spent_at_start and not any(f for _, _, f in met):
            return str(resumed)  # which has all there is
        if self.channel is None:
            return self._write()
        with self.channel.at_first(state) as states:
            if not states:
                return None
            with _alone(self._trainer, self._continuation, states):
                return self._write()

    def end_helpers(self) -> None:
        """Kill the processes that began during the run, such as a compiler that was interrupted."""
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                # The servers of `multiprocessing` end by themselves, and it warns if they are killed.
                if child.create_time() > self._began and "from multiprocessing." not in " ".join(child.cmdline()):
                    for process in [*child.children(recursive=True), child]:
                        with suppress(psutil.NoSuchProcess):
                            process.kill()

    def quit(self, exception: BaseException) -> None:
        """From another thread, do what can be done of the Trainer's work after an exception, and end the process."""
        self.end_helpers()
        trainer: Any = self._trainer
        for callback in trainer.callbacks[1:]:  # the first one's hook works only in the main thread
            if not isinstance(callback, Checkpoint):
                with suppress(Exception):
                    callback.on_exception(trainer, trainer.lightning_module, exception)
        code = exception.code if isinstance(exception, Stop) else None
        if not isinstance(code, int):
            traceback.print_exception(exception)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(code if isinstance(code, int) else 1)


@contextmanager
def _alone(trainer: Trainer, continuation: Continuation, states: list[RankState]) -> Iterator[None]:
    """Let rank 0 save the `states` of all ranks by itself. The Trainer's own connections may be blocked for good."""
    strategy = vars(trainer.strategy)
    stand_ins = dict.fromkeys(("barrier", "broadcast", "reduce_boolean_decision"), lambda value=None, *_, **__: value)
    strategy.update(stand_ins)
    continuation.saved = states
    try:
        yield
    finally:
        continuation.saved = None
        for name in stand_ins:
            del strategy[name]


def _comes_from_environments(error: BaseException) -> bool:
    """Whether it passed through the package that steps them and checks what they return."""
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
    return any(name.startswith("lit_rl_datamodules.") for name in modules - {SideChannel.__module__})


def _advice(budget: Budget, path: str, new_episodes: bool, in_validation: bool) -> str:
    text = (
        f"The run is saved at {budget.spent:,} {budget.unit}. To continue it, give it the same --run_dir "
        f"or --ckpt_path {path}, which is `ckpt_path` in Python."
    )
    if new_episodes:
        return f"{text} It then begins new episodes, and so does not repeat the steps that led here."
    if in_validation:
        return f"{text} It validates first: for new episodes there change `eval_seed`, or set `eval_episodes` to 0."
    return text
