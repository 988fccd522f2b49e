"""Code that reads or writes a tensor's memory without an operator.

That is NumPy, pickling, Triton, ctypes, C++ extensions and the kernels that inductor generates.
Such a tensor is loaded first, is not evicted while the code may use it, and is never recomputed.
"""

import ctypes
import functools
import heapq
import importlib.machinery
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from operator import attrgetter
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from memguard_callbacks.aliases import Nest
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.patching import Function, patch, replaced
from memguard_callbacks.torch_engine.operators import tensors_of
from memguard_callbacks.torch_engine.pager import Pager
from memguard_callbacks.torch_engine.storages import Storage
from memguard_callbacks.torch_engine.tape import Value

_POINTERS = ("data_ptr", "const_data_ptr")
_LASTING_ALIASES = ("untyped_storage", "numpy", "__dlpack__")
_READERS = ("tolist", "__repr__")
_CALLBACKS = ("apply_", "map_", "map2_")
# The results of so many operators may be a call's arguments without being in any variable.
_UNNAMED_ARGUMENTS = 8
_GENERATED_KERNELS = ("cpp_fused", "triton_")
_NATIVE = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_NO_EXTENSIONS = ("torch", "functorch", "_XLAC")
_following: list["RawAccess"] = []


class _Scope:
    """The storages that are exposed until a call returns. If opaque, so is all that it touches."""

    def __init__(self, is_opaque: bool) -> None:
        self.is_opaque = is_opaque
        self.storages: list[weakref.ref[Storage]] = []


