"""Fetches the batches of a TensorFlow step itself, so that they outlive a failure."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from memguard_callbacks.adapters.keras.runner import INPUT_PIPELINE, Runner
from memguard_callbacks.adapters.keras.step_kind import StepKind
from memguard_callbacks.adapters.keras.tensorflow.arrays import TensorFlowArrays, without_optionals
from memguard_callbacks.adapters.keras.tensorflow.graph_attempts import GraphEngine
from memguard_callbacks.adapters.keras.tensorflow.replicas import Replicas
from memguard_callbacks.aliases import Batch, Output
from memguard_callbacks.graph_engine.tensorflow.program import is_on_cpu
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.errors import TORN_WEIGHTS
from memguard_callbacks.run import Run

if TYPE_CHECKING:
    import keras


class GraphRunner(Runner[GraphEngine]):
    damage = TORN_WEIGHTS

    def __init__(self, run: Run, model: "keras.Model") -> None:
        self._replicas = Replicas(model)
        self._spec_without_optionals: object = None
        super().__init__(run, model, TensorFlowArrays(self._replicas))

    def obstacle(self) -> str | None:
        return self._replicas.obstacle()

    def oom_resource(self, error: BaseException) -> str | None:
        resource = super().oom_resource(error)
        if resource and is_on_cpu():
            return "host_memory"  # XLA calls the CPU a device.
        return resource

    def ends_epoch(self, error: BaseException) -> bool:
        return isinstance(error, tf.errors.OutOfRangeError)

    def call(self, kind: StepKind, function: Function, *args: Any) -> Output:
        engine = self.engine(kind)
        (engine.source,) = args
        try:
            return self.execute(kind, function, *args)
        finally:
            engine.source = None

    def execute(self, kind: StepKind, function: Function, source: Iterator[Batch]) -> Output:
        return self.step(kind, function, self._next(source))

    def _next(self, source: Iterator[Batch]) -> Batch:
        batch = self.attempts.refusing(INPUT_PIPELINE, self._fetch, source)
        spec = getattr(source, "element_spec", batch)
        if spec is not self._spec_without_optionals:
            if without_optionals(spec) is not spec or spec is batch:
                return without_optionals(batch)
            self._spec_without_optionals = spec
        return batch

    def _fetch(self, iterator: Iterator[Batch]) -> Batch:
        if self._replicas.count == 1 or not isinstance(iterator, tf.distribute.DistributedIterator):
            return next(iterator)
        # As Keras does: `next` may drop a last batch that has nothing for some replicas.
        if not (optional := iterator.get_next_as_optional()).has_value():
            raise StopIteration
        return optional.get_value()
