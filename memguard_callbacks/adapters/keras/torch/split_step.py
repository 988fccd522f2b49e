"""Keras on torch under `split_step`, where a failed step is undone and run again."""

import sys
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import keras
import torch
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from memguard_callbacks.adapters.keras.engine import Engine, StepKind, signature
from memguard_callbacks.adapters.keras.microbatching.loss_tracer import Facts, LossTracer
from memguard_callbacks.adapters.keras.microbatching.microbatcher import (
    KerasMicrobatcher,
    MicrobatchRun,
    Mode,
)
from memguard_callbacks.adapters.keras.microbatching.terms import readings_of
from memguard_callbacks.adapters.keras.microbatching.users_code import users_own
from memguard_callbacks.adapters.torch_shared.repeats import WholeSteps
from memguard_callbacks.aliases import Array, Batch, Output, Phase
from memguard_callbacks.patching import Around, Function
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.errors import (
    TORN_WEIGHTS,
    UPDATE_DOES_NOT_FIT,
    Obstacle,
    Refusal,
    unsupported,
)
from memguard_callbacks.recovery.rollback import STATE_LOST, Rollback, RollbackCopy, ToCopy
from memguard_callbacks.torch_engine.arrays import detached
from memguard_callbacks.torch_engine.gradients import summed
from memguard_callbacks.torch_engine.graphs import free_graphs_in
from memguard_callbacks.torch_engine.microbatching.passes import uncompiled
from memguard_callbacks.torch_engine.microbatching.probe import (
    batch_norms_in_training,
    independent_rows,
)
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.undo import BatchBackup, RngState, TensorSnapshot, VersionWatch

_VALUE = attrgetter("_value")
_AFTER_AN_UPDATE = (
    "memory ran out after the step had begun to update the weights, so it can't be run again."
)


class TorchEngine(Engine):
    """Runs one kind of step so that it can be undone. One at risk gets the exact remedies."""

    def __init__(
        self, trainer: TorchTrainer, kind: StepKind, phase: Phase, whole: WholeSteps, arrays: Arrays
    ) -> None:
        super().__init__(trainer.module, kind, whole.attempts, arrays)
        self.device, self._phase, self._whole = trainer.device, phase, whole
        self._rollback = Rollback("torch", self._limit, steps=self.step_counter())
        self._function: Function | None = None
        self._list_state()

    def _list_state(self) -> None:
        model = self.model
        frozen = {
            id(weight)
            for layer in model._flatten_layers()
            if not layer.trainable
            for weight in layer.weights
        }
        optimizer = getattr(model, "optimizer", None)
        steady = [v for v in model.non_trainable_variables if id(v) in frozen]
        moving = [v for v in model.non_trainable_variables if id(v) not in frozen]
        self._small = [*moving, *model.metrics_variables]
        self._buffers = list(model.buffers())
        self._is_stock = not users_own(model, self.kind)
        # A compiled step changes weights without counting it until it has finished.
        self._is_opaque = self.kind == "train" and model.jit_compile
        self._weights = []
        if self.kind == "train":
            self._weights = [*model.trainable_variables, *steady]
            self._weights += getattr(optimizer, "variables", [])

    def attempt(self, function: Function, batch: Batch) -> Output:
        if function is not self._function:  # A callback may compile the model again.
            self._function, self._rollback.last = function, None
            self._list_state()
        self._whole.begin(self._phase, batch)
        outputs = self._whole.run(self.run_whole, function, batch)
        self._whole.protection.finish()
        return outputs

    def run_whole(self, function: Function, batch: Batch) -> Output:
        """Snapshot the state for `undo_attempt`, and run a step that has been begun."""
        self._before, self._random = self.snapshot(), RngState(self.device)
        self._watch, self._inputs = self.watch_weights(), BatchBackup(batch)
        at_risk = self._is_opaque and self._rollback.protect(signature(batch), self._to_copy)
        outputs = function([self._inputs.batch])
        if at_risk:
            self._rollback.note_passed()
        self._inputs = None  # type: ignore[assignment]
        return outputs

    def _to_copy(self) -> ToCopy:
        size = sum(variable.value.nbytes for variable in self._weights)
        return ToCopy(map(keras.ops.convert_to_numpy, self._weights), size, self._weights)

    def undo_attempt(self) -> None:
        self.model.zero_grad()
        if not self._rollback.put_back(_assign) and (self._is_opaque or self._watch.changed()):
            self.attempts.run.has_torn_weights = True
            where = UPDATE_DOES_NOT_FIT if self._is_stock else _AFTER_AN_UPDATE
            raise Refusal(STATE_LOST if self._is_opaque else f"{where} {TORN_WEIGHTS}")
        self._random.restore()
        self.restore(self._before)
        self._inputs.check()

    def watch_weights(self) -> VersionWatch:
        return VersionWatch(map(_VALUE, self._weights))

    def snapshot(self) -> TensorSnapshot:
        """Copy the small state that a forward pass changes, such as statistics and metrics."""
        return TensorSnapshot([*map(_VALUE, self._small), *self._buffers])

    def restore(self, saved: TensorSnapshot) -> None:
        saved.restore()
        self.model.zero_grad()
        if saved.large.changed():
            raise Refusal(unsupported("that changes a large non-trainable variable"))