class RawAccess:
    """Keeps tensors loaded while code uses their memory without an operator.

    Args:
        in_engine: Gives the context in which the pager may be used. It yields False within an
            operator, whose tensors are in memory already.
    """

    def __init__(self, pager: Pager, in_engine: Callable[[], AbstractContextManager[bool]]) -> None:
        self.scopes: dict[int, list[_Scope]] = {}
        self._pager, self._tape, self._in_engine = pager, pager.tape, in_engine
        self._patches = ExitStack()
        self.modules_seen = 0
        self._extensions: tuple[str, ...] = ()
        self._follows_inductor = False

    def start(self, patches: ExitStack) -> None:
        """Begin to follow such code, until `patches` is closed."""
        enter = patches.enter_context(self._patches).enter_context
        kinds = {
            _POINTERS: self._pointer,
            _LASTING_ALIASES + _CALLBACKS: self._alias,
            _READERS: self._reader,
        }
        for names, around in kinds.items():
            for name in filter(functools.partial(hasattr, torch.Tensor), names):
                enter(patch(torch.Tensor, name, around))
        for name in filter(functools.partial(hasattr, BackwardCFunction), ("apply", "apply_boxed")):
            enter(patch(BackwardCFunction, name, self._function))
        enter(_following_functions(self))
        self.notice_new_modules()

    def notice_new_modules(self) -> None:
        """Begin to follow inductor or a C++ extension, if one has been imported."""
        if self.modules_seen == len(sys.modules):
            return
        self.modules_seen = len(sys.modules)
        inductor = loaded("torch._inductor.output_code")
        if not self._follows_inductor and hasattr(inductor, "CompiledFxGraph"):
            self._follows_inductor = True
            self._patches.enter_context(patch(inductor.CompiledFxGraph, "__call__", self._compiled))
        had_extensions, self._extensions = self._extensions, _torch_extensions(len(sys.modules))
        if self._extensions and not had_extensions:
            self._patches.enter_context(self.following_extensions())

    @contextmanager
    def following_extensions(self) -> Iterator[None]:
        """Intercept this thread's calls into C++ extensions, which only a profile hook can see."""
        if not self._extensions or sys.getprofile() == self._on_profile_event:
            yield
            return
        if sys.getprofile():
            raise RuntimeError("a profiler is running, which hides the calls of C++ extensions")
        sys.setprofile(self._on_profile_event)
        try:
            yield
        finally:
            if sys.getprofile() == self._on_profile_event:
                sys.setprofile(None)

    @contextmanager
    def opaque(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """Keep `tensors`, and all that the block's operators make, in memory for unseen code."""
        with self._scope(is_opaque=True) as scope:
            self.expose(tensors, scope)
            yield

    def opaque_scope(self) -> _Scope | None:
        """Return this thread's innermost scope, if it is opaque."""
        scopes = self.scopes.get(threading.get_ident())
        return scopes[-1] if scopes and scopes[-1].is_opaque else None

    def expose(self, tensors: Iterable[torch.Tensor], scope: _Scope | None = None) -> None:
        """Load tensors for code that uses their memory directly, and stop evicting them.

        That lasts until `scope` ends, or without one for good.
        """
        with self._in_engine() as is_outside_operator:
            if is_outside_operator:
                self._expose_values(list(filter(None, map(self._tape.value_of, tensors))), scope)

    def _expose_values(self, values: list[Value], scope: _Scope | None) -> None:
        pager, tape = self._pager, self._tape
        for storage in [value.storage() for value in values]:
            value = tape.values[id(storage)]
            if value.key not in tape.exposed:
                with pager.holding([value]):
                    pager.before_write([value])
                tape.add_version(value)
            tape.exposed[id(storage)] += 1
            if scope:
                scope.storages.append(weakref.ref(storage))

    @contextmanager
    def _scope(self, is_opaque: bool) -> Iterator[_Scope]:
        scope = self._open_scope(is_opaque)
        try:
            yield scope
        finally:
            self._close_scope()

    def _open_scope(self, is_opaque: bool) -> _Scope:
        self.scopes.setdefault(threading.get_ident(), []).append(scope := _Scope(is_opaque))
        return scope

    def _close_scope(self) -> None:
        scopes, exposed = self.scopes[threading.get_ident()], self._tape.exposed
        for key in (id(storage) for ref in scopes.pop().storages if (storage := ref()) is not None):
            exposed[key] -= 1
            if exposed[key] <= 0:
                del exposed[key]
        if not scopes:
            del self.scopes[threading.get_ident()]

    # The patches

    def _pointer(self, original: Function, tensor: torch.Tensor, /) -> int:
        """Expose a tensor for `data_ptr`, until its `autograd.Function` returns or for good."""
        self.expose([tensor], self.scopes.get(threading.get_ident(), [None])[-1])
        return original(tensor)

    def _alias(self, original: Function, /, *args: Nest, **kwargs: Nest) -> Nest:
        self.notice_new_modules()  # The compiler looks at its inputs' storages before it runs.
        self.expose(tensors_of(args))
        return original(*args, **kwargs)

    def _reader(self, original: Function, tensor: torch.Tensor, /, **kwargs: Nest) -> Nest:
        with ExitStack() as pins:
            with self._in_engine() as is_outside_operator:
                if is_outside_operator and (value := self._tape.value_of(tensor)):
                    self._pager.pin(value, pins)
            return original(tensor, **kwargs)

    def _function(self, original: Function, /, *args: Nest, **kwargs: Nest) -> Nest:
        with self._scope(is_opaque=False), self.following_extensions():
            return original(*args, **kwargs)

    def custom_forward(
        self, original: Function, kind: type, /, *args: Nest, **kwargs: Nest
    ) -> Nest:
        if kind.__module__ == "torch.nn.parallel._functions":  # NCCL copies for `DataParallel`.
            with self.opaque(tensors_of(args)):
                return original(*args, **kwargs)
        return self._function(original, *args, **kwargs)

    def _on_profile_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event[0] != "c" or event == "call":
            return
        if not (getattr(function, "__module__", None) or "").startswith(self._extensions):
            return
        if event != "c_call":
            return self._close_scope() if self.opaque_scope() else None
        # A profile function is not told the arguments, so all that the caller can reach count.
        variables = list(frame.f_locals.values())
        owners = [v for v in variables if not isinstance(v, ModuleType)]
        variables += [x for owner in owners for x in getattr(owner, "__dict__", {}).values()]
        variables += [x for v in variables if isinstance(v, dict) for x in v.values()]
        scope = self._open_scope(is_opaque=True)
        with self._in_engine() as is_outside_operator:
            if is_outside_operator:
                live = (v for v in list(self._tape.values.values()) if not v.is_temporary)
                latest = heapq.nlargest(_UNNAMED_ARGUMENTS, live, attrgetter("used"))
                self._expose_values(latest, scope)
        return self.expose(tensors_of(variables), scope)

    def _compiled(self, original: Function, graph: Any, inputs: list[Nest]) -> Nest:
        """Run inductor's code with each of its allocations and kernels seen as an operator."""
        code = loaded(f"torch._inductor.runtime.compile_tasks.{graph.cache_key}")
        names = vars(code) if code else {}
        is_recorded = getattr(graph, "cudagraph_info", None) or (
            getattr(graph, "partition_maps", None) and torch._inductor.config.triton.cudagraphs
        )
        if "empty_strided_cpu" not in names or is_recorded:  # Then it is one kernel to the engine.
            with self.opaque(tensors_of(inputs)):
                return original(graph, inputs)
        with ExitStack() as stack:
            stack.enter_context(self._scope(is_opaque=False))
            for name, item in list(names.items()):
                if name.startswith(_GENERATED_KERNELS) and not isinstance(item, ModuleType):
                    stack.enter_context(replaced(code, name, _Kernel(self, item)))
                elif (device := name.removeprefix("empty_strided_")) in ("cpu", "cuda", "xpu"):
                    stack.enter_context(replaced(code, name, functools.partial(_empty, device)))
            return original(graph, inputs)


class _Kernel:
    """Stands in for a kernel that inductor has generated, in C++ or in Triton."""

    def __init__(self, access: RawAccess, kernel: Any) -> None:
        self._access, self._kernel = access, kernel

    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        with self._access.opaque(tensors_of(args)):
            return self._kernel(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._kernel, name)
        return _Kernel(self._access, found) if name == "run" else found


def _empty(device: str, shape: Nest, stride: Nest, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


@contextmanager
def _following_functions(access: RawAccess) -> Iterator[None]:
    """Route each `autograd.Function.apply` through `access`.

    People keep `MyFunction.apply` in a variable, so the patch goes where its `super()` leads.
    """
    if not _following:
        torch.autograd.function._SingleLevelFunction.apply = classmethod(_apply)
    _following.append(access)
    try:
        yield
    finally:
        _following.remove(access)
        if not _following:
            del torch.autograd.function._SingleLevelFunction.apply


def _apply(kind: Any, /, *args: Nest, **kwargs: Nest) -> Nest:
    call = super(torch.autograd.function._SingleLevelFunction, kind).apply
    for access in tuple(_following):
        call = functools.partial(access.custom_forward, call, kind)
    return call(*args, **kwargs)


@functools.lru_cache(1)
def _torch_extensions(_: int) -> tuple[str, ...]:
    """Name the loaded C++ extensions that take tensors. The argument is only a cache key."""
    built = getattr(loaded("torch.utils.cpp_extension"), "JIT_EXTENSION_VERSIONER", None)
    names = [*(built.entries if built else ())]
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is ModuleType else None
        is_native = isinstance(path, str) and path.endswith(_NATIVE)
        if is_native and name.partition(".")[0] not in _NO_EXTENSIONS and _links_to_torch(path):
            names.append(name)
    return tuple(names)


@functools.cache
def _links_to_torch(path: str) -> bool:
    with suppress(OSError, AttributeError):
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY), "THPVariableClass")
    return False
