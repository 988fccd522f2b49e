"""Letting go of the variables that an error's frames keep alive."""

import gc
import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, FunctionType, TracebackType
from typing import TypeVar

T = TypeVar("T")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def clear_frames(*errors: BaseException | None) -> None:
    """Free the locals in the tracebacks of these errors and their causes, except running frames."""
    for error in _with_causes(list(errors)):
        _clear(error.__traceback__)


def forget_last_error() -> None:
    """Free the last uncaught error, which a notebook keeps in `sys`.

    Its frames are cleared too, since IPython has its own references to them.
    """
    names = ("last_exc", "last_value", "last_traceback", "last_type")
    error, value, frames, _ = (vars(sys).pop(name, None) for name in names)
    _clear(frames)
    clear_frames(error, value)


def _with_causes(pending: list[BaseException | None]) -> Iterator[BaseException]:
    seen: set[int] = set()
    while pending:
        if isinstance(error := pending.pop(), BaseException) and id(error) not in seen:
            seen.add(id(error))
            yield error
            pending += [error.__cause__, error.__context__]


def _clear(frames: TracebackType | None) -> None:
    cleared: set[FrameType] = set()
    frame: FrameType | None
    for frame, _ in traceback.walk_tb(frames):
        # Keras hides its own frames from a traceback, but those that it shows still lead to them.
        with suppress(RuntimeError):  # This frame and its callers are still running.
            while frame and frame not in cleared:
                caller = frame.f_back
                if not frame.f_code.co_flags & _RESUMABLE:  # Clearing would close it.
                    frame.clear()
                    # Before Python 3.13, whoever read the variables left a copy. Reading renews it.
                    frame.f_locals  # noqa: B018
                cleared.add(frame)
                frame = caller
    _empty_closures(cleared)


def _empty_closures(cleared: set[FrameType]) -> None:
    """Empty the closure cells that only the `cleared` frames can reach.

    From Python 3.11 on, a cleared frame still holds its function's closure. torch calls a module
    with hooks through a closure over its inputs, which keeps their graph alive.
    """
    functions = _unshared([f for f in gc.get_referents(*cleared) if isinstance(f, FunctionType)])
    closures = _unshared([function.__closure__ for function in functions if function.__closure__])
    for cell in _unshared([cell for closure in closures for cell in closure]):
        cell.cell_contents = None


def _unshared(held: list[T]) -> list[T]:
    """Return the objects in `held` that have no references but the known ones.

    `held` lists each object once for each known reference to it.
    """
    holders, control = Counter(map(id, held)), [object()]
    counts, (overhead,) = list(map(sys.getrefcount, held)), map(sys.getrefcount, control)
    # Each holder counts twice: for itself, and for its entry in the list.
    pairs = zip(held, counts, strict=True)
    return list({id(x): x for x, n in pairs if n - overhead + 1 == 2 * holders[id(x)]}.values())
