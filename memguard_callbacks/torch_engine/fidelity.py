"""Keeping a watched step the same as an unwatched one, bit for bit and in its peak.

torch runs a dispatch mode without the dispatch keys above it, and some composite operators take
another path when they find a mode. Autograd then stops adding gradients in place, and takes other
formulas for a few operators. This takes all that back.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch._C import DispatchKey
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from memguard_callbacks.aliases import Nest
from memguard_callbacks.events import log_errors
from memguard_callbacks.torch_engine.graphs import nodes_from
from memguard_callbacks.torch_engine.operators import (
    Arguments,
    Operator,
    OperatorMode,
    has_kernel,
    schema_of,
    tensors_of,
    without_modes,
)
from memguard_callbacks.torch_engine.storages import Layout, storage_of

Exposing = Callable[[Iterable[torch.Tensor]], AbstractContextManager[None] | None]
"""Gives a context in which tensors may be used unwatched, or None on a thread without a watch."""

_AUTOCAST_BACKENDS = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")
# Under a mode these compute the vectors too, and round differently.
_ONLY_VALUES = ("linalg_svdvals", "linalg_eigvalsh")
_is_cast = ContextVar("within an operator that autocast has acted on", default=False)
aten = torch.ops.aten
_OTHER_FORMULAS = frozenset(
    ("ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1")
)
# These formulas fill zeros that they have just made, and in place when they are unwatched.
_SCATTERING = ("Gather", "Index", "IndexSelect", "MaskedSelect", "Max", "Min", "Sort", "Topk")
_SCATTERING_NODES = frozenset(f"{name}Backward0" for name in _SCATTERING)
_IN_PLACE_FORMS = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter_add.default: aten.scatter_add_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.masked_scatter.default: aten.masked_scatter_.default,
}
IN_PLACE: dict[int, Operator] = {id(plain): form for plain, form in _IN_PLACE_FORMS.items()}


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


class BackwardPasses:
    """Follows the backward passes of one watched step.

    Args:
        is_short: Tells whether memory has run out, so that no node may go unwatched.
    """

    def __init__(self, is_short: Callable[[], bool]) -> None:
        self._is_short = is_short
        self._handing_on: dict[int, Node] = {}

    @contextmanager
    def following(self, roots: Iterable[torch.Tensor | GradientEdge]) -> Iterator[None]:
        """Hook the graph behind `roots`, so that its watched backward equals an unwatched one."""
        # Python's collector can't see a cycle through a node's hooks, so they must not stay.
        with ExitStack() as hooks:
            hooks.callback(self._handing_on.clear)
            with log_errors("following a backward pass"):
                _sole_holder()  # Not within the pass.
                nodes = (r.node if isinstance(r, GradientEdge) else r.grad_fn for r in roots)
                for hook in self._add_hooks(nodes):
                    hooks.callback(hook.remove)
            yield

    def operator_for(self, operator: Operator, args: Nest, holders: tuple[int, ...]) -> Operator:
        """Return the operator's in-place form, if autograd would have used that unwatched.

        Args:
            operator: One of `IN_PLACE`, called without gradients.
            holders: What `holders_of` says of the arguments, within `__torch_dispatch__`.
        """
        node = torch._C._current_autograd_node()
        if node is None or holders != _sole_holder():
            return operator
        if operator is not aten.add.Tensor:
            is_in_place = type(node).__name__ in _SCATTERING_NODES
        else:
            total, term = args
            is_sum = self._handing_on.get(threading.get_ident()) is node and torch.is_tensor(term)
            is_alike = is_sum and holders_of([term]) and Layout.of(total)[:2] == Layout.of(term)[:2]
            is_in_place = bool(is_alike) and Layout.of(total).is_dense
        return IN_PLACE[id(operator)] if is_in_place else operator

    def _add_hooks(self, roots: Iterable[Node | None]) -> Iterator[RemovableHandle]:
        senders: dict[tuple[Node, int], list[Node]] = {}
        for node in nodes_from(roots):
            if type(node).__name__ in _OTHER_FORMULAS:
                yield from _unwatch(node, self._is_short)
            for edge in node.next_functions:
                if edge[0] is not None:
                    senders.setdefault(edge, []).append(node)
        for node in {node for nodes in senders.values() if len(nodes) > 1 for node in nodes}:
            yield node.register_hook(self._note_finished)

    def _note_finished(self, *_: Nest) -> None:
        """Record that this thread's node has run, so that further adds accumulate gradients."""
        self._handing_on[threading.get_ident()] = torch._C._current_autograd_node()


def holders_of(args: Nest) -> tuple[int, ...]:
    """Count the references to the first argument: from Python, from C++, and to its storage."""
    if not torch.is_tensor(args[0]) or args[0].layout != torch.strided or args[0].is_nested:
        return ()
    storage = storage_of(args[0])
    return (
        sys.getrefcount(args[0]),
        args[0]._use_count(),
        torch._C._storage_Use_Count(storage._cdata),
    )


class _Counting(OperatorMode):
    holders: tuple[int, ...] = (-1,)

    def __torch_dispatch__(
        self, func: Operator, types: Nest, args: Nest = (), kwargs: Arguments | None = None
    ) -> Nest:
        if func is aten.add.Tensor:
            self.holders = holders_of(args)
        return func(*args, **(kwargs or {}))


@functools.cache
def _sole_holder() -> tuple[int, ...]:
    """Return `holders_of` a gradient that only autograd holds. It differs between releases."""
    counting = _Counting()
    with without_modes(), torch.inference_mode(False), torch._C.DisableTorchFunction():
        x = torch.ones(2, device="cpu", requires_grad=True)
        loss = (x.neg() + x.neg()).sum()
        with counting:  # Past the patches on a backward pass.
            roots, seeds = (loss,), (torch.ones_like(loss),)
            torch.autograd.graph._engine_run_backward(roots, seeds, False, False, (), True, True)
    return counting.holders


def _unwatch(node: Node, is_short: Callable[[], bool]) -> list[RemovableHandle]:
    modes: list[Any] = []

    def before(_: Any) -> None:
        depth = torch._C._len_torch_dispatch_stack()
        is_alone = depth == 1 and isinstance(torch._C._get_dispatch_stack_at(0), OperatorMode)
        if is_alone and not is_short():
            modes.append(torch._C._pop_torch_dispatch_stack(None))

    def after(*_: Any) -> None:
        while modes:
            torch._C._push_on_torch_dispatch_stack(modes.pop())

    return [node.register_prehook(before), node.register_hook(after)]
