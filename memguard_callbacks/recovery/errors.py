"""Telling an OOM from other errors, freeing what it holds, and giving up with a reason."""

import gc
import re
import textwrap

from memguard_callbacks.diagnosis import explain
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks import torch, transformers
from memguard_callbacks.interrupts import interrupts_deferred
from memguard_callbacks.run import Run
from memguard_callbacks.tracebacks import clear_frames

_MEMORIES = ("device_memory", "host_memory")


class Refusal(Exception):
    """The guard can't recover this step safely. Users get the original error with these words."""


class Obstacle(Refusal):
    """One remedy can't help. All state is as it was, so another may be tried."""


class SplitStepNotAllowed(Obstacle):
    """Running the step on microbatches might help, but the user has not asked for that."""


UPDATE_DOES_NOT_FIT = "memory ran out in the optimizer's update, which no batch size shrinks."
TORN_WEIGHTS = "The weights may be partly updated: reload your last checkpoint."


def quoted(error: BaseException) -> str:
    """Quote another error within a reason, on one line and without a terminal's colours."""
    words = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    return f"{type(error).__name__}: {textwrap.shorten(words, 200)}"


def unsupported(what: str) -> str:
    """Word the reason for a kind of step that gets no remedy."""
    return f"the guard can't retry a step {what}."


def announce_no_retry(run: Run, what: str) -> None:
    """Say once a run that `unsupported(what)` would end it. Only a guard's first time is loud."""
    if run.settings.retry_oom and not run.rank and run.is_first(("no_retry", what)):
        message = f"the guard can't retry a step {what}. Memory is still logged."
        run.log.record("no_retry", message, quiet=run.log.has_said(message))


class Collector:
    """Frees the cycles that a failed attempt has left.

    With a framework loaded, a full collection takes longer than most steps. It is needed at a
    run's first failure, for earlier garbage such as the last fold's model; when a part fails that
    should have fitted; and when Python has moved objects to its oldest generation in the attempt.
    """

    def __init__(self) -> None:
        self._promotions: int | None = None

    def make_next_full(self) -> None:
        """Have the next `collect` look at garbage of any age."""
        self._promotions = None

    def begin_attempt(self) -> None:
        if self._promotions is not None:
            self._promotions = _promotions()

    def collect(self) -> None:
        gc.collect(1 if self._promotions == _promotions() else 2)
        self._promotions = _promotions()


collector = Collector()


def _promotions() -> int:
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def oom_resource_of(error: BaseException) -> str | None:
    """Name the memory that ran out, if the error is a refused allocation of this process."""
    with log_errors("classifying an error"):
        explanation = explain(error)
        if explanation.allocation_failed and explanation.resource in _MEMORIES:
            return _MEMORIES[_MEMORIES.index(explanation.resource)]
    return None


@interrupts_deferred()
def release(error: BaseException) -> None:
    """Free the failed attempt's tensors, which live on in the error's frames."""
    with log_errors("unwrapping a model's layers"):
        transformers.remove_output_recorders(error)
    clear_frames(error)
    collector.collect()
    empty_device_cache()


def empty_device_cache() -> None:
    """Empty torch's cache, whose memory is lost to cuBLAS, cuDNN and NCCL."""
    with log_errors("emptying torch's device cache"):
        torch.empty_cache()
