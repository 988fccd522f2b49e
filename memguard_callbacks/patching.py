"""Replacing an attribute for a while, and leaving no trace of it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


class replaced:
    """Sets an attribute of one object, unseen by the frameworks' attribute tracking."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._attributes, self._name, self._value = vars(owner), name, value

    def __enter__(self) -> None:
        self._before = self._attributes.get(self._name, _ABSENT)
        self._attributes[self._name] = self._value

    def __exit__(self, *exception: object) -> None:
        # If someone has replaced it since, theirs stays.
        if self._attributes.get(self._name) is self._value:
            if self._before is _ABSENT:
                del self._attributes[self._name]
            else:
                self._attributes[self._name] = self._before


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
