"""Running and undoing Keras steps on torch, for `split_step`."""

from contextlib import ExitStack
from operator import attrgetter
from typing import NamedTuple

import keras
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from memguard_callbacks import nests
from memguard_callbacks.adapters.keras.engine import KerasStep, signature
from memguard_callbacks.adapters.keras.microbatching.engine import (
    MicrobatchEngine,
    MicrobatchRun,
    Mode,
)
from memguard_callbacks.adapters.keras.microbatching.loss_tracer import Facts, LossTracer
from memguard_callbacks.adapters.keras.step_kind import StepKind
from memguard_callbacks.adapters.keras.stock import is_stock
from memguard_callbacks.adapters.keras.torch.tracing import TorchTracing
from memguard_callbacks.adapters.torch_shared.repeats import EXACT_REMEDIES, announce_restart
from memguard_callbacks.aliases import Array, Batch, Output, Phase
from memguard_callbacks.events import contained
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import (
    TORN_WEIGHTS,
    UPDATE_DOES_NOT_FIT,
    Obstacle,
    Refusal,
    release,
    unsupported,
)
from memguard_callbacks.recovery.ladder import OomHistory, Remedy
from memguard_callbacks.recovery.rollback import STATE_LOST, Rollback, State, went_back
from memguard_callbacks.torch_engine.graphs import free_graphs_in
from memguard_callbacks.torch_engine.microbatching.passes import uncompiled
from memguard_callbacks.torch_engine.microbatching.probe import (
    FixedRandomness,
    batch_norms_in_training,
    evaluating,
)
from memguard_callbacks.torch_engine.protection import Protection
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.undo.gradients import summed
from memguard_callbacks.torch_engine.undo.snapshot import (
    BatchBackup,
    RngState,
    TensorSnapshot,
    TorchRngState,
    VersionWatch,
)

_VALUE = attrgetter("_value")
_AFTER_AN_UPDATE = (
    "memory ran out after the step had begun to update the weights, so it can't be run again."
)


class _Saved(NamedTuple):
    tensors: TensorSnapshot
    random: RngState


