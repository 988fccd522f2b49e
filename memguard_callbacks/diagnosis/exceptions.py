"""Explains an exception object: its type, `errno` and frames, then those of its causes."""

import dataclasses
import errno
import linecache
import os
import traceback
from collections.abc import Iterator

from memguard_callbacks.diagnosis.explanation import Explanation
from memguard_callbacks.diagnosis.rules import DEVICE, HOST
from memguard_callbacks.diagnosis.text import read_log
from memguard_callbacks.reasons import MARK

_LONGEST_CHAIN = 100
_LONGEST_MESSAGE = 1 << 17

# `strerror` depends on the system and its language.
_ERRNO_WORDS = {
    errno.ENOSPC: "No space left on device",
    errno.EDQUOT: "Disk quota exceeded",
    errno.EMFILE: "Too many open files",
    errno.ENFILE: "Too many open files",
    errno.ENOMEM: "Cannot allocate memory",
}
_FRAMEWORKS = ("torch", "torch_xla", "tensorflow", "jax", "jaxlib", "keras", "cupy", "triton")
_REWRAPPED = ("Exception encountered when calling", "failed in the TorchScript interpreter")


def read_exception(error: BaseException) -> Explanation:
    likely = None
    for link in _chain(error):
        found, refused = _read_one(link)
        if found.resource is None:
            continue
        found = dataclasses.replace(
            found,
            live=True,
            path=_path(link),
            allocation_failed=refused and link is error and _is_the_allocators(error),
        )
        if found.certain or found.allocation_failed:
            return found
        likely = likely or found
    return likely or Explanation()


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the exception and those that its traceback would show, outermost first."""
    chain = [error]
    for link in chain:
        yield link
        earlier = link.__cause__ if link.__suppress_context__ else link.__context__
        members = link.exceptions if "ExceptionGroup" in type(link).__name__ else ()  # type: ignore[attr-defined]
        for other in (earlier, *members):
            is_new = other is not None and all(other is not seen for seen in chain)
            if is_new and len(chain) < _LONGEST_CHAIN:
                chain.append(other)  # type: ignore[arg-type]


def _read_one(error: BaseException) -> tuple[Explanation, bool]:
    message, kind = _message(error), type(error)
    if isinstance(error, OSError) and error.errno in _ERRNO_WORDS and "inotify" not in message:
        words = _ERRNO_WORDS[error.errno]
        message = message if words in message else f"{words}: {_path(error)!r}"
    # A class of the user's own may be called anything.
    is_known = kind.__module__.partition(".")[0] in (*_FRAMEWORKS, "builtins", "pyarrow")
    name = f"{kind.__module__}.{kind.__name__}" if is_known else "Error"
    found, rule = read_log(f"{name}: {message}", _frames(error))
    is_stated = rule and (rule.certain or (rule.refused and rule.resource == DEVICE))
    if isinstance(error, MemoryError) and not is_stated:
        return Explanation(HOST, found.requested_bytes, "host_allocation"), True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        found = dataclasses.replace(found, certain=True)
    return found, bool(rule and rule.refused)


def _message(error: BaseException) -> str:
    try:
        message = str(error).partition(MARK)[0]
    except MemoryError:
        raise
    except Exception:
        return ""
    if len(message) > _LONGEST_MESSAGE:
        return f"{message[: _LONGEST_MESSAGE // 2]}\n{message[-_LONGEST_MESSAGE // 2 :]}"
    return message


def _frames(error: BaseException) -> str:
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if not places:
        return ""
    names = "".join(f'File "", in {code.co_name}\n' for code, _ in places)
    return names + linecache.getline(places[-1][0].co_filename, places[-1][1] or 0)


def _path(error: BaseException) -> str | None:
    if isinstance(error, OSError):
        for path in (error.filename2, error.filename):
            if isinstance(path, (str, bytes, os.PathLike)):
                return os.fsdecode(path)
    return None


def _is_the_allocators(error: BaseException) -> bool:
    """Return whether the allocator raised this exception, which doesn't just quote its error."""
    message = _message(error)
    if message.startswith("Caught ") and "Original Traceback" in message:  # torch's relay
        return "DataLoader worker" not in message.partition("\n")[0]
    if type(error).__module__.partition(".")[0] in _FRAMEWORKS:
        return True
    if any(words in message for words in _REWRAPPED):
        return error.__cause__ is None
    if error.__cause__ is not None:
        return False
    quoted = _message(error.__context__) if error.__context__ else ""
    if quoted and quoted != message and quoted in message:
        return False
    return isinstance(error, (MemoryError, RuntimeError, OSError)) or "EXHAUSTED" in message
