"""The dispatch mode through which a step at risk runs, from its first operator to its last."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NoReturn

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as _stack

from memguard_callbacks.aliases import Nest
from memguard_callbacks.events import note_fault
from memguard_callbacks.interrupts import interrupts_kept
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import quoted
from memguard_callbacks.recovery.malloc import loosen_heap_after_parts
from memguard_callbacks.torch_engine import fidelity
from memguard_callbacks.torch_engine.executor import Executor, Lessons
from memguard_callbacks.torch_engine.operators import (
    Arguments,
    Operator,
    OperatorMode,
    hide_from_compiler,
    is_compiling,
    is_in_backward,
    schema_of,
    tensors_of,
    unwatched,
    without_modes,
)
from memguard_callbacks.torch_engine.pager import PATIENCE, MustBeWhole, OutOfRoom, Pager
from memguard_callbacks.torch_engine.raw_access import RawAccess
from memguard_callbacks.torch_engine.tape import Tape

_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_FAKE = torch._C._TorchDispatchModeKey.FAKE


class Watch(OperatorMode):
    """Sees every operator of the thread that opens it, and of autograd's threads.

    While a tensor is evicted the watch must stay open, since nothing else can load it.

    Args:
        device: The one that the model is on, or the first of several.
        older: Gives tensors from before the step that may be evicted too.

    Attributes:
        obstacle: Why the latest operator that ran out could not be made to fit.
        around_operator: Given each operator that the user's code calls, as a function to call.
        patches: They end when it closes.
        on_backward: Called as a backward pass begins.
    """

    def __init__(
        self,
        attempts: Attempts,
        lessons: Lessons,
        device: torch.device,
        older: Callable[[], Iterable[torch.Tensor]],
    ) -> None:
        super().__init__()
        self.tape = Tape()
        self.pager = Pager(self.tape, attempts, lessons.workspaces, older)
        self.executor = Executor(self.pager, lessons, self._watched, self._on_fault)
        self.obstacle: str | None = None
        self.around_operator: Callable[[Callable[[], Nest]], Nest] | None = None
        self.on_backward: Callable[[], object] = tuple
        self.is_off = self.is_closed = self.is_removed = False
        self._attempts, self._lessons = attempts, lessons
        self.raw_access = RawAccess(self.pager, self.in_engine)
        self._backward = fidelity.BackwardPasses(lambda: self.pager.keeps_budget)
        self.patches = ExitStack()
        self._interrupts: list[type[BaseException]] = []
        self._lock = threading.RLock()
        self._owner, self._depth = 0, 0
        self._process, self._has_streams = os.getpid(), device.type not in ("cpu", "mps")
        self._is_inference = torch.is_inference_mode_enabled()
        self._thread = threading.get_ident()

    # Opening and closing

    def open(self) -> None:
        remove_closed_watches()
        with ExitStack() as patches:
            self._interrupts = patches.enter_context(interrupts_kept())
            self.raw_access.start(patches)
            patches.enter_context(patch(torch.autograd, "_engine_run_backward", self._run_backward))
            parallel = sys.modules[torch.nn.DataParallel.__module__]
            patches.enter_context(patch(parallel, "parallel_apply", self._parallel_apply))
            patches.enter_context(fidelity.values_unwatched(_exposing))
            # `torch.tensor(data, device=...)` would copy to the device unseen by any mode.
            patches.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
            torch._C._set_only_lift_cpu_tensors(True)
            self.patches = patches.pop_all()
        torch._C._push_on_torch_dispatch_stack(self)

    @property
    def can_linger(self) -> bool:
        """Return whether the watch can outlast its step: leaving `inference_mode` ends it."""
        return not self._is_inference

    @property
    def may_close_here(self) -> bool:
        """Return whether `inference_mode` is as it was at the opening, so closing will last."""
        return self._is_inference == torch.is_inference_mode_enabled()

    def close(self) -> None:
        """Stop watching. Use `leftovers.close`, unless nothing is evicted."""
        self.is_off = self.is_closed = True
        self.on_backward = tuple
        self.tape.clear()
        self.executor.chunker.forget()
        self.pager.close()
        loosen_heap_after_parts()
        if self not in _stack():  # It is closed from within one of its operators.
            self.after_operator(remove_closed_watches)
        remove_closed_watches()
        self.around_operator = None
        self.patches.close()

    def after_operator(self, function: Callable[[], None]) -> None:
        """Call a function as soon as this thread is outside any operator and backward pass.

        Only then can a mode be taken off its stack. Under a profiler it is never called.
        """
        earlier = sys.getprofile()

        def look(*_: object) -> None:
            if self.is_removed:
                sys.setprofile(None)
            elif not (self.is_busy or is_in_backward() or is_compiling()):
                sys.setprofile(None if self.is_closed else earlier)
                function()

        is_free = earlier is None or getattr(earlier, "__self__", None) is self.raw_access
        if is_free and threading.get_ident() == self._thread:
            hide_from_compiler(look)
            sys.setprofile(look)

    def follow_inference_mode(self, on_end: Callable[[], None]) -> None:
        """Keep watching after an `inference_mode` block ends, and then call `on_end`.

        Its end would otherwise switch off the modes entered within it.
        """

        def leave(original: Function, /, *args: Nest) -> None:
            original(*args)
            if not (self.is_busy or torch.is_inference_mode_enabled()):
                if self._is_inference:
                    self._is_inference = False
                    with without_modes():
                        pass
                on_end()

        block = patch(torch._C._InferenceMode, "__exit__", leave, this_thread=True)
        self.patches.enter_context(block)

    @property
    def is_busy(self) -> bool:
        """Return whether an operator or the engine's own work is under way."""
        return bool(self._depth) or self not in _stack()

    # Operators

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type[torch.Tensor]],
        args: Nest = (),
        kwargs: Arguments | None = None,
    ) -> Nest:
        kwargs = kwargs or {}
        if torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_FAKE):
            return func(*args, **kwargs)  # Only shapes are worked out, as for a `DTensor`.
        if types and any(kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types):
            return NotImplemented  # Its own `__torch_dispatch__` comes back with plain tensors.
        with torch._C.DisableTorchFunction():
            if not isinstance(func, OpOverload):  # Such as `cond` or `flex_attention`.
                with self.raw_access.opaque(tensors_of([*args, *kwargs.values()])):
                    return func(*args, **kwargs)
            schema = schema_of(func)
            if schema.calls_others:
                return self._run_with_callers_autocast(func, args, kwargs)
            if schema.is_view and not self.tape.evicted:
                return func(*args, **kwargs)
            if id(func) in fidelity.IN_PLACE and not kwargs and not torch.is_grad_enabled():
                func = self._backward.operator_for(func, args, fidelity.holders_of(args))
            if args and isinstance(first := args[0], torch.Tensor) and first.dtype.is_complex:
                with fidelity.lazy_conjugates():
                    return self._run(func, args, kwargs)
            return self._run(func, args, kwargs)

    def _run_with_callers_autocast(self, operator: Operator, args: Nest, kwargs: Arguments) -> Nest:
        """Run an operator that calls others. Composite ones get here under `inference_mode`."""
        backend = fidelity.backend_of(args)
        with fidelity.lazy_conjugates(), fidelity.callers_autocast(operator, backend):
            if not fidelity.may_decompose(operator, backend):
                return self._run(operator, args, kwargs)
            with self._watched():
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def _run(self, operator: Operator, args: Nest, kwargs: Arguments) -> Nest:
        if self.is_off or self._process != os.getpid():  # In a loader's worker.
            return operator(*args, **kwargs)
        if self.around_operator and not self._depth:
            return self.around_operator(functools.partial(self._execute, operator, args, kwargs))
        return self._execute(operator, args, kwargs)

    def _execute(self, operator: Operator, args: Nest, kwargs: Arguments) -> Nest:
        if self._interrupts:  # It has landed in the tape's note of a storage's death.
            self.tape.forget_the_dead()
            raise self._interrupts.pop()
        schema, raw = schema_of(operator), self.raw_access
        if schema.is_asynchronous:  # It is never tried again, and may wait for other ranks.
            raw.expose(tensors_of([*args, *kwargs.values()]))
            return operator(*args, **kwargs)
        with self._lock:
            owner, self._owner, self._depth = self._owner, threading.get_ident(), self._depth + 1
            try:
                if raw.modules_seen != len(sys.modules):
                    self._notice_new_modules()
                results = self.executor.run(schema, args, kwargs)
            except Exception as error:
                self._raise_for_user(error, schema.name)
            finally:
                self._owner, self._depth = owner, self._depth - 1
        if self._has_streams and torch.accelerator.current_stream().stream_id:
            # An eviction would not wait for the work on such a side stream.
            raw.expose(tensors_of([results, *args, *kwargs.values()]))
        elif raw.scopes and (scope := raw.opaque_scope()):
            raw.expose(tensors_of(results), scope)
        return results

    def _notice_new_modules(self) -> None:
        try:
            self.raw_access.notice_new_modules()
        except Exception as error:
            self._on_fault(error)

    @contextmanager
    def in_engine(self) -> Iterator[bool]:
        """Enter the engine from outside an operator. Yields False if this thread is within it."""
        if self.is_off or self._owner == threading.get_ident() or self._process != os.getpid():
            yield False
            return
        with self._lock, unwatched():
            self._owner, self._depth, self.pager.patience = threading.get_ident(), 1, PATIENCE
            try:
                yield True
            except Exception as error:
                self._raise_for_user(error)
            finally:
                self._owner, self._depth = 0, 0

    def _raise_for_user(self, error: Exception, operator: str | None = None) -> NoReturn:
        """Re-raise `error`, or the original OOM if it came from the engine's own remedies."""
        pager = self.pager
        refused = pager.remedies.error or self._lessons.error
        is_out_of_room = isinstance(error, OutOfRoom)
        if refused is None or self._depth > 1 or error is refused:
            raise error
        if not is_out_of_room and (id(error) == self.executor.own_error or not pager.keeps_budget):
            raise error
        if not is_out_of_room:
            note_fault("a remedy", error)
            self.obstacle = f"running the step in less memory failed ({quoted(error)})."
        elif pager.lacks_offload_room:
            self.obstacle = (
                "the step's tensors have to be offloaded, and neither host memory nor any disk has"
                " room for them. Free some, or name a folder on a larger disk as spill_dir."
            )
        elif operator is None:
            self.obstacle = (
                "code that reads a tensor's memory itself, such as NumPy or a custom kernel, needs"
                " it whole, and it doesn't fit."
            )
        elif isinstance(error, MustBeWhole):
            self.obstacle = f"the operator {error} needs its tensors whole, and they don't fit."
        else:
            operator = str(error) or operator
            self.obstacle = f"the operator {operator} doesn't fit even in its smallest chunks."
            if (least := self._attempts.run.settings.min_batch_size) > 1:
                self.obstacle += f" min_batch_size={least} allows no smaller ones: lower it."
        raise refused from None

    def _on_fault(self, error: Exception) -> None:
        """Turn the watch off after a fault of its own, or raise if evicted tensors depend on it."""
        if self.tape.evicted:
            raise error
        self.is_off = True
        self._attempts.run.turn_off("the retry", error)

    # Other threads, and calls from within an operator

    @contextmanager
    def _watched(self) -> Iterator[None]:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _run_backward(self, original: Function, roots: Nest, *args: Nest, **kwargs: Nest) -> Nest:
        self.on_backward()
        with self._backward.following(roots) if self in _stack() else nullcontext():
            return original(roots, *args, **kwargs)

    def _parallel_apply(
        self, original: Function, replicas: Nest, *args: Nest, **kwargs: Nest
    ) -> Nest:
        """Run `DataParallel`'s replicas watched, since their Python threads inherit no mode."""
        if self in _stack() and len(replicas) > 1:
            replicas = [functools.partial(self._call_watched, replica) for replica in replicas]
        return original(replicas, *args, **kwargs)

    def _call_watched(self, function: Function, /, *args: Nest, **kwargs: Nest) -> Nest:
        with self._watched(), self.raw_access.following_extensions():
            return function(*args, **kwargs)


def open_watch() -> Watch | None:
    """Return the watch that this thread's operators go through, if there is one."""
    return next((mode for mode in _stack() if isinstance(mode, Watch) and not mode.is_off), None)


def remove_closed_watches() -> None:
    """Remove closed watches from this thread's mode stack, even from under a user's mode."""
    stack = _stack()
    kept = [m for m in stack if not (isinstance(m, Watch) and m.is_closed and m.may_close_here)]
    if len(kept) < len(stack):
        for mode in stack:
            torch._C._pop_torch_dispatch_stack(None)
            if mode not in kept:
                mode.is_removed = True
        for mode in kept:
            torch._C._push_on_torch_dispatch_stack(mode)


def _exposing(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[None] | None:
    return watch.raw_access.opaque(tensors) if (watch := open_watch()) else None
