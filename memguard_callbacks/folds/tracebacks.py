"""Letting go of the last error, whose frames a notebook keeps with all their variables."""

import inspect
import sys
import traceback
from contextlib import suppress
from types import FrameType

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def forget_last_error() -> None:
    names = ("last_exc", "last_value", "last_type", "last_traceback")
    last = {name: vars(sys).pop(name, None) for name in names}
    tracebacks, errors, seen = [last["last_traceback"]], list(last.values()), set()
    while errors:
        error = errors.pop()
        if isinstance(error, BaseException) and id(error) not in seen:
            seen.add(id(error))
            tracebacks.append(error.__traceback__)
            errors += [error.__cause__, error.__context__]
    # IPython has its own references to these.
    for entry in tracebacks:
        for frame, _ in traceback.walk_tb(entry):
            _clear(frame)


def _clear(frame: FrameType) -> None:
    if frame.f_code.co_flags & _RESUMABLE:  # Clearing would close the user's generator.
        return
    with suppress(RuntimeError):  # It is still running.
        frame.clear()
        # Before Python 3.13, whoever printed the variables left a copy. Reading renews it.
        _ = frame.f_locals