class TorchEngine(MicrobatchEngine[_Saved]):
    def __init__(
        self,
        trainer: TorchTrainer,
        kind: StepKind,
        phase: Phase,
        protection: Protection,
        attempts: Attempts,
        arrays: Arrays,
    ) -> None:
        super().__init__(trainer.module, kind, attempts, arrays)
        self.shortfall: str | None = None
        """Why the latest attempt failed in spite of the exact remedies, if it had them."""
        self._trainer, self._phase, self._protection = trainer, phase, protection
        self._rollback = Rollback("torch", attempts.limit, steps=self.step_counter())
        self._function: Function | None = None
        self._list_state()

    @property
    def is_eager(self) -> bool:
        return True  # Even a compiled step runs its Python each time.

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
        self._is_stock = is_stock(model, self.kind)
        self._weights = []
        if self.kind == "train":
            self._weights = [*model.trainable_variables, *steady]
            self._weights += getattr(optimizer, "variables", [])

    def attempt(self, function: Function, batch: Batch) -> Output:
        if function is not self._function:  # A callback may compile the model again.
            self._function, self._rollback.last = function, None
            self._list_state()
        self._protection.begin(self._phase, batch, self.attempts.run.settings.split_step != "first")
        outputs = self._run(function, batch)
        self._protection.finish()
        return outputs

    def attempt_after_failure(
        self, function: Function, batch: Batch, error: BaseException
    ) -> Output:
        self._protection.begin_after_failure(self._phase, batch, error)
        outputs = self._run(function, batch)
        self._protection.finish(counts=False)
        return outputs

    def _run(self, function: Function, batch: Batch) -> Output:
        try:
            self._before, self._random = self._snapshot(), TorchRngState(self._trainer.device)
            self._watch = VersionWatch(map(_VALUE, self._weights))
            self._inputs, self.shortfall = BatchBackup(batch), None
            # A compiled step changes weights without counting it until it has finished.
            self._is_opaque = self.kind == "train" and self.model.jit_compile
            at_risk = self._is_opaque and self._rollback.protect(signature(batch), self._to_copy)
            outputs = self._limited(function, [self._inputs.batch])
        except BaseException as error:
            if self._protection.is_active and self.attempts.oom_resource(error):
                self.shortfall = self._protection.shortfall()
                release(error)
            self._protection.abandon()
            raise
        if at_risk:
            self._rollback.note_passed()
        self._inputs = None  # type: ignore[assignment]
        return outputs

    def _limited(self, step: Function, data: Batch) -> Output:
        try:
            with self._limit:
                return step(data)
        except Exception as error:
            if self.attempts.oom_resource(error):
                with contained("freeing a failed step's graph"):
                    free_graphs_in(error)  # A layer may still point to it.
            raise

    def _to_copy(self) -> State:
        size = sum(variable.value.nbytes for variable in self._weights)
        return State(map(self.to_numpy, self._weights), size, self._weights)

    def undo_attempt(self) -> None:
        fresh = self._rollback.hand_over()
        self.model.zero_grad()
        if kept := fresh or (self._rollback.last if self._is_opaque else None):
            for variable, value in zip(kept.layout, kept.copy, strict=True):
                variable.assign(value)
            if not fresh:
                raise Refusal(went_back(kept, self.steps_done))
        elif self._is_opaque:
            self.attempts.run.has_torn_weights = True
            raise Refusal(STATE_LOST)
        elif self._watch.changed():
            self.attempts.run.has_torn_weights = True
            raise Refusal(
                f"{UPDATE_DOES_NOT_FIT if self._is_stock else _AFTER_AN_UPDATE} {TORN_WEIGHTS}"
            )
        self._random.restore()
        self._restore_tensors(self._before)
        self._inputs.check()

    def save(self) -> _Saved:
        return _Saved(self._snapshot(), RngState(self._trainer.device))

    def restore(self, saved: _Saved) -> None:
        saved.random.restore()
        self._restore_tensors(saved.tensors)

    def _snapshot(self) -> TensorSnapshot:
        return TensorSnapshot([*map(_VALUE, self._small), *self._buffers])

    def _restore_tensors(self, saved: TensorSnapshot) -> None:
        saved.restore()
        self.model.zero_grad()
        if saved.lost():
            raise Refusal(unsupported("that changes a large non-trainable variable"))

    def run_microbatch(
        self, shards: list[Batch], term_weights: Array, mode: Mode, total: list[torch.Tensor] | None
    ) -> MicrobatchRun:
        tracing = TorchTracing(self.skips_backward(mode))
        tracer = LossTracer(
            self.model,
            self.terms,
            tracing,
            keras.ops.convert_to_tensor(term_weights[0]),
            mode.probe,
        )
        training = self.kind == "train"
        torch_norms = batch_norms_in_training(self.model)
        with ExitStack() as stack:
            stack.enter_context(uncompiled())
            stack.enter_context(register_optimizer_step_pre_hook(_refuse_torch_optimizer))
            if mode.probe:
                randomness = stack.enter_context(FixedRandomness())
                stack.enter_context(evaluating(torch_norms.values()))
            if not training or self.skips_backward(mode):
                stack.enter_context(torch.no_grad())
            stack.enter_context(tracer.watching())
            outputs = self._limited(getattr(self.model, f"{self.kind}_step"), shards[0])
        tracer.note_logs(outputs)
        tracer.facts.batch_norms.update(torch_norms)
        tracer.facts.draws_random_numbers |= mode.probe and randomness.drew
        if training:
            gradients, weight = tracer.gradients()
            total = _added(total, gradients, weight) if mode.gradients else None
            self.model.zero_grad()
        outputs = nests.mapped(lambda x: x.detach() if torch.is_tensor(x) else x, outputs)
        return MicrobatchRun([outputs], total, [tracing.readings()], tracer.facts)

    def update(self, gradients: list[torch.Tensor], facts: Facts) -> None:
        watch = VersionWatch(map(_VALUE, self._weights))
        try:
            with torch.no_grad(), self._limit:
                facts.optimizer.apply(gradients, facts.variables)
        except Exception as error:
            if not self.attempts.oom_resource(error):
                raise
            is_torn = self.attempts.run.has_torn_weights = bool(watch.changed())
            raise Refusal(f"{UPDATE_DOES_NOT_FIT} {TORN_WEIGHTS * is_torn}") from None


class Restart(Remedy[KerasStep]):
    """Runs again, and watched, a step that has failed unwatched."""

    name = EXACT_REMEDIES
    works_within_step = True

    def __init__(self, ooms: OomHistory, engine: TorchEngine) -> None:
        super().__init__(ooms)
        self._engine = engine

    def run(self, step: KerasStep, numel: int) -> Output:
        engine, attempts = self._engine, self.ooms.attempts
        if engine.shortfall is None:
            arguments = step.function, step.batch, self.ooms.error
            output, error = attempts.attempt(engine.attempt_after_failure, *arguments)
            if error is None:
                announce_restart(attempts.run, step.phase)
                return output
            attempts.undo(error, step.undo)
        raise Obstacle(engine.shortfall)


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
