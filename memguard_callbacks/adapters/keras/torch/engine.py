"""Running and undoing Keras steps on torch."""

from collections.abc import Hashable
from contextlib import ExitStack, nullcontext
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import keras
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from memguard_callbacks import nests
from memguard_callbacks.adapters.keras.engine import signature
from memguard_callbacks.adapters.keras.split.engine import Mode, PieceEngine, PieceRun
from memguard_callbacks.adapters.keras.split.loss_tracer import Facts, LossTracer
from memguard_callbacks.adapters.keras.step_kind import StepKind
from memguard_callbacks.adapters.keras.stock import is_stock, users_layers
from memguard_callbacks.adapters.keras.torch import independence
from memguard_callbacks.adapters.keras.torch.below import KerasTrainer
from memguard_callbacks.adapters.keras.torch.tracing import TorchTracing
from memguard_callbacks.aliases import Array, Batch, Output, Phase
from memguard_callbacks.events import contained
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.refusal import (
    SMALLER_BATCH,
    TORN_WEIGHTS,
    UPDATE_DOES_NOT_FIT,
    Obstacle,
    Refusal,
    unsupported,
)
from memguard_callbacks.recovery.rollback import STATE_LOST, Rollback, State, went_back
from memguard_callbacks.torch_engine.below.announcements import shortfall
from memguard_callbacks.torch_engine.below.plan import WHOLE
from memguard_callbacks.torch_engine.below.protection import Protection
from memguard_callbacks.torch_engine.below.state import State as Attributes
from memguard_callbacks.torch_engine.below.step import ProtectedStep
from memguard_callbacks.torch_engine.modules import batch_norms_in_training, evaluating
from memguard_callbacks.torch_engine.randomness import RandomState, TorchRandomState
from memguard_callbacks.torch_engine.split.fixed_randomness import (
    FixedRandomness,
    arithmetic,
    uncompiled,
)
from memguard_callbacks.torch_engine.undo.gradients import summed
from memguard_callbacks.torch_engine.undo.graphs import free_graphs_in
from memguard_callbacks.torch_engine.undo.snapshot import BatchBackup, TensorSnapshot, Watch

_VALUE = attrgetter("_value")
_AFTER_AN_UPDATE = (
    "memory ran out after the step had begun to update the weights, so it can't be run again. "
    + SMALLER_BATCH
)


class _Saved(NamedTuple):
    tensors: TensorSnapshot
    random: RandomState


