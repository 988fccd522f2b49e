"""Giving up on a step, with the reason. The advice comes from `causes`."""

import re
import textwrap

from memguard_callbacks.run import Run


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
