"""Adding the guard's words to an exception, which stays the same object of the same type."""

from collections.abc import Callable

from memguard_callbacks.events import log_errors

MARK = "MemGuard: "

# For exception types that keep their text outside `args`; adapters register them.
message_appenders: list[Callable[[BaseException, str], None]] = []


def add_reason(error: BaseException, reason: str) -> None:
    """Show `reason` under the error's message: in `str(error)` if possible, else as a note."""
    text = MARK + reason
    if text in full_text(error):  # JAX raises one error again for each result of a failed step.
        return
    for append in (*message_appenders, _append_to_args):
        with log_errors("adding a reason to an error"):
            append(error, "\n\n" + text)
            if text in str(error):
                return
    error.__notes__ = [*getattr(error, "__notes__", ()), text]  # type: ignore[attr-defined,unused-ignore]


def has_reason(error: BaseException) -> bool:
    return MARK in full_text(error)


def full_text(error: BaseException) -> str:
    """Return an error's message together with its notes."""
    return "\n".join((str(error), *getattr(error, "__notes__", ())))


def _append_to_args(error: BaseException, text: str) -> None:
    if not error.args:
        error.args = (text.lstrip(),)
    elif len(error.args) == 1 and error.args[0] == str(error):
        error.args = (error.args[0] + text,)
