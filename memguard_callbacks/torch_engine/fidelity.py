"""Keeping watched operators the same as unwatched ones, bit for bit.

torch runs a dispatch mode without the dispatch keys above it, and some composite operators take
another path when they find a mode. `backward` does the same job for autograd.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch._C import DispatchKey

from memguard_callbacks.aliases import Nest
from memguard_callbacks.torch_engine.operators import Operator, has_kernel, schema_of, tensors_of

Exposing = Callable[[Iterable[torch.Tensor]], AbstractContextManager[None] | None]
"""Gives a context in which tensors may be used unwatched, or None on a thread without a watch."""

_AUTOCAST_BACKENDS = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")
# Under a mode these compute the vectors too, and round differently.
_ONLY_VALUES = ("linalg_svdvals", "linalg_eigvalsh")
_is_cast = ContextVar("within an operator that autocast has acted on", default=False)


def backend_of(args: Nest) -> str:
    """Return the name of the dispatch key of the first tensor's device."""
    device = next((tensor.device.type for tensor in tensors_of(args)), "cpu")
    return torch._C._dispatch_key_for_device(device)


def may_decompose(operator: Operator, backend: str) -> bool:
    """Return whether the dispatcher too would run this operator by calling others."""
    schema = schema_of(operator)
    is_own = has_kernel(operator, backend) or schema.name in _ONLY_VALUES
    return schema.is_composite and not is_own


@contextmanager
def lazy_conjugates() -> Iterator[None]:
    """Re-enable the dispatch keys that complex kernels rely on for `conj()`."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
    ):
        yield


@contextmanager
def callers_autocast(operator: Operator, backend: str) -> Iterator[None]:
    """Let autocast act within an operator, unless it has acted on that or on one around it."""
    if _is_cast.get() or (
        backend in _AUTOCAST_BACKENDS and has_kernel(operator, f"Autocast{backend}")
    ):
        token = _is_cast.set(True)
        try:
            yield
        finally:
            _is_cast.reset(token)
        return
    with torch._C._RestorePythonTLSSnapshot():
        excluded = torch._C._dispatch_tls_local_exclude_set()
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


@contextmanager
def values_unwatched(exposing: Exposing) -> Iterator[None]:
    """Run `svdvals` and `eigvalsh` outside the dispatch mode, where they round differently."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for name in _ONLY_VALUES:
            kernel = functools.partial(
                _run_unwatched, exposing, getattr(torch.ops.aten, name).default
            )
            for key in ("AutogradCPU", "AutogradCUDA", "AutogradXPU", "AutogradPrivateUse1"):
                if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
                    library.impl(name, kernel, key)
        yield
    finally:
        library._destroy()


def _run_unwatched(exposing: Exposing, operator: Operator, *args: Nest, **kwargs: Nest) -> Nest:
    exposed = exposing(args[:1])
    with exposed or nullcontext(), torch._C._DisableTorchDispatch() if exposed else nullcontext():
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
