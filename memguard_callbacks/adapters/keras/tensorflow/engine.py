"""Keras 3 on TensorFlow: its graphs, its eager steps, and its steps in microbatches."""

import inspect
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import keras
import numpy as np
import tensorflow as tf

from memguard_callbacks.adapters.keras.microbatching.engine import (
    MicrobatchEngine,
    MicrobatchRun,
    Mode,
)
from memguard_callbacks.adapters.keras.microbatching.loss_tracer import Facts
from memguard_callbacks.adapters.keras.step_kind import StepKind
from memguard_callbacks.adapters.keras.tensorflow.graph_attempts import GraphEngine
from memguard_callbacks.adapters.keras.tensorflow.graph_step import (
    GraphStep,
    TracedFunction,
    state_of,
    writes_of,
)
from memguard_callbacks.adapters.keras.tensorflow.microbatch import (
    Gradients,
    MicrobatchFunction,
    added,
)
from memguard_callbacks.adapters.keras.tensorflow.replicas import copies_of
from memguard_callbacks.adapters.keras.updates import intercepting_optimizers
from memguard_callbacks.aliases import Array, Batch, Output
from memguard_callbacks.graph_engine.tensorflow.stages import ConcreteFunction
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import (
    TORN_WEIGHTS,
    UPDATE_DOES_NOT_FIT,
    Refusal,
)
from memguard_callbacks.recovery.microbatching.batches import CuttableBatch, ShardedBatch
from memguard_callbacks.recovery.microbatching.weights import Reading
from memguard_callbacks.recovery.rollback import WeightsLost

Reference: TypeAlias = Any
"""What `tf.Variable.ref` gives. Its class is private."""


class _Saved(dict[Reference, tf.Tensor]):
    """Values by their variables' references."""

    def add(self, variables: Iterable[tf.Variable]) -> None:
        # Reading copies nothing: TensorFlow leaves alone a buffer that someone else holds.
        self.update({v.ref(): v.read_value() for v in variables if v.ref() not in self})


