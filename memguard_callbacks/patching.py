"""Replacing an attribute or wrapping a function for a while, and leaving no trace of it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]
Around = Callable[..., Any]
"""Called as `around(original, *args, **kwargs)`. A class's method gets `self` first in `args`."""
Enter = Callable[[AbstractContextManager[None]], object]
"""Keeps a patch in force, as `ExitStack.enter_context` does."""

_ABSENT = object()
_patches: dict[tuple[int, str], "_Patch"] = {}
_lock = threading.RLock()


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


@contextmanager
def patch(owner: object, name: str, around: Around, *, this_thread: bool = False) -> Iterator[None]:
    """Send calls of a function of a module, a class or one object through `around`.

    Patches of the same function may end in any order. One on a class leaves the user's objects
    free to be copied and pickled. With `this_thread`, other threads get the original.
    """
    if isinstance(owner, type):
        owner = _defining_class(owner, name)
    if this_thread:
        around = functools.partial(_on_thread, threading.get_ident(), around)
    key = id(owner), name
    with _lock:
        opened = _patches[key] = _patches.get(key) or _Patch(owner, name)
        opened.route([*opened.arounds, around])
    try:
        yield
    finally:
        with _lock:
            at = opened.arounds.index(around)
            opened.route(opened.arounds[:at] + opened.arounds[at + 1 :])
            if not opened.arounds:
                _patches.pop(key).remove()


def patch_for(
    instance: object, name: str, around: Around, *, on: type | None = None
) -> AbstractContextManager[None]:
    """Send one object's calls of a method through `around`, by a patch of its class.

    Args:
        instance: The object. Others of its class get the original.
        name: The method's name.
        around: Called as `around(bound_method, *args, **kwargs)`.
        on: The base class whose method to wrap, if not the one that the object itself would call.
    """

    def route(original: Function, receiver: object, /, *args: object, **kwargs: object) -> object:
        if receiver is not instance:
            return original(receiver, *args, **kwargs)
        return around(functools.partial(original, receiver), *args, **kwargs)

    return patch(on or type(instance), name, route)


class _Patch:
    def __init__(self, owner: object, name: str) -> None:
        self.arounds: list[Around] = []
        self._owner, self._name = owner, name
        self._original = self._call = getattr(owner, name)
        self._before = vars(owner).get(name, _ABSENT)

        @functools.wraps(self._original)
        def wrapper(*args: object, **kwargs: object) -> Any:
            return self._call(*args, **kwargs)

        is_static = isinstance(self._before, staticmethod)
        self._wrapper: object = staticmethod(wrapper) if is_static else wrapper
        self._put(self._wrapper)

    def route(self, arounds: list[Around]) -> None:
        call = self._original
        for around in arounds:
            call = functools.partial(around, call)
        self.arounds, self._call = arounds, call

    def remove(self) -> None:
        # If someone has wrapped ours since, it stays under theirs and does nothing.
        if vars(self._owner).get(self._name) is self._wrapper:
            self._put(self._before)
        self._wrapper = self._owner = _ABSENT  # No cycle may keep the owner alive.

    def _put(self, value: object) -> None:
        owner, name = self._owner, self._name
        if isinstance(owner, (type, ModuleType)):
            delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
        elif value is _ABSENT:
            del vars(owner)[name]
        else:  # Past the frameworks' attribute tracking.
            vars(owner)[name] = value


def _defining_class(owner: type, name: str) -> type:
    """Return the class to patch for a method: the base that defines it in Python, else `owner`.

    Calls through `super()` then meet the patch too.
    """
    getattr(owner, name)  # For the AttributeError.
    base = next(base for base in owner.__mro__ if name in vars(base))
    return base if isinstance(vars(base)[name], (FunctionType, staticmethod)) else owner


def _on_thread(
    thread: int, around: Around, original: Function, /, *args: object, **kw: object
) -> Any:
    if threading.get_ident() == thread:
        return around(original, *args, **kw)
    return original(*args, **kw)
