"""Recovering a step on one rank while the others run theirs whole.

The other ranks must see the same collectives, in the same order, as for a whole step. So when a
step runs again, DDP's forward begins and ends once, the step runs on the bare module and may not
communicate, and the reducer hears of each parameter once, when its gradient is complete. Under
FSDP a rank may do as it likes between the gatherings of weights, which can't be repeated.
"""

import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn
from torch.autograd.function import FunctionCtx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from memguard_callbacks.aliases import Nest, Output
from memguard_callbacks.frameworks.torch import in_process_group
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.recovery.errors import Refusal, unsupported
from memguard_callbacks.torch_engine.gradients import add_gradients
from memguard_callbacks.torch_engine.graphs import leaves_of
from memguard_callbacks.torch_engine.operators import Arguments, Operator, is_collective

IN_COMMUNICATION = (
    "memory ran out in DDP's own communication, which the other ranks have already joined. "
    "Try DDPStrategy(gradient_as_bucket_view=True), which saves one copy of the gradients."
)
_COMMUNICATES = "that communicates with the other ranks, as all_gather and SyncBatchNorm do"
IN_FSDP = (
    "memory ran out while FSDP gathered weights or reduced gradients, which can't be repeated on "
    "one rank. Shard smaller modules."
)
_REENTRANT = (
    "that failed in backward under DDP with reentrant checkpoints; use checkpoint(...,"
    " use_reentrant=False)"
)
_PACKAGE = "torch.distributed.fsdp"


class Replica:
    """The module that a step runs on, with the DDP that wraps it, if one does.

    Args:
        bypassing: Gives a context in which the trainer calls the bare module.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel | None = None,
        bypassing: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._ddp, self._bypassing = ddp, bypassing
        self._awaited: list[torch.Tensor] = []
        self._is_armed = False

    @property
    def watches_backward(self) -> bool:
        """Return whether a reducer notes which gradients arrive, so they can't be taken back."""
        return self._is_armed or bool(self._ddp and self._ddp.find_unused_parameters)

    def run_whole(self, on_entry: Callable[[], None], step: Callable[[], Output]) -> Output:
        """Run `step`, and `on_entry` just before the module's own code."""

        def begin_and_enter(begin: Function, /, *args: Nest, **kwargs: Nest) -> Nest:
            inputs = begin(*args, **kwargs)  # It brings rank 0's buffers, which must stay.
            on_entry()
            return inputs

        if self._ddp is None:
            on_entry()
            return step()
        with patch(self._ddp, "_pre_forward", begin_and_enter):
            return step()

    def begin_forward(self) -> None:
        """Do DDP's work before a forward pass, for a step that is not tried whole."""
        if self._ddp:
            self._ddp._pre_forward(None)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Run a step or a microbatch unheard by the other ranks."""
        unheard = patch(torch.autograd, "backward", _backward_unheard, this_thread=True)
        silent = _NoCollectives() if in_process_group() else nullcontext()
        with silent, self._bypassing(), unheard if self.watches_backward else nullcontext():
            yield

    def end_forward(self, parameters: list[torch.Tensor]) -> None:
        """Do DDP's work after a forward pass, for a step whose own never ended."""
        if self._ddp:
            self._awaited = [parameter for parameter in parameters if parameter.requires_grad]
            self._ddp._post_forward(_Reaching.apply(*self._awaited) if self._awaited else None)

    def note_failed_backward(self, loss: torch.Tensor) -> None:
        """Note which gradients the reducer still awaits after this loss's backward has failed."""
        if self._ddp:
            _wait_for(self._ddp.device)
            self._is_armed, self._awaited = self._ddp.require_backward_grad_sync, leaves_of(loss)

    def end_backward(self, finished: Container[int]) -> None:
        """Tell the reducer of the complete gradients, but for the ids that are `finished`."""
        if self._ddp is None:
            return
        awaited = [parameter for parameter in self._awaited if id(parameter) not in finished]
        was_armed, self._is_armed, self._awaited = self._is_armed, False, []
        _wait_for(self._ddp.device)
        try:
            if awaited:
                with _without_tensor_hooks(awaited):
                    _Reaching.apply(*awaited).backward()
            if was_armed:
                self._ddp._check_reducer_finalized()
        except RuntimeError as error:
            if not was_armed:
                raise
            reason = str(error).partition(".")[0]
            raise Refusal(unsupported(f"that DDP's reducer can't resume ({reason})")) from None


def _wait_for(device: torch.device) -> None:
    """Wait for the reducer's own stream, which only a real gradient would order."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


class _Reaching(torch.autograd.Function):
    """A loss whose backward pass reaches its inputs, and so the reducer, and adds nothing."""

    @staticmethod
    def forward(context: FunctionCtx, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: FunctionCtx, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


@contextmanager
def _without_tensor_hooks(parameters: list[torch.Tensor]) -> Iterator[None]:
    """Suspend tensor hooks, which have seen the microbatches' gradients and would get None."""
    tables = [(p._backward_hooks, dict(p._backward_hooks)) for p in parameters if p._backward_hooks]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def _backward_unheard(
    _: Function,
    loss: torch.Tensor,
    weights: torch.Tensor | None = None,
    retain_graph: bool | None = None,
    *args: Nest,
    **kwargs: Nest,
) -> None:
    """Stand in for `torch.autograd.backward`, without running the hooks of DDP's reducer."""
    leaves = kwargs.get("inputs") or leaves_of(loss)
    try:
        gradients = [*torch.autograd.grad(loss, leaves, weights, retain_graph, allow_unused=True)]
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
        raise Refusal(unsupported(_REENTRANT)) from None
    for leaf in reversed(leaves):
        gradient = gradients.pop()
        if gradient is not None and leaf.grad is None and not gradient.is_sparse:
            gradient = torch.empty_like(leaf).copy_(gradient)  # It may be another's too.
        add_gradients([(leaf, gradient)])


class _NoCollectives(TorchDispatchMode):
    """Refuses before anything is sent. The other ranks would wait for ever, or add a wrong sum."""

    supports_higher_order_operators = True
    was_tried = False

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        super().__exit__(kind, *error)
        if self.was_tried and kind is None:  # The step has caught the refusal.
            raise Refusal(unsupported(_COMMUNICATES))

    def __torch_dispatch__(
        self, func: Operator, types: Nest, args: Nest = (), kwargs: Arguments | None = None
    ) -> Nest:
        if is_collective(func):
            self.was_tried = True
            raise Refusal(unsupported(_COMMUNICATES))
        return func(*args, **(kwargs or {}))


def is_fsdps_own(error: BaseException) -> bool:
    """Return whether FSDP raised an error itself, and not a module that FSDP had called."""
    frames = traceback.walk_tb(error.__traceback__)
    names = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    known = [name for name in names if name.startswith((_PACKAGE, nn.Module.__module__))]
    return bool(known) and known[-1].startswith(_PACKAGE)
