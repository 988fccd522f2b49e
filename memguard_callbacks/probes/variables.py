"""The user's variables, read without running any of the user's code."""

import functools
import inspect
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOTEBOOK_ALIASES = re.compile(r"_{1,3}|_\d+|_oh|_ih|In|Out|get_ipython|exit|quit")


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
