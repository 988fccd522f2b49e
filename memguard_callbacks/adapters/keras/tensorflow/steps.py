"""Stands in for Keras 3's step functions on TensorFlow."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import keras

from memguard_callbacks.adapters.keras.engine import KerasStep, StepKind
from memguard_callbacks.adapters.keras.microbatching.loss_tracer import intercepting_optimizers
from memguard_callbacks.adapters.keras.reschedule import Reschedule
from memguard_callbacks.adapters.keras.tensorflow import large_arrays
from memguard_callbacks.adapters.keras.tensorflow.arrays import without_optionals
from memguard_callbacks.adapters.keras.tensorflow.fused import FusedSteps
from memguard_callbacks.adapters.keras.tensorflow.graph_mode import GraphEngine, GraphRunner
from memguard_callbacks.adapters.keras.tensorflow.graph_step import GraphStep
from memguard_callbacks.adapters.keras.tensorflow.microbatches import (
    TensorFlowMicrobatcher,
    reduced,
    refuse_torn,
)
from memguard_callbacks.adapters.keras.tensorflow.rollback import Snapshot
from memguard_callbacks.adapters.keras.tensorflow.traces import compiled_step
from memguard_callbacks.aliases import Batch, Nest, Output
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.ladder import OomHistory, Remedy
from memguard_callbacks.recovery.microbatching.driver import SplitStep
from memguard_callbacks.run import Run


class TensorFlowEngine(GraphEngine):
    """Runs one kind of Keras 3's steps: its graph, or eagerly."""

    def find_graph(self, function: Function) -> GraphStep:
        if self.kind == "predict":
            return GraphStep(self.model, self.kind, function, traces_spec=False)
        traces_spec = self.model.steps_per_execution > 1 or _fetches_inside_graph(function)
        return GraphStep(self.model, self.kind, compiled_step(function), traces_spec)

    def argument(self, batch: Batch) -> Batch:
        return [batch] if self.kind == "predict" else batch

    def call(self, function: Function, batch: Batch) -> Output:
        return function([batch] if self.kind == "predict" else iter([batch]))

    def attempt(self, function: Function, batch: Batch) -> Output:
        if not self.is_eager:
            return super().attempt(function, batch)
        saved = Snapshot(self.model)
        self.undo = lambda: saved.restore(self.model.metrics)

        def update(apply: Function, *args: Any, **kwargs: Any) -> object:
            self.replicas.wait_for_all()  # Another replica may yet fail.
            self.undo = refuse_torn
            return apply(*args, **kwargs)

        def step(patches: ExitStack, shard: Batch) -> Output:
            patches.enter_context(intercepting_optimizers("apply", update))
            return getattr(self.model, f"{self.kind}_step")(shard)

        with self._limit:
            return reduced(self, self.replicas.run(step, batch))


class TensorFlowRunner(GraphRunner):
    def __init__(self, run: Run, model: keras.Model) -> None:
        self._fused: dict[StepKind, FusedSteps] = {}
        super().__init__(run, model)

    def new_engine(self, kind: StepKind) -> TensorFlowEngine:
        return TensorFlowEngine(self.model, kind, self.attempts, self.arrays)

    def remedies(self, ooms: OomHistory, engine: GraphEngine) -> list[Remedy[KerasStep]]:
        return [Reschedule(ooms), SplitStep(ooms, TensorFlowMicrobatcher(engine))]

    def caller_of(self, kind: StepKind, function: Function) -> Function:
        large_arrays.announce(self._run, self.model, self._phases[kind])
        return super().caller_of(kind, function)

    def execute(self, kind: StepKind, function: Function, source: Nest) -> Output:
        if kind == "predict":
            return self._predict(function, source)
        if self.model.steps_per_execution > 1:
            return self._execution(kind, function, source)
        return super().execute(kind, function, source)

    def fetches_inside_graph(self, function: Function) -> bool:
        return _fetches_inside_graph(function)

    def _execution(self, kind: StepKind, function: Function, source: Iterator[Batch]) -> Output:
        """Run `steps_per_execution` steps, fused while their batches are known to fit."""
        if kind not in self._fused or self._fused[kind].function is not function:
            self._fused[kind] = FusedSteps(self.engine(kind), function)
        fused, left, outputs = self._fused[kind], int(self.model.steps_per_execution), None
        fused.forget_if_memory_has_shrunk()
        with suppress(StopIteration):
            while left:
                if fused.has_fitted:
                    done, latest, batch = fused.run(source, left)
                    outputs, left = latest if done else outputs, left - done
                    if batch is None:
                        break
                else:
                    batch = self._next(source)
                recovered = dict(self._run.recovered_steps)
                outputs, left = self.step(kind, function, batch), left - 1
                if recovered == self._run.recovered_steps:
                    fused.note_fitted(batch, outputs)
        if left == self.model.steps_per_execution:
            raise StopIteration
        return outputs

    def _predict(self, function: Function, batches: list[Batch]) -> Output:
        if len(batches) > 1 and not self.attempts.run.recovered_steps:
            outputs, failure = self.attempts.attempt(self.attempts.limited, function, batches)
            if failure is None:
                return outputs
            self.attempts.undo(failure, lambda: None)
        return self.steps("predict", function, [without_optionals(b) for b in batches])


def _fetches_inside_graph(function: Function) -> bool:
    """Tell whether the step is traced for the iterator's shapes, as in Keras 3.13."""
    return "get_next_as_optional" not in function.__code__.co_names


RUNNER = TensorFlowRunner
