"""Stopping on a signal within seconds, wherever the run is.

A run that is told to stop does so in the first of three ways that works:

    at the end of its cycle    if that comes within `GRACE_SECONDS`
    by an exception            which the signal's handler raises in the main thread
    from another thread        if the main one is stuck outside Python, or swallows the exception
"""

import _thread
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

from lit_rl_datamodules.support.ranks import SideChannel

GRACE_SECONDS = 3.0
"""How long a signal waits for the end of the cycle."""
STUCK_SECONDS = 1.5
"""How long the main thread then has to react."""
STOPS = (signal.SIGINT, signal.SIGTERM)

_POLL_SECONDS = 0.2
_listening: set[int] = set()
"""The sockets to which Python writes each signal's number."""


def _stop_listening() -> None:
    """A forked child's signals must not pass for ours."""
    if _listening:
        _listening.clear()
        signal.set_wakeup_fd(-1)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_listening)


class Stop(SystemExit):
    """Ends a run on a signal, with a shell's exit code for it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number

    def fail(self, message: str) -> None:
        """End the process as an error does, so that nobody takes the stop for a clean one."""
        self.code, self.args = message, (message,)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return SystemExit, self.args


class Signals:
    """Takes over the signals for one `fit`. Make it before `fit` sets its own handlers.

    Args:
        others: Signals to note beside `STOPS`. They wait for the cycle's end however long that takes.
        save: Saves the run that an exception ends. It is called at most once, in any thread.
        quit: Ends the process from another thread, with what the main one would have raised.
    """

    def __init__(
        self, others: Sequence[int], save: Callable[[BaseException], None], quit: Callable[[BaseException], None]
    ) -> None:
        self.numbers = [*STOPS, *others]
        self.received: set[int] = set()
        self.lightnings: dict[int, Any] = {}
        """The handlers that Lightning had set for the `others`."""
        self.channel: SideChannel | None = None
        """To the other ranks, while they train."""
        self._users = {number: signal.getsignal(number) for number in self.numbers}
        self._save, self._quit, self._pid = save, quit, os.getpid()
        self._in_main = threading.current_thread() is threading.main_thread()
        self._taken_over = self._overdue = self._saved = False
        self._reason: BaseException | None = None
        """Why the run must stop."""
        self._deadline = self._raised_at = 0.0
        self._saving = threading.Lock()
        self._arrived = threading.Event()
        """Whether the main thread has begun to end the run."""
        self._undo = ExitStack()

    # In the main thread

    def watch(self) -> None:
        """Start the thread. Python runs no handler while the main thread is in C, but it does write to a socket."""
        if not self._in_main:
            return
        self._reader, self._writer = map(self._undo.enter_context, socket.socketpair())
        self._writer.setblocking(False)
        if (theirs := signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)) == -1:
            _listening.add(self._writer.fileno())
            self._undo.callback(_stop_listening)
        else:  # an event loop needs it
            signal.set_wakeup_fd(theirs)
        (thread := threading.Thread(target=self._watch, name="lit_rl signals", daemon=True)).start()
        self._undo.callback(thread.join)
        self._undo.callback(self._wake, 0)

    def take_over(self) -> None:
        """From Lightning's handlers."""
        if not self._in_main:
            return
        signal.signal(signal.SIGTERM, self._note)
        if self._users[signal.SIGINT] is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._note)
        for number in self.numbers[len(STOPS) :]:
            if signal.getsignal(number) != self._users[number]:
                self.lightnings[number] = signal.signal(number, self._note)
        self._taken_over = True

    def hold(self) -> None:
        """The run is ending, and nothing more interrupts it."""
        self._arrived.set()

    def save(self, exception: BaseException) -> None:
        with self._saving:
            if not self._saved:
                self._saved = True
                self._save(exception)

    def close(self) -> None:
        """Put the user's handlers back. The Trainer fails to if an `on_exception` hook raises, as a save there may."""
        self.hold()
        self._undo.close()
        for number in filter(self._is_ours, self.numbers):
            signal.signal(number, self._users[number] or signal.SIG_DFL)  # None stands for one that Python did not set

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a child that was forked during the run, and has no part in it
            signal.signal(number, self._users[number] or signal.SIG_DFL)
            signal.raise_signal(number)
            return
        if self._arrived.is_set():
            return
        if self._overdue or (number == signal.SIGINT and number in self.received):  # a second Ctrl-C does not wait
            with self._saving:  # the run must stand still while the other thread saves it
                if time.monotonic() < self._raised_at + STUCK_SECONDS / 3:
                    return  # the last exception is still on its way up
                self._raised_at = time.monotonic()
            raise self._reason or Stop(number)
        self.received.add(number)
        self._wake(number)
        if number == signal.SIGTERM and callable(handler := self._users[number]):
            handler(number, frame)

    def _wake(self, number: int) -> None:
        with suppress(OSError):
            self._writer.send(bytes([number]))

    def _is_ours(self, number: int) -> bool:
        return signal.getsignal(number) == self._note

    # In the other thread

    def _watch(self) -> None:
        while self._reason is None:
            self._listen()
            if self._arrived.is_set():
                return
        if self._arrived.wait(self._deadline - time.monotonic()):
            return
        self._overdue = True
        for _ in range(2):
            self._interrupt()
            if self._arrived.wait(STUCK_SECONDS / 2):
                return
        self.save(self._reason)
        if not self._arrived.wait(STUCK_SECONDS) and may_end_process(self._reason):
            self._quit(self._reason)

    def _listen(self) -> None:
        numbers = self._reader.recv(256) if select.select([self._reader], [], [], _POLL_SECONDS)[0] else b""
        # While the environments first reset, SIGTERM is Lightning's, which waits for a batch.
        stops = [n for n in numbers if n in STOPS and (self._is_ours(n) if self._taken_over else n == signal.SIGTERM)]
        news = str(int(stops[0])) if stops else None
        if channel := self.channel:
            with suppress(RuntimeError):  # rank 0 is gone, as the next exchange will tell
                if news:
                    channel.announce(news)
                elif (news := channel.news()) and not news.isdigit():
                    self._reason = RuntimeError(f"Another rank has stopped. {news}")
        if news and news.isdigit():
            self._reason, self._deadline = Stop(int(news)), time.monotonic() + GRACE_SECONDS

    def _interrupt(self) -> None:
        """Make the main thread run `_note`."""
        # A signal waits while its own handler runs. Another would nest, and two may not fit on the signal stack.
        numbers = (self._reason.number, *STOPS) if isinstance(self._reason, Stop) else STOPS
        if number := next(filter(self._is_ours, numbers), None):
            if sys.platform == "win32":
                _thread.interrupt_main(number)
            else:  # a real signal also ends a wait
                signal.pthread_kill(threading.main_thread().ident or 0, number)


def heed_interrupts(handler: Any) -> None:
    """Put back the `handler` for Ctrl-C. After one, Lightning ignores the next, and does not always undo that."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, handler or signal.SIG_DFL)


def may_end_process(reason: BaseException) -> bool:
    """At a prompt or in a notebook, only SIGTERM is meant for more than the run."""
    return not hasattr(sys, "ps1") or (isinstance(reason, Stop) and reason.number == signal.SIGTERM)
