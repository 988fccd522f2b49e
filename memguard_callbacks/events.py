"""What the guard did or noticed, kept for the program and told to the user."""

import logging
import sys
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from memguard_callbacks.escaping import printable

logger = logging.getLogger("memguard_callbacks")


@dataclass(frozen=True)
class Event:
    """Something that the guard did or noticed, as listed in `MemGuard.events`.

    Args:
        kind: A fixed name to filter by, such as "save_skipped". The reference lists them all.
        message: The text that the user was shown.
        details: Figures and paths, as values that JSON can store.
        time: When it happened, in seconds since 1970.
    """

    kind: str
    message: str
    details: dict[str, Any] = field(default_factory=dict)
    time: float = field(default_factory=time.time)


class EventLog:
    """A guard's events over all its runs."""

    def __init__(self, verbose: bool) -> None:
        self.events: list[Event] = []
        self.listeners: list[Callable[[Event], None]] = []
        self.rank: int | None = None
        """Set while this process is one of several."""
        self._verbose = verbose

    def record(self, kind: str, message: str, *, quiet: bool = False, **details: Any) -> Event:
        """Keep an event and tell the user; a `quiet` one is logged at INFO and not at WARNING."""
        event = Event(kind, message, details)
        if self.rank is not None:
            details["rank"] = self.rank
        self.events.append(event)
        self.say(message, quiet)
        for listener in tuple(self.listeners):
            with log_errors("recording an event"):
                listener(event)
        return event

    def say(self, message: str, quiet: bool = False) -> None:
        """Tell the user something that is not kept as an event."""
        line = message if self.rank is None else f"[rank {self.rank}] {message}"
        tell(line, logging.WARNING if self._verbose and not quiet else logging.INFO)

    def has_said(self, message: str) -> bool:
        return any(event.message == message for event in self.events)


def tell(message: str, level: int = logging.WARNING) -> None:
    """Log one line, clear of any tqdm bar."""
    if not logger.isEnabledFor(level):
        return
    line = printable(message)
    with log_errors("logging"):
        if tqdm := sys.modules.get("tqdm"):
            with tqdm.tqdm.external_write_mode(file=sys.stderr):
                logger.log(level, "MemGuard: %s", line)
        else:
            logger.log(level, "MemGuard: %s", line)


class log_errors:
    """A block of the guard's own bookkeeping, whose failure must not stop training.

    The user hears nothing of it. Where a failure costs them a feature, use `Run.feature`.
    """

    def __init__(self, activity: str) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        note_fault(self._activity, error)
        return True


def in_brief(error: BaseException) -> str:
    """Return an error's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}"


def note_fault(activity: str, error: Exception) -> None:
    """Log one of the guard's own faults at DEBUG, and never raise.

    Per-step code calls this from a plain `try`, which is cheaper than `log_errors`.
    """
    with suppress(Exception):  # The user's log handler may be what is broken.
        logger.debug("MemGuard: %s failed", activity, exc_info=error)