class TensorFlowEngine(GraphEngine, MicrobatchEngine[_Saved]):
    def __init__(
        self, model: keras.Model, kind: StepKind, attempts: Attempts, arrays: Arrays
    ) -> None:
        super().__init__(model, kind, attempts, arrays)
        self._saves: WeakValueDictionary[int, _Saved] = WeakValueDictionary()
        self._microbatches: dict[Mode, MicrobatchFunction] = {}
        self._update: TracedFunction = None
        self._updated: tuple[ConcreteFunction | None, list[tf.Variable]] = None, []

    def cuttable(self, batch: Batch) -> CuttableBatch:
        shards = self.replicas.split(batch)
        if self.replicas.count == 1:
            return super().cuttable(shards[0])
        return ShardedBatch(shards, self.arrays, self.attempts.run.settings)

    def find_graph(self, function: Function) -> GraphStep:
        if self.kind == "predict":
            return GraphStep(self.model, self.kind, function, traces_spec=False)
        traces_spec = self.model.steps_per_execution > 1 or _fetches_inside_graph(function)
        return GraphStep(self.model, self.kind, _compiled_step(function), traces_spec)

    def argument(self, batch: Batch) -> Batch:
        return [batch] if self.kind == "predict" else batch

    def call(self, function: Function, batch: Batch) -> Output:
        return function([batch] if self.kind == "predict" else iter([batch]))

    def attempt(self, function: Function, batch: Batch) -> Output:
        if function is not self._function:
            self._microbatches, self._update = {}, None
        if not self.is_eager:
            return super().attempt(function, batch)
        self._function = function
        return self._attempt_eagerly(batch)

    def _attempt_eagerly(self, batch: Batch) -> Output:
        saved, updating = self.save(), False

        def note(apply: Function, *args: Any, **kwargs: Any) -> object:
            nonlocal updating
            self.replicas.together(lambda _: None)  # Another replica may yet fail.
            updating = True
            return apply(*args, **kwargs)

        def undo() -> None:
            if updating:
                _refuse_torn()
            self.restore(saved)

        def step(patches: ExitStack, own: Batch) -> Output:
            patches.enter_context(intercepting_optimizers("apply", note))
            return getattr(self.model, f"{self.kind}_step")(own)

        self._undo = undo
        with self._limit:
            return self.replicas.reduced(self.replicas.run(step, batch), self.kind)

    def save(self) -> _Saved:
        """Snapshot the variables that a step may write. `run_microbatch` adds a graph's own."""
        saved, model = _Saved(), self.model
        self._saves[id(saved)] = saved
        if self.is_eager or self.replicas.on_tpu:
            others = (*model.non_trainable_variables, *model.metrics_variables)
            saved.add(copy for variable in others for copy in copies_of(variable.value))
        return saved

    def restore(self, saved: _Saved) -> None:
        for reference, value in saved.items():
            reference.deref().assign(value)
        for metric in self.model.metrics if self.is_eager else ():
            # Run eagerly, a metric may have been built in the attempt that is being undone.
            references = [copies_of(variable.value)[0].ref() for variable in metric.variables]
            if references and not any(reference in saved for reference in references):
                metric.reset_state()

    def run_microbatch(
        self, shards: list[Batch], term_weights: Array, mode: Mode, total: list[Gradients] | None
    ) -> MicrobatchRun:
        """Run a microbatch. Each replica keeps its gradients: Keras clips before it adds them."""
        if mode not in self._microbatches:
            self._microbatches[mode] = MicrobatchFunction(self, self.replicas, mode, self.is_eager)
        function, term_weights = self._microbatches[mode], list(map(tf.constant, term_weights))
        run, written = function.prepared(shards, term_weights)
        for saved in self._saves.values():
            saved.add(written)
        with self._limit:
            outputs, gradients, exported = zip(*run(shards, term_weights), strict=True)
            sums = []
            for replica, own in enumerate(gradients if gradients[0] else ()):
                with self.replicas.device(replica):
                    sums.append(added(total[replica] if total else {}, own))
        readings = [{at: Reading(*map(float, x)) for at, x in own.items()} for own in exported]
        return MicrobatchRun(list(outputs), sums or None, readings, function.facts)

    def merged(self, outputs: list[Output]) -> Output:
        return self.replicas.reduced(self.replicas.joined(outputs), self.kind)

    def update(self, gradients: list[Gradients], facts: Facts) -> None:
        def on_replica(_: ExitStack, own: Gradients) -> None:
            facts.optimizer.apply(list(map(own.get, range(facts.gradient_count))), facts.variables)

        def apply(gradients: list[Gradients]) -> None:
            self.replicas.run(on_replica, self.replicas.joined(gradients))

        jit, on_tpu = bool(self.model.jit_compile), self.replicas.on_tpu
        try:
            if self.is_eager:
                self._undo = _refuse_torn
                return apply(gradients)
            if self._update is None:
                self._update = tf.function(
                    apply, reduce_retracing=True, jit_compile=jit, autograph=False
                )
            concrete = self._update.get_concrete_function(gradients)
            if self._updated[0] is not concrete:
                self._updated = concrete, [] if on_tpu else writes_of(concrete)
            variables = state_of(self.model, True) if on_tpu else self._updated[1]
            self._protected("update", variables, jit or on_tpu, lambda: self._update(gradients))
        except Exception as error:
            if not self.attempts.oom_resource(error):
                raise
            self.undo_attempt()
            raise Refusal(UPDATE_DOES_NOT_FIT) from None

    def to_numpy(self, tensor: Array) -> np.ndarray:
        if isinstance(tensor, (tf.IndexedSlices, tf.distribute.DistributedValues)):
            tensor = tf.convert_to_tensor(tensor)
        return super().to_numpy(tensor)


def _compiled_step(function: Function) -> TracedFunction:
    """Find the step's `tf.function`, which Keras holds only in a closure."""
    step = inspect.getclosurevars(function).nonlocals["one_step_on_data"]
    return inspect.unwrap(step, stop=lambda inner: hasattr(inner, "get_concrete_function"))


def _fetches_inside_graph(function: Function) -> bool:
    """Tell whether the step is traced for the iterator's shapes, as in Keras 3.13."""
    return "get_next_as_optional" not in function.__code__.co_names


def _refuse_torn() -> None:
    raise WeightsLost(f"{UPDATE_DOES_NOT_FIT} {TORN_WEIGHTS}")
