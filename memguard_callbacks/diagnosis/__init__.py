"""From an error to the resource that ran out, its cause and what to do."""

import io
from contextlib import suppress

from memguard_callbacks.diagnosis.explanation import Explanation

__all__ = ["Explanation", "explain"]

# Address space to hand back when there is none left to explain in. Never touched, so not resident.
_RESERVE_BYTES = 8 << 20
_reserve = [bytes(_RESERVE_BYTES)]


def explain(error: BaseException | str | bytes) -> Explanation:
    """Name the resource that ran out, the bytes asked for, and the remedies that fit.

    Args:
        error: An exception, or text: a message, a traceback, a log or a notebook's JSON, of up to
            256 MiB.

    >>> explain("OSError: [Errno 28] No space left on device").resource
    'disk'
    """
    if isinstance(error, BaseException):
        with suppress(MemoryError):
            if not _reserve:
                _reserve.append(bytes(_RESERVE_BYTES))
            return _read_exception(error)
        _reserve.clear()
        return _read_exception(error)
    if not isinstance(error, (str, bytes)):
        raise TypeError(f"explain takes an exception or its text. Received: {error!r:.200}")
    from memguard_callbacks.diagnosis import text

    if len(error) > text.MOST_BYTES:
        raise text.too_long("text")
    return text.read_text(error) if isinstance(error, str) else text.read_file(io.BytesIO(error))


def _read_exception(error: BaseException) -> Explanation:
    # The rules load on first use, to keep importing the package quick.
    from memguard_callbacks.diagnosis.exceptions import read_exception

    return read_exception(error)
