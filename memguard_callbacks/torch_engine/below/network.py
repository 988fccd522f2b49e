"""Runs the calls that a step makes of its modules, each as the plan says.

When memory runs out within a call, the outermost one that can be made again is rewound and made
again with a further remedy. The step that is waiting for it notices nothing.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NoReturn, Protocol

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memguard_callbacks.aliases import Nest, Output
from memguard_callbacks.events import contained
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.excess import Excess
from memguard_callbacks.recovery.refusal import quoted
from memguard_callbacks.torch_engine.below.calls import Call, Reconsider
from memguard_callbacks.torch_engine.below.interception import Interception
from memguard_callbacks.torch_engine.below.offload import Offloader, Saved
from memguard_callbacks.torch_engine.below.plan import WHOLE, Plan, Treatment, Visit
from memguard_callbacks.torch_engine.below.split.pieces import TooFewRows, Unsplittable
from memguard_callbacks.torch_engine.below.split.splitting import Split
from memguard_callbacks.torch_engine.trainer import TorchTrainer

Run = Callable[[list[torch.Tensor]], Output]
_NOT_REPEATABLE = "it changes its input, its weights or something outside the process's memory"


class Shortfall(Protocol):
    """The step's side of a failure."""

    plan: Plan
    least_rows: int
    excess: Excess | None

    def ran_out(self, error: BaseException) -> bool: ...

    def note_failure(self, error: BaseException) -> None: ...

    def offload_earlier_calls(self) -> bool: ...