class KerasTorchMicrobatcher(KerasMicrobatcher[TorchEngine, tuple[TensorSnapshot, RngState]]):
    def save(self) -> tuple[TensorSnapshot, RngState]:
        return self.engine.snapshot(), RngState(self.engine.device)

    def restore(self, saved: tuple[TensorSnapshot, RngState]) -> None:
        tensors, random = saved
        random.restore()
        self.engine.restore(tensors)

    def run_microbatch(
        self, shards: list[Batch], term_weights: Array, mode: Mode, total: list[torch.Tensor] | None
    ) -> MicrobatchRun:
        term_weights = keras.ops.convert_to_tensor(term_weights[0])
        tracer = _TorchTracer(self.model, self.terms, self.caveats, term_weights, mode.probe)
        torch_norms, skips_backward = batch_norms_in_training(self.model), self.skips_backward(mode)
        with ExitStack() as stack:
            stack.enter_context(uncompiled())
            stack.enter_context(register_optimizer_step_pre_hook(_refuse_torch_optimizer))
            if mode.probe:
                stack.enter_context(independent_rows(self.model, self.caveats))
            if self.kind != "train" or skips_backward:
                stack.enter_context(torch.no_grad())
            stack.enter_context(tracer.watching())
            stack.enter_context(tracer.function_mode(skips_backward))
            outputs = self._call_step(shards[0])
        tracer.note_logs(outputs)
        self.caveats.batch_norms.update(torch_norms)
        if self.kind == "train":
            gradients, weight = tracer.gradients()
            total = _added(total, gradients, weight) if mode.gradients else None
            self.model.zero_grad()
        outputs = detached(outputs)
        return MicrobatchRun([outputs], total, [readings_of(tracer.exported)], tracer.facts)

    def _call_step(self, microbatch: Batch) -> Output:
        try:
            return self.attempts.limited(getattr(self.model, f"{self.kind}_step"), microbatch)
        except Exception as error:
            if self.attempts.oom_resource(error):
                free_graphs_in(error)  # A layer may still point to it.
            raise

    def update(self, gradients: list[torch.Tensor], facts: Facts) -> None:
        attempts, watch = self.attempts, self.engine.watch_weights()
        try:
            with torch.no_grad(), attempts.limit:
                facts.optimizer.apply(gradients, facts.variables)
        except Exception as error:
            if not attempts.oom_resource(error):
                raise
            is_torn = attempts.run.has_torn_weights = bool(watch.changed())
            raise Refusal(f"{UPDATE_DOES_NOT_FIT} {TORN_WEIGHTS * is_torn}") from None


class _TorchTracer(LossTracer):
    def function_mode(self, skips_backward: bool) -> TorchFunctionMode:
        """Return a mode that traces torch's own functions, on this thread and with no patch."""
        arounds = {"div": self._divide, "__truediv__": self._divide, "mean": self._average}
        return _Intercepting(arounds, skips_backward)


class _Intercepting(TorchFunctionMode):
    def __init__(self, arounds: Mapping[str, Around], skips_backward: bool) -> None:
        super().__init__()
        self._arounds, self._skips_backward = arounds, skips_backward

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "backward" and self._skips_backward:
            return None
        if name in self._arounds and not _is_checkpointed():
            return self._arounds[name](func, *args, **kwargs)
        return func(*args, **kwargs)


def _is_checkpointed() -> bool:
    """Return whether the caller is inside `torch.utils.checkpoint`.

    Backward runs such code again without this mode, and must meet the same operations.
    """
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals is vars(torch.utils.checkpoint) for frame, _ in frames)


def _assign(variables: list[keras.Variable], values: RollbackCopy) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _refuse_torch_optimizer(*_: object) -> None:
    raise Obstacle(unsupported("whose train_step uses a torch optimizer and not a Keras one"))


@torch.no_grad()
def _added(
    total: list[torch.Tensor] | None, gradients: list[torch.Tensor], weight: Array
) -> list[torch.Tensor]:
    total = total or [None] * len(gradients)
    for index, gradient in enumerate(gradients):
        if gradient is not None:
            total[index] = summed(total[index], gradient * weight)
    return total
