"""Telling a refused allocation from other errors, and letting go of what it holds."""

import contextlib
import gc
import inspect
import traceback
from types import FrameType

from memguard_callbacks.diagnosis import explain
from memguard_callbacks.events import contained

_MEMORIES = ("device_memory", "host_memory")


def memory_that_ran_out(error: BaseException) -> str | None:
    """Which memory, if the error is a refused allocation of this process."""
    with contained("classifying an error"):
        explanation = explain(error)
        if explanation.allocation_failed and explanation.resource in _MEMORIES:
            return _MEMORIES[_MEMORIES.index(explanation.resource)]
    return None


def release(error: BaseException) -> None:
    """Free the failed attempt's tensors, which live on in the error's frames."""
    seen: set[int] = set()
    pending: list[BaseException | None] = [error]
    while pending:
        if (link := pending.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            for frame, _ in traceback.walk_tb(link.__traceback__):
                _clear_with_callers(frame)
            pending += [link.__cause__, link.__context__]
    gc.collect()


def _clear_with_callers(frame: FrameType | None) -> None:
    """Keras hides its own frames from a traceback, but those that it shows still lead to them."""
    with contextlib.suppress(RuntimeError):  # This frame and its callers are still running.
        while frame:
            caller = frame.f_back
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # Clearing would close it.
                frame.clear()
            frame = caller
