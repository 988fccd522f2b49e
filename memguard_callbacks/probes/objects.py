"""The user's variables and what each object holds, read without running any of their code."""

import array
import functools
import gc
import inspect
import io
import itertools
import os
import re
import site
import sys
import sysconfig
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

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOTEBOOK_ALIASES = re.compile(r"_{1,3}|_\d+|_oh|_ih|In|Out|get_ipython|exit|quit")

_CONTAINERS = (list, dict, deque, set, tuple)
_BLOBS = (bytes, bytearray, str, io.BytesIO, array.array)
_DEAD_ENDS = (int, float, type(None), ModuleType, CodeType, FrameType)
_CACHED_FUNCTION = type(functools.cache(len))
_PLAIN_OBJECT_BYTES = 32


def user_variables(with_caller: bool = True) -> list[tuple[str, object]]:
    """List the locals of the user's running functions, and the globals of their modules.

    A notebook's results go by the names `Out[n]`.

    Args:
        with_caller: Whoever has called the guard counts as the user, even an installed package.
    """
    variables: list[tuple[str, object]] = []
    prefixes: dict[int, tuple[str, dict[str, Any]]] = {}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            if _is_users_module(namespace):
                prefixes[id(namespace)] = ("" if name == "__main__" else f"{name}.", namespace)
    for frame in _user_frames(with_caller):
        prefixes[id(frame.f_globals)] = ("", frame.f_globals)
        variables += locals_of(frame).items()
    for prefix, namespace in prefixes.values():
        variables += _globals_of(dict(namespace), prefix)
    return variables


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(vars(kind).get("__module__")))
    return type(module) is ModuleType and _is_users_module(vars(module))


def _user_frames(is_caller: bool) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        is_ours = file.startswith(_OWN_FOLDER) and frame.f_globals.get("__name__") != "__main__"
        if not is_ours and frame.f_globals.get("__package__") != "tqdm":
            if is_caller or not file.startswith(_library_folders()):
                yield frame
            is_caller = False
        frame = frame.f_back


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Copy a function's variables, without making its frame keep any for longer."""
    code, variables = frame.f_code, frame.f_locals
    if variables is frame.f_globals:
        return {}
    copy = dict(variables)
    # Before Python 3.13 this is a snapshot that stays with the frame, and would keep the model.
    # A debugger writes the snapshot back into the frame, so there it must stay whole.
    is_snapshot = code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict
    if is_snapshot and not inspect.isroutine(frame.f_trace):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return copy


def _globals_of(namespace: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    outputs = namespace.get("Out")
    is_notebook = type(outputs) is dict
    for name, value in namespace.items():
        is_alias = is_notebook and _NOTEBOOK_ALIASES.fullmatch(name)
        if not is_alias and not (name.startswith("__") and name.endswith("__")):
            yield prefix + name, value
    if type(outputs) is dict:
        yield from ((f"Out[{n}]", value) for n, value in outputs.items())


def _is_users_module(namespace: dict[str, Any]) -> bool:
    file = namespace.get("__file__")
    if namespace.get("__name__") == "__main__":
        return True
    is_file = type(file) is str and os.path.isabs(file)
    return is_file and not str(file).startswith((_OWN_FOLDER, *_library_folders()))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return (*(folder + os.sep for folder in folders), "<frozen")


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