class Network:
    """One for each protected step.

    Attributes:
        calls: Those that backward may have to make again.
        visits: Of the attempts that succeeded.
        is_redoing: The step has gone on from an earlier result of the call under way.
        has_hidden_collectives: Even torch's own nodes may communicate in backward: they work on
            distributed tensors, or recompute a checkpoint of the user's that has communicated.
    """

    def __init__(
        self,
        trainer: TorchTrainer,
        step: Shortfall,
        interception: Interception,
        offloader: Offloader,
    ) -> None:
        self.calls: weakref.WeakSet[Call] = weakref.WeakSet()
        self.visits: list[Visit] = []
        self.is_redoing = self.has_communicated = self.has_hidden_collectives = False
        self.outermost_calls = 0
        self._trainer = trainer
        self._step = step
        self._interception = interception
        self._offloader = offloader
        self._path: list[Visit] = []
        self._failed_path: list[Visit] | None = None
        self._open: list[Call] = []
        self._thread: int | None = None
        self._is_eager: bool | None = None
        # Set within a checkpoint, whose second run must recompute the same blocks as its first.
        self._nested_blocks: frozenset[nn.Module] | None = None

    @property
    def can_unwind(self) -> bool:
        """Whether a failure now would be caught by a call that can be made again."""
        return any(call.can_restart for call in self._open)

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        is_eager, before = self._step.plan.rung != WHOLE, (self._thread, self._is_eager)
        is_in_place = self._is_eager is not None and self._is_eager >= is_eager
        with nullcontext() if is_in_place else self._interception.through(self.call, is_eager):
            self._thread, self._is_eager = (
                threading.get_ident(),
                is_eager or self._is_eager or False,
            )
            try:
                yield
            finally:
                self._thread, self._is_eager = before

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        """In backward, the user's own checkpoints must find their modules as they left them."""
        thread, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = thread

    def call(self, module: nn.Module, function: Function, args: Nest, kwargs: Nest) -> Output:
        is_own_call = self._path and self._path[-1].module is module  # As through `super()`.
        if self._thread != threading.get_ident() or is_own_call:
            return function(*args, **kwargs)
        visit = Visit(module, torch.autograd._get_sequence_nr())
        self._path.append(visit)
        self.visits.append(visit)
        try:
            if self._nested_blocks is not None:
                return self._within_checkpoint(visit, function, (args, kwargs))
            if _is_within_users_hooks():
                return function(*args, **kwargs)
            if self.can_unwind:
                return self._as_planned(visit, function, (args, kwargs), None)
            return self._outermost(visit, function, (args, kwargs))
        except Exception:
            self._failed_path = self._failed_path or self._path.copy()
            raise
        finally:
            visit.end_node = torch.autograd._get_sequence_nr()
            self._path.pop()

    # What the operations do

    def before_write(self, address: int) -> None:
        self._offloader.before_write(address)
        for call in (*self._open, *self.calls):
            if call.is_repeatable and call.before_write(address):
                self._spoil(call)

    def before_communication(self, is_implicit: bool) -> None:
        self.has_communicated = True
        if self._nested_blocks is None and _is_within_users_hooks():
            self.has_hidden_collectives = True
        self.has_hidden_collectives |= is_implicit and torch.is_grad_enabled()
        for call in sorted(self._open, key=lambda call: not call.is_treated):
            self._spoil(call)

    def before_logging(self) -> None:
        """Backward can still make such a call again, as it then knows to log nothing."""
        if treated := [call for call in self._open if call.is_treated]:
            self._rule_out(treated[0].module, "it logs", "split", "recompute")
        for call in self._open:
            call.has_logged = True

    def _spoil(self, call: Call) -> None:
        if treated := [c for c in self._open[_index(self._open, call) :] if c.is_treated]:
            self._rule_out(treated[0].module, _NOT_REPEATABLE, "split", "recompute")
        call.forget()

    # Attempts

    def _new_call(self, module: nn.Module, function: Function, arguments: Nest) -> Call | None:
        with contained("noting the state before a call"):
            return Call(self._trainer, module, function, arguments)
        return None

    def _outermost(self, visit: Visit, function: Function, arguments: Nest) -> Output:
        call = self._new_call(visit.module, function, arguments)
        if call is None or not call.is_repeatable:
            return self._whole(visit.module, function, arguments)
        self.outermost_calls += 1
        first_visit = len(self.visits)
        with self._opened(call):
            while True:
                self._failed_path = None
                try:
                    with self.intercepting():
                        output = self._as_planned(visit, function, arguments, call)
                    break
                except Exception as error:
                    may_retry = False
                    with contained("choosing a remedy"):
                        may_retry = self._prepare_retry(call, error)
                    if not may_retry:
                        raise
                del self.visits[first_visit:]
                visit.treatment, visit.first_node = None, torch.autograd._get_sequence_nr()
            with contained("keeping a call for backward"):
                if call.state.has_new_weights():
                    call.forget()
                if call.is_repeatable and torch.is_grad_enabled():
                    visit.end_node = torch.autograd._get_sequence_nr()
                    call.keep_for_backward(output, self.visits[first_visit - 1 :])
                    self.calls.add(call)
        return output

    def _prepare_retry(self, call: Call, error: Exception) -> bool:
        if not call.can_restart or not self._step.ran_out(error):
            return False
        path = self._failed_path or self._path
        call.rewind()
        self._step.note_failure(error)
        # No remedy for this call frees what earlier ones have saved.
        if self._step.offload_earlier_calls() and self._step.plan.rung != WHOLE:
            return True
        path = path[len(self._path) - 1 :]
        return self._step.plan.escalate(path, torch.is_grad_enabled(), self._step.excess)

    def _as_planned(
        self, visit: Visit, function: Function, arguments: Nest, call: Call | None
    ) -> Output:
        module, plan, first_visit = visit.module, self._step.plan, len(self.visits)
        has_rows = True
        while plan.rung != WHOLE:
            splits = has_rows and plan.splits(module)
            if not splits and not (torch.is_grad_enabled() and plan.recomputes(module)):
                break
            if (treated := self._new_call(module, function, arguments)) is None:
                break
            try:
                treatment: Treatment = "split" if splits else "recompute"
                return self._treated(visit, treated, treatment, is_outermost=call is not None)
            except TooFewRows:
                has_rows = False
            except Reconsider:
                treated.rewind()
                del self.visits[first_visit:]
        visit.treatment = None
        return self._whole(module, function, arguments)

    def _whole(self, module: nn.Module, function: Function, arguments: Nest) -> Output:
        plan, (args, kwargs) = self._step.plan, arguments
        recomputes = plan.rung.recomputes if self._nested_blocks is None else self._nested_blocks
        segments = plan.layout.segments.get(module) if recomputes else None
        if not segments or kwargs or "forward" in vars(module):
            return function(*args, **kwargs)
        (value,) = args
        for segment in segments:
            is_ours = segment not in module.children()  # No hook of the user's should meet it.
            value = segment.forward(value) if is_ours else segment(value)
        return value

    # Treatments

    def _treated(
        self, visit: Visit, call: Call, treatment: Treatment, is_outermost: bool
    ) -> Output:
        visit.treatment, call.is_treated = treatment, True
        if not call.is_repeatable:
            self._rule_out(call.module, _NOT_REPEATABLE, "split", "recompute")
        with self._opened(call):
            try:
                if treatment == "split":
                    output = self._split(visit, call, is_outermost)
                else:
                    output = self._checkpointed(call, call.run, call.inputs, frozenset())
            except Unsplittable as obstacle:
                self._rule_out(call.module, str(obstacle), treatment)
            except Exception as error:
                if isinstance(error, TooFewRows) or self._step.ran_out(error):
                    raise
                # If the fault is the module's own, its plain call will raise it again.
                self._rule_out(call.module, f"it raised {quoted(error)}", treatment)
            if call.state.has_new_weights():
                self._rule_out(call.module, _NOT_REPEATABLE, "split", "recompute")
        self.calls.add(call)
        return output

    def _within_checkpoint(self, visit: Visit, function: Function, arguments: Nest) -> Output:
        if visit.module in (self._nested_blocks or ()) and torch.is_grad_enabled():
            call = Call(self._trainer, visit.module, function, arguments)
            return self._treated(visit, call, "recompute", is_outermost=False)
        return self._whole(visit.module, function, arguments)

    def _split(self, visit: Visit, call: Call, is_outermost: bool) -> Output:
        plan = self._step.plan
        inner = (module for module in plan.layout.blocks if module is not call.module)
        blocks = frozenset(filter(plan.is_block, inner) if plan.recomputes_in_pieces else ())

        def run_piece(run: Run, inputs: list[torch.Tensor], recomputes: bool) -> Output:
            if recomputes:
                return self._checkpointed(call, run, inputs, blocks)
            with self._nesting(blocks), self._offloader.saving() if blocks else nullcontext():
                return run(inputs)

        split = Split(call, visit, plan, self._trainer, self._step.least_rows)
        return split.run(run_piece, self._step.ran_out, is_outermost, self.is_redoing)

    def _checkpointed(
        self, call: Call, run: Run, inputs: list[torch.Tensor], blocks: frozenset[nn.Module]
    ) -> Output:
        runs = 0

        def first_or_again(*tensors: torch.Tensor) -> Output:
            nonlocal runs
            runs += 1
            with self._again(call) if runs > 1 else nullcontext(), self._nesting(blocks):
                return run(list(tensors))

        # Within another checkpoint, the inputs are that one's to recompute.
        with self._offloader.saving() if self._nested_blocks is None else nullcontext():
            return checkpoint(
                first_or_again, *inputs, use_reentrant=False, preserve_rng_state=False
            )

    @contextmanager
    def _again(self, call: Call) -> Iterator[None]:
        """A recomputation may come on autograd's own thread, or after the step has ended."""
        before = self._path, self._open, self.visits
        self._path, self._open, self.visits = [Visit(call.module, 0)], [], []
        try:
            with call.replaying(), self.intercepting():
                yield
        finally:
            self._path, self._open, self.visits = before

    @contextmanager
    def _nesting(self, blocks: frozenset[nn.Module]) -> Iterator[None]:
        before, self._nested_blocks = self._nested_blocks, blocks
        try:
            yield
        finally:
            self._nested_blocks = before

    @contextmanager
    def _opened(self, call: Call) -> Iterator[None]:
        self._open.append(call)
        try:
            yield
        finally:
            self._open.pop()
        call.close()

    def _rule_out(self, module: nn.Module, reason: str, *treatments: Treatment) -> NoReturn:
        for treatment in treatments:
            self._step.plan.knowledge.unfit[treatment][module] = reason
        raise Reconsider


def _index(calls: list[Call], call: Call) -> int:
    return calls.index(call) if call in calls else len(calls)


def _is_within_users_hooks() -> bool:
    """Such as their own checkpoint, which counts on the same tensors being saved twice."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and hooks[1] is not Saved.unpack
