"""Hearing of a module's calls, without leaving anything in its type, its pickles or its copies.

Hooks would be pickled. The attribute in which `Module.compile` keeps its function is left out of a
module's state, and costs other modules nothing.
"""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import nn

from memguard_callbacks.aliases import Nest
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.torch_engine.operators import hide_from_compiler


class Listener(Protocol):
    """Receives the calls of the modules that were given to `listen`.

    Attributes:
        lock: While it is held, calls bypass the listener.
    """

    lock: threading.Lock

    def on_call(
        self, module: nn.Module, call: Function, args: tuple[Nest, ...], kwargs: dict[str, Nest]
    ) -> Nest:
        """Run a module's call in place of `Module.__call__`, and return its output.

        Args:
            module: The module that was called.
            call: Runs it with its hooks, bypassing the listener.
            args: The call's positional arguments.
            kwargs: Its keyword arguments.
        """


_SLOT = "_compiled_call_impl"
# `generate`, `encode` and a direct `forward` call a model's parts, and not the model.
_OUTER_MODULES = 8


class Entry:
    """Stands between a module's `__call__` and its hooks."""

    def __init__(self, module: nn.Module, listener: Listener, compiled: Function | None) -> None:
        self.module, self.listener = weakref.ref(module), listener
        self.compiled = compiled

    def __call__(self, /, *args: Nest, **kwargs: Nest) -> Nest:
        if torch.compiler.is_dynamo_compiling():
            return (self.compiled or self.module()._call_impl)(*args, **kwargs)  # type: ignore[union-attr]
        # A replica of `DataParallel` has a copy of the attribute, and must call itself.
        module = sys._getframe(1).f_locals["self"]
        call = self.compiled or module._call_impl
        if self.listener.lock.locked() or module is not self.module():
            return call(*args, **kwargs)
        if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:  # In compiled code.
            return call(*args, **kwargs)
        return self.listener.on_call(module, call, args, kwargs)

    def __bool__(self) -> bool:
        """Tell libraries that look at the attribute whether the module is compiled."""
        return self.compiled is not None

    def __reduce__(self) -> tuple[Nest, ...]:
        """Pickle as None, for a module whose own `__getstate__` doesn't leave this out."""
        return type(None), ()


def listen(model: nn.Module, listener: Listener) -> None:
    """Send the calls of a model and of its outermost modules to `listener`."""
    hide_from_compiler(Entry.__call__, with_callees=False)
    waiting = deque([model])
    for _ in range(_OUTER_MODULES):
        if waiting:
            _enter(module := waiting.popleft(), listener)
            children = list(module.children())
            waiting += (c for c in children if c._modules or (module is model and c is children[0]))


@contextmanager
def following_wrappers(listener: Listener) -> Iterator[None]:
    """Keep listening to a model that is compiled, or wrapped in another module, later on."""

    def adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and listener_of(child) is listener and not listener_of(parent):
            _enter(parent, listener)

    def compile_anew(original: Function, module: nn.Module, /, *args: Nest, **kwargs: Nest) -> None:
        is_ours = listener_of(module) is listener
        original(module, *args, **kwargs)
        if is_ours:
            _enter(module, listener)

    with (
        nn.modules.module.register_module_module_registration_hook(adopt),
        patch(nn.Module, "compile", compile_anew),
    ):
        yield


def _enter(module: nn.Module, listener: Listener) -> None:
    earlier = vars(module).get(_SLOT)
    compiled = earlier.compiled if isinstance(earlier, Entry) else earlier
    vars(module)[_SLOT] = Entry(module, listener, compiled)


def listener_of(module: nn.Module) -> Listener | None:
    entry = vars(module).get(_SLOT)
    return entry.listener if isinstance(entry, Entry) and entry.module() is module else None
