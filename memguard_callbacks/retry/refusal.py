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
    """Say as a run starts that `unsupported(what)` would end it. Only the first time is loud."""
    if run.settings.retry_oom:
        message = f"the guard can't retry a step {what}. Memory is still logged."
        repeated = any(event.message == message for event in run.log.events)
        run.log.record("no_retry", message, quiet=repeated)
