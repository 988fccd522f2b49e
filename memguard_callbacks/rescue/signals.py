"""Holds SIGTERM and Ctrl-C back until the fit is at a point where it can be saved."""

import ctypes
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TypeAlias

from memguard_callbacks.run import Clock

Handler: TypeAlias = Callable[[int, FrameType | None], object] | int
_LEAST_HOLD_SECONDS, _STEPS_HELD = 20, 3


class HeldSignals:
    """The signal handlers of one fit.

    Attributes:
        held: The signal that has come, and not been passed on.
        is_due: The fit has been saved, so the signal may act.
    """

    def __init__(self, clock: Clock) -> None:
        self.held: int | None = None
        self.is_due = False
        self._clock = clock
        self._earlier: dict[int, Handler] = {}
        self._is_holding = self._has_wakeup = False
        self._steps, self._progress_at, self._step_seconds = 0, clock.monotonic(), 0.0
        self._came_at: float | None = None
        self._pid = os.getpid()

    def install(self, with_interrupt: bool) -> None:
        """Start holding SIGTERM, and Ctrl-C if `with_interrupt`. Only the main thread can."""
        if sys.platform == "win32" or not _is_main_thread():
            return
        self._is_holding = True
        # A handler that was set outside Python can't be called.
        if (earlier := signal.getsignal(signal.SIGTERM)) is not None:
            self._earlier[signal.SIGTERM] = earlier
        if with_interrupt and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._earlier[signal.SIGINT] = signal.default_int_handler
        for number in self._earlier:
            signal.signal(number, self._handle)
        if earlier == signal.SIG_DFL:
            self._take_wakeup()

    def uninstall(self) -> None:
        """Stop holding signals. Off the main thread the handler stays, and passes them on."""
        self._is_holding = False
        if not _is_main_thread():
            return
        for number, earlier in self._earlier.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, earlier)
        if self._has_wakeup:
            self._has_wakeup = False
            if (other := signal.set_wakeup_fd(-1)) != _wakeup_pipe(self._pid)[1]:
                signal.set_wakeup_fd(other)

    def release(self, number: int) -> None:
        """Let a signal act at the next `pass_on`. It may have come to another rank."""
        self.held, self.is_due = number, number in self._earlier

    @property
    def will_end_the_process(self) -> bool:
        # Process 1, as in a container, gets no signal that it doesn't handle.
        return self._earlier.get(self.held or 0) == signal.SIG_DFL and self._pid != 1

    def pass_on(self, number: int) -> None:
        """Deliver a signal to the handler from before `install`. Main thread only; may raise."""
        self.held, self.is_due, self._came_at = None, False, None
        if callable(earlier := self._earlier[number]):
            earlier(number, sys._getframe())
        elif earlier == signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def seconds_stuck(self, steps: int, is_saving: bool) -> float:
        """Return how long SIGTERM has waited in a step that seems to hang, or else 0.

        Call it on the watcher thread, which sees the signal even while Python's handlers can't run.

        Args:
            steps: Those that the fit has begun.
            is_saving: A save is under way, which counts as progress.
        """
        now = self._clock.monotonic()
        if is_saving or steps != self._steps:
            self._step_seconds = (now - self._progress_at) / max(steps - self._steps, 1)
            self._steps, self._progress_at = steps, now
        has_come = self.held == signal.SIGTERM
        if self._has_wakeup:
            with suppress(BlockingIOError):
                has_come |= signal.SIGTERM in os.read(_wakeup_pipe(self._pid)[0], 4096)
        if has_come and self._came_at is None:
            self._came_at = now
        waited = 0 if self._came_at is None else now - max(self._came_at, self._progress_at)
        return waited if waited > max(_LEAST_HOLD_SECONDS, _STEPS_HELD * self._step_seconds) else 0

    def give_up(self) -> None:
        """Deliver SIGTERM as if it had never been held. Call this on the watcher thread."""
        self._is_holding, self.held, self._came_at = False, None, None
        if self._earlier[signal.SIGTERM] == signal.SIG_DFL:  # The main thread may hang in C.
            ctypes.CDLL(None).signal(signal.SIGTERM, None)
        os.kill(self._pid, signal.SIGTERM)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A forked worker inherits the handler. A second Ctrl-C means "now".
        is_repeated = number == self.held == signal.SIGINT
        if self._is_holding and os.getpid() == self._pid and not is_repeated:
            self.held = number if self.held != signal.SIGTERM else self.held
        else:
            self.pass_on(number)

    def _take_wakeup(self) -> None:
        reader, writer = _wakeup_pipe(self._pid)
        with suppress(BlockingIOError):
            os.read(reader, 1 << 16)
        other = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._has_wakeup = other in (-1, writer)
        if not self._has_wakeup:  # An event loop's.
            signal.set_wakeup_fd(other)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@functools.cache
def _wakeup_pipe(pid: int) -> tuple[int, int]:
    """Return a pipe that is never closed, since only the main thread can unset it."""
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    os.register_at_fork(after_in_child=_uninstall_in_child)
    return ends


def _uninstall_in_child() -> None:
    """Remove the handlers in a forked worker, whose signals must act at once and on it alone."""
    handler = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(handler, HeldSignals):
        handler.uninstall()
