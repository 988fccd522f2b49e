"""Replacing an attribute for a while, and leaving no trace of it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of one object, unseen by the frameworks' attribute tracking."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        # If someone has replaced it since, theirs stays.
        if attributes.get(name) is value:
            if before is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = before


def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Any:
    """A context in which one object's method calls `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return replaced(owner, name, wrapper)


@contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Like `wrapped`, for a function of a class or module. Other threads get the original."""
    before = vars(owner).get(name, _ABSENT)
    original = getattr(owner, name)
    thread = threading.get_ident()

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
