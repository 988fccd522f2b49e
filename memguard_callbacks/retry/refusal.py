"""Giving up on a step, with the reason."""

from memguard_callbacks.run import Run


class Refusal(Exception):
    """The guard can't recover this step safely. Users get the original error with these words."""


UPDATE_DOES_NOT_FIT = (
    "memory ran out in the optimizer's update, which a smaller batch does not shrink. "
    "Try an optimizer with less state (SGD, Adafactor), fewer trainable layers or a smaller model."
)
TORN_WEIGHTS = "The weights may be partly updated: reload your last checkpoint."
SMALLER_BATCH = "Lower the batch size, with gradient accumulation to keep the same update."


def unsupported(what: str) -> str:
    return f"the guard can't retry a step {what}. {SMALLER_BATCH}"


def announce_no_retry(run: Run, what: str) -> None:
    """Say once a run that `unsupported(what)` would end it. Only a guard's first time is loud."""
    if run.settings.retry_oom and not run.rank and run.is_first(("no_retry", what)):
        message = f"the guard can't retry a step {what}. Memory is still logged."
        run.log.record("no_retry", message, quiet=run.log.has_said(message))
