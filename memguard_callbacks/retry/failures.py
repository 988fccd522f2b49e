"""Telling a refused allocation from other errors, and letting go of what it holds."""

import gc
import traceback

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
            traceback.clear_frames(link.__traceback__)
            pending += [link.__cause__, link.__context__]
    gc.collect()
