"""Ctrl-C: holding it back for a moment, and not losing it."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memguard_callbacks.patching import replaced


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """An interrupt within this block takes effect at its end."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


@contextmanager
def interrupts_kept() -> Iterator[list[type[BaseException]]]:
    """Python drops an exception that is raised in a finalizer or a callback of the collector,
    and freeing memory runs many. An interrupt that lands in one is raised at this block's end,
    unless the block takes it from the list that is yielded.
    """
    report, dropped = sys.unraisablehook, list[type[BaseException]]()
    if threading.current_thread() is not threading.main_thread():
        yield dropped
        return

    def keep(unraisable: "sys.UnraisableHookArgs") -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and issubclass(unraisable.exc_type, KeyboardInterrupt):
            dropped.append(unraisable.exc_type)
        else:
            report(unraisable)

    try:
        with replaced(sys, "unraisablehook", keep):
            yield dropped
    finally:
        if dropped:
            raise dropped[0]
