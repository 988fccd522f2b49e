"""Stands in for Keras 3's step functions on TensorFlow."""

from collections.abc import Iterator
from contextlib import suppress

import keras

from memguard_callbacks.adapters.keras.step_kind import StepKind
from memguard_callbacks.adapters.keras.tensorflow import large_arrays
from memguard_callbacks.adapters.keras.tensorflow.arrays import without_optionals
from memguard_callbacks.adapters.keras.tensorflow.engine import TensorFlowEngine
from memguard_callbacks.adapters.keras.tensorflow.fused import FusedSteps
from memguard_callbacks.adapters.keras.tensorflow.graph_runner import GraphRunner
from memguard_callbacks.aliases import Batch, Nest, Output
from memguard_callbacks.patching import Function
from memguard_callbacks.run import Run


class TensorFlowRunner(GraphRunner):
    def __init__(self, run: Run, model: keras.Model) -> None:
        self._fused: dict[StepKind, FusedSteps] = {}
        super().__init__(run, model)

    def new_engine(self, kind: StepKind) -> TensorFlowEngine:
        return TensorFlowEngine(self.model, kind, self.attempts, self.arrays)

    def caller_of(self, kind: StepKind, function: Function) -> Function:
        large_arrays.announce(self._run, self.model, self._phases[kind])
        return super().caller_of(kind, function)

    def obstacle(self) -> str | None:
        if self._replicas.lacks_keras_reduction():
            return f"under {type(self._replicas.strategy).__name__} with this version of Keras"
        return super().obstacle()

    def execute(self, kind: StepKind, function: Function, source: Nest) -> Output:
        if kind == "predict":
            return self._predict(function, source)
        if self.model.steps_per_execution > 1:
            return self._execution(kind, function, source)
        return self.step(kind, function, self._next(source))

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


RUNNER = TensorFlowRunner
