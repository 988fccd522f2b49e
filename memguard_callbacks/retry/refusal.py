"""Giving up on a step, with the reason."""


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