class TorchEngine(PieceEngine[_Saved]):
    def __init__(
        self,
        trainer: KerasTrainer,
        kind: StepKind,
        phase: Phase,
        protection: Protection,
        attempts: Attempts,
        arrays: Arrays,
    ) -> None:
        super().__init__(trainer.module, kind, attempts, arrays)
        self.obstacle_below: str | None = None
        """Why the latest attempt failed in spite of the torch engine, if it had that."""
        self._trainer, self._phase, self._protection = trainer, phase, protection
        self._rollback = Rollback("torch", attempts.limit, steps=self.step_counter())
        self._function: Function | None = None
        self._attributes: Attributes | None = None
        self._proof: tuple[Hashable, bool] | None = None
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
        # These steps are tried without the torch engine: a split or a compiled graph is quicker.
        split_step = self.attempts.run.settings.split_step
        self._is_stock = is_stock(model, self.kind)
        self._starts_plain = model.jit_compile or split_step == "first" or self._is_stock
        self._weights = []
        if self.kind == "train":
            self._weights = [*model.trainable_variables, *steady]
            self._weights += getattr(optimizer, "variables", [])

    def attempt(self, function: Function, batch: Batch) -> Output:
        if function is not self._function:  # A callback may compile the model again.
            self._function, self._rollback.last, self._proof = function, None, None
            self._list_state()
            self._protection.forget_model()
        protected, self._attributes = self._protection.begin(self._phase, batch), None
        if protected and self._starts_plain and protected.plan.rung == WHOLE:
            with contained("noting the model's attributes"):
                protected, self._attributes = None, self._trainer.note_attributes()
        outputs = self._run(function, batch, protected)
        self._attributes = None
        if self._protection.step and self._protection.finish():
            self.attempts.run.count_recovered(self._phase)
        return outputs

    def attempt_after_failure(
        self, function: Function, batch: Batch, load: int, error: BaseException
    ) -> Output:
        if not (protected := self._protection.begin_after_failure(self._phase, load, error)):
            raise Obstacle("the guard can't follow this model's layers.")
        outputs = self._run(function, batch, protected)
        self._protection.finish()
        return outputs

    def may_repeat_effects(self) -> bool:
        """Whether undoing the latest attempt may have missed something that it did."""
        return not self._is_stock or (self._attributes is None and bool(users_layers(self.model)))

    def is_exact_in_pieces(self, batch: Batch) -> bool:
        if self._proof is None or self._proof[0] != signature(batch):
            self._proof = signature(batch), False
            with contained("following the rows"), uncompiled():
                is_proven = self._is_stock and independence.is_proven(
                    self._trainer, self.cuttable(batch), self.kind == "train"
                )
                self._proof = signature(batch), is_proven
        return self._proof[1]

    def _run(self, function: Function, batch: Batch, protected: ProtectedStep | None) -> Output:
        self._before, self._random = self._snapshot(), TorchRandomState(self._trainer.device)
        self._watch = Watch(map(_VALUE, self._weights))
        self._inputs, self.obstacle_below = BatchBackup(batch), None
        # A compiled step changes weights without counting it until it has finished.
        self._is_opaque = self.kind == "train" and self.model.jit_compile and not protected
        at_risk = self._is_opaque and self._rollback.protect(signature(batch), self._to_copy)
        try:
            if protected:
                with uncompiled() if self.model.jit_compile else nullcontext():
                    step = partial(_below, protected, function)
                    outputs = self._limited(step, [self._inputs.batch])
            else:
                outputs = self._limited(function, [self._inputs.batch])
        except BaseException:
            self.obstacle_below = shortfall(protected) if protected else None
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
            if self.attempts.ran_out(error):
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
            raise Refusal(STATE_LOST)
        elif self._watch.changed():
            raise Refusal(
                f"{UPDATE_DOES_NOT_FIT if self._is_stock else _AFTER_AN_UPDATE} {TORN_WEIGHTS}"
            )
        if self._attributes and self._attributes.can_rewind:
            self._attributes.write(self._attributes.start)
        self._random.restore()
        self._restore_tensors(self._before)
        self._inputs.check()

    def save(self) -> _Saved:
        return _Saved(self._snapshot(), RandomState(self._trainer.device))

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

    def run_piece(
        self, shards: list[Batch], term_weights: Array, mode: Mode, total: list[torch.Tensor] | None
    ) -> PieceRun:
        tracing = TorchTracing(self.skips_backward(mode))
        tracer = LossTracer(
            self.model,
            self.terms,
            tracing,
            keras.ops.convert_to_tensor(term_weights[0]),
            mode.trial,
        )
        training = self.kind == "train"
        torch_norms = batch_norms_in_training(self.model)
        with ExitStack() as stack:
            stack.enter_context(uncompiled())
            stack.enter_context(register_optimizer_step_pre_hook(_refuse_torch_optimizer))
            if mode.trial:
                randomness = stack.enter_context(FixedRandomness())
                stack.enter_context(evaluating(torch_norms.values()))
            if not training or self.skips_backward(mode):
                stack.enter_context(torch.no_grad())
            stack.enter_context(tracer.watching())
            outputs = self._limited(getattr(self.model, f"{self.kind}_step"), shards[0])
        tracer.note_logs(outputs)
        tracer.facts.permutations = tracing.permutations
        tracer.facts.batch_norms.update(torch_norms)
        tracer.facts.draws_random_numbers |= mode.trial and randomness.drew
        if training:
            gradients, weight = tracer.gradients()
            total = _added(total, gradients, weight) if mode.gradients else None
            self.model.zero_grad()
        outputs = nests.mapped(lambda x: x.detach() if torch.is_tensor(x) else x, outputs)
        return PieceRun([outputs], total, [tracing.readings()], tracer.facts)

    def update(self, gradients: list[torch.Tensor], facts: Facts) -> None:
        watch = Watch(map(_VALUE, self._weights))
        try:
            with torch.no_grad(), self._limit:
                facts.optimizer.apply(gradients, facts.variables)
        except Exception as error:
            if not self.attempts.ran_out(error):
                raise
            raise Refusal(f"{UPDATE_DOES_NOT_FIT} {TORN_WEIGHTS * bool(watch.changed())}") from None

    def arithmetic(self) -> str:
        return arithmetic(self._trainer.device)


def _below(protected: ProtectedStep, function: Function, batches: list[Batch]) -> Output:
    with protected.forward():
        return function(batches)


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
