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
    """Defer a Ctrl-C within the block until its end."""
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
    """Re-raise at the block's end a Ctrl-C that Python dropped within it.

    Python drops exceptions raised in finalizers and GC callbacks, and freeing memory runs many. The
    block can cancel the raise by emptying the yielded list.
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
