"""`explain`, the one classifier behind the retry, the disk guard and the command line."""

from contextlib import suppress

from memguard_callbacks.diagnosis.explanation import Explanation

MAX_TEXT_LENGTH = 256 << 20

# Address space to hand back when there is none left to explain in. Never touched, so not resident.
_RESERVE_BYTES = 8 << 20
_reserve = [bytes(_RESERVE_BYTES)]


def explain(error: BaseException | str | bytes) -> Explanation:
    """Name the resource that ran out, the bytes asked for, and the remedies that fit.

    Args:
        error: An exception, or text: a message, a traceback or a log of up to 256 MiB.

    >>> explain("OSError: [Errno 28] No space left on device").resource
    'disk'
    """
    if isinstance(error, BaseException):
        return _explain_exception(error)
    if not isinstance(error, (str, bytes)):
        raise TypeError(f"explain takes an exception or its text. Received: {error!r:.200}")
    if len(error) > MAX_TEXT_LENGTH:
        raise ValueError(
            f"explain reads at most {MAX_TEXT_LENGTH >> 20} MiB of text, and received more."
            " Pass the end of the log, as from `tail -c 100M`."
        )
    from memguard_callbacks.diagnosis.logs import read_log

    return read_log(error if isinstance(error, str) else _decoded(error))[0]


def _explain_exception(error: BaseException) -> Explanation:
    with suppress(MemoryError):
        if not _reserve:
            _reserve.append(bytes(_RESERVE_BYTES))
        return _read(error)
    _reserve.clear()
    return _read(error)


def _read(error: BaseException) -> Explanation:
    # The rules load on first use, to keep importing the package quick.
    from memguard_callbacks.diagnosis.live import read_exception

    return read_exception(error)


def _decoded(data: bytes) -> str:
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # PowerShell's `>` writes it.
    return data.decode("utf-16" if is_utf16 else "utf-8", errors="replace")
