"""What an object holds, by name, read without calling any method or property of its class."""

import array
import functools
import gc
import io
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from memguard_callbacks.probes.variables import is_users_class

_CONTAINERS = (list, dict, deque, set, tuple)
_BLOBS = (bytes, bytearray, str, io.BytesIO, array.array)
_DEAD_ENDS = (int, float, type(None), ModuleType, CodeType, FrameType)
_CACHED_FUNCTION = type(functools.cache(len))
_PLAIN_OBJECT_BYTES = 32


def container_kind(value: object) -> Any:
    """Return the built-in container type that `value` is an instance of, or None."""
    return next((kind for kind in _CONTAINERS if issubclass(type(value), kind)), None)


def is_blob(value: object) -> bool:
    return issubclass(type(value), _BLOBS)


def own_size(value: object) -> int:
    """Return an object's bytes, without those of what it refers to."""
    kinds: tuple[Any, ...] = (*_CONTAINERS, *_BLOBS, float, int)
    kind = next((kind for kind in kinds if issubclass(type(value), kind)), None)
    return kind.__sizeof__(value) if kind else _PLAIN_OBJECT_BYTES


def some_entries(container: Any, most: int, start: int = 0) -> list[object]:
    """Pick at most `most` of a container's values, evenly spread."""
    kind = container_kind(container)
    stride = -(-kind.__len__(container) // most) or 1
    if kind in (list, tuple):
        return list(kind.__getitem__(container, slice(start, None, stride)))
    entries = dict.values(container) if kind is dict else kind.__iter__(container)
    return list(itertools.islice(entries, start, None, stride))


def keyed_entries(container: Any) -> Iterator[tuple[object, object]]:
    """Yield a container's values by key, or by place where showing a key could run code."""
    if (kind := container_kind(container)) is not dict:
        yield from enumerate(list(kind.__iter__(container)))
        return
    for place, (key, value) in enumerate(list(dict.items(container))):
        yield key if type(key) in (str, int) else place, value


def attributes(value: Any) -> Iterator[tuple[str, object]]:
    """Yield the attributes of an object or a user's class, or what a function keeps."""
    kind = type(value)
    if issubclass(kind, (*_DEAD_ENDS, *_BLOBS)) or kind in _CONTAINERS:
        return
    if issubclass(kind, type):
        if is_users_class(value):
            yield from ((n, v) for n, v in list(vars(value).items()) if not n.startswith("__"))
        return
    if kind is FunctionType:
        yield from _kept_by_function(value)
    elif kind is MethodType:
        yield "__self__", value.__self__
    elif kind is _CACHED_FUNCTION:
        yield "cache", _results_of(value)
    for base in type.mro(kind):
        for name, slot in _slots_of(base):
            with suppress(AttributeError):  # An empty slot.
                held = slot.__get__(value)
                if name != "__dict__":
                    yield name, held
                elif type(held) is dict:
                    yield from ((n, v) for n, v in list(held.items()) if type(n) is str)


def _slots_of(kind: type) -> Iterator[tuple[str, Any]]:
    names = vars(kind)
    if type(slot := names.get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
        yield "__dict__", slot
    if "__slots__" in names:
        yield from ((n, s) for n, s in list(names.items()) if type(s) is MemberDescriptorType)


def _kept_by_function(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # An empty cell.
            yield name, cell.cell_contents
    arguments = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)


def _results_of(cached: object) -> object:
    """Return a cached function's results. Only an unbounded cache has a dict of them."""
    held = gc.get_referents(cached)
    if cached.cache_info().maxsize is None:  # type: ignore[attr-defined]
        return next((d for d in held if type(d) is dict and "__wrapped__" not in d), None)
    return [thing for thing in held if not callable(thing)]
