"""Runs a TensorFlow step on microbatches, on every replica, and then makes its update."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from weakref import WeakSet

import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import reduce_per_replica

from memguard_callbacks.adapters.keras.microbatching.loss_tracer import Facts, LossTracer
from memguard_callbacks.adapters.keras.microbatching.microbatcher import (
    KerasMicrobatcher,
    MicrobatchRun,
    Mode,
)
from memguard_callbacks.adapters.keras.microbatching.terms import GRADIENT_WEIGHT, readings_of
from memguard_callbacks.adapters.keras.tensorflow.graph_mode import GraphEngine
from memguard_callbacks.adapters.keras.tensorflow.graph_step import (
    TracedFunction,
    state_of,
    writes_of,
)
from memguard_callbacks.adapters.keras.tensorflow.rollback import Snapshot
from memguard_callbacks.aliases import Array, Batch, Nest, Output
from memguard_callbacks.graph_engine.tensorflow.stages import ConcreteFunction, pin
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.recovery.errors import TORN_WEIGHTS, UPDATE_DOES_NOT_FIT
from memguard_callbacks.recovery.microbatching.batches import CuttableBatch, ShardedBatch
from memguard_callbacks.recovery.rollback import WeightsLost

# By the variable's position. Those without a gradient are left out, as a TPU can't return None.
Gradients = dict[int, tf.Tensor | tf.IndexedSlices]


class TensorFlowMicrobatcher(KerasMicrobatcher[GraphEngine, Snapshot]):
    def __init__(self, engine: GraphEngine) -> None:
        super().__init__(engine)
        self._replicas = engine.replicas
        self._snapshots: WeakSet[Snapshot] = WeakSet()
        self._facts: dict[Mode, Facts] = {}
        self._inlines = True

    def rows_of(self, batch: Batch) -> CuttableBatch:
        shards = self._replicas.split(batch)
        if len(shards) == 1:
            return super().rows_of(shards[0])
        return ShardedBatch(shards, self.engine.arrays, self.settings)

    def merge_shards(self, outputs: list[Output]) -> Output:
        return reduced(self.engine, self._replicas.joined(outputs))

    def to_numpy(self, tensor: Array) -> np.ndarray:
        if isinstance(tensor, (tf.IndexedSlices, tf.distribute.DistributedValues)):
            tensor = tf.convert_to_tensor(tensor)
        return super().to_numpy(tensor)

    def save(self) -> Snapshot:
        """Snapshot the variables that a step may write. `run_microbatch` adds a graph's own."""
        has_no_graph = self.engine.is_eager or self._replicas.on_tpu
        self._snapshots.add(saved := Snapshot(self.model if has_no_graph else None))
        return saved

    def restore(self, saved: Snapshot) -> None:
        saved.restore(self.model.metrics if self.engine.is_eager else ())

    def run_microbatch(
        self, shards: list[Batch], term_weights: Array, mode: Mode, total: list[Gradients] | None
    ) -> MicrobatchRun:
        """Run a microbatch. Each replica keeps its gradients: Keras clips before it adds them."""
        term_weights = list(map(tf.constant, term_weights))
        step: Function = partial(self._step, mode)
        written: list[tf.Variable] = []
        if not self.engine.is_eager:
            step = self._trace(mode, shards, term_weights)  # Outside `host_limit`.
            written = [] if self._replicas.on_tpu else self._writes_of(step)
        for saved in self._snapshots:
            saved.add(written)
        with self.engine.attempts.limit:
            # XLA isn't lent a buffer that someone holds, so a failure can't free it.
            pins = list(map(pin, written)) if self.model.jit_compile else []
            outputs, gradients, exported = zip(*step(shards, term_weights), strict=True)
            del pins
            sums = []
            for replica, own in enumerate(gradients if gradients[0] else ()):
                with self._replicas.device(replica):
                    sums.append(_added(total[replica] if total else {}, own))
        readings = list(map(readings_of, exported))
        return MicrobatchRun(list(outputs), sums or None, readings, self._facts[mode])

    def update(self, gradients: list[Gradients], facts: Facts) -> None:
        def on_replica(_: ExitStack, own: Gradients) -> None:
            facts.optimizer.apply(list(map(own.get, range(facts.gradient_count))), facts.variables)

        def apply(gradients: list[Gradients]) -> None:
            self._replicas.run(on_replica, self._replicas.joined(gradients))

        if self.engine.is_eager:
            self.engine.undo = refuse_torn
            return apply(gradients)
        jit, on_tpu = bool(self.model.jit_compile), self._replicas.on_tpu
        function = self._tf_function("update", apply, any_shapes=True)
        concrete = function.get_concrete_function(gradients)
        written = state_of(self.model, True) if on_tpu else self._writes_of(concrete)
        self.engine.run_protected("update", written, jit or on_tpu, lambda: function(gradients))

    def _tf_function(self, key: Hashable, python: Function, any_shapes: bool) -> TracedFunction:
        options = {"reduce_retracing": any_shapes, "jit_compile": bool(self.model.jit_compile)}
        return self.cached(key, lambda: tf.function(python, autograph=False, **options))

    def _writes_of(self, concrete: ConcreteFunction) -> list[tf.Variable]:
        return self.cached(concrete, lambda: writes_of(concrete))

    def _trace(
        self, mode: Mode, shards: list[Batch], term_weights: list[tf.Tensor]
    ) -> ConcreteFunction:
        any_shapes = not (self.model.jit_compile or self._replicas.on_tpu)  # XLA compiles for each.
        function = self._tf_function(mode, partial(self._step, mode), any_shapes)
        if self._replicas.count > 1 and any_shapes:
            # A trace costs time and memory for every replica, so one serves all sizes.
            shards = tf.nest.map_structure(_with_any_rows, shards)
        try:
            return function.get_concrete_function(shards, term_weights)
        except tf.errors.OperatorNotAllowedInGraphError:  # A nested function needs AutoGraph.
            self._inlines = False
            return function.get_concrete_function(shards, term_weights)

    def _step(self, mode: Mode, shards: list[Batch], term_weights: list[tf.Tensor]) -> list[Nest]:
        replicas, step = self._replicas, partial(self._on_replica, mode)
        with _nested_functions_inlined() if self._inlines else nullcontext():
            results = replicas.run(step, replicas.joined(shards), replicas.joined(term_weights))
        return replicas.split(results)

    def _on_replica(
        self, mode: Mode, patches: ExitStack, shard: Batch, term_weights: tf.Tensor
    ) -> tuple[Output, Gradients, Nest]:
        tracer = _TensorFlowTracer(self.model, self.terms, self.caveats, term_weights, mode.probe)
        tracer.graph = tf.compat.v1.get_default_graph()
        tracer.may_be_empty = self._replicas.count > 1
        patches.enter_context(tracer.watching())
        if self.skips_backward(mode):
            skipping = patch(tf.GradientTape, "gradient", _no_gradients, this_thread=True)
            patches.enter_context(skipping)
        outputs = getattr(self.model, f"{self.kind}_step")(shard)
        tracer.note_logs(outputs)
        self._facts[mode] = tracer.facts
        gradients, weight = tracer.gradients() if self.kind == "train" else ([], 1.0)
        # One replica's microbatch may have no weight while another's has, and so a NaN gradient.
        counts = tf.not_equal(term_weights[GRADIENT_WEIGHT], 0) if tracer.may_be_empty else None
        weighted = {
            index: _times(gradient, weight, counts)
            for index, gradient in enumerate(gradients)
            if gradient is not None and mode.gradients
        }
        return outputs, weighted, tracer.exported


class _TensorFlowTracer(LossTracer):
    divisions = (
        (tf.Tensor, "__truediv__"),
        *((tf, name) for name in ("divide", "truediv")),
        *((tf.math, name) for name in ("divide", "truediv", "divide_no_nan")),
    )
    means = ((tf, "reduce_mean"), (tf.math, "reduce_mean"))
    graph: tf.Graph
    """The step's own."""

    def is_reachable(self) -> bool:
        return tf.compat.v1.get_default_graph() is self.graph


def reduced(engine: GraphEngine, outputs: Output) -> Output:
    """Combine the replicas' outputs of a step as Keras does."""
    if not engine.replicas.is_distributed:
        return outputs
    reduction = "concat" if engine.kind == "predict" else "auto"
    return reduce_per_replica(outputs, engine.replicas.strategy, reduction)


def refuse_torn() -> None:
    """Stand in for the undoing of an eager update, which keeps no copy."""
    raise WeightsLost(f"{UPDATE_DOES_NOT_FIT} {TORN_WEIGHTS}")


def _added(total: Gradients, gradients: Gradients) -> Gradients:
    """Add gradients, emptying `total` on the way so that its tensors are freed one by one."""
    for index in list(total):
        old, new = total.pop(index), gradients.get(index)
        if new is not None and isinstance(new, tf.IndexedSlices):
            # Optimizers treat repeated rows differently from their sum, so they stay apart.
            values, indices = tf.concat([old.values, new.values], 0), [old.indices, new.indices]
            gradients[index] = tf.IndexedSlices(values, tf.concat(indices, 0), new.dense_shape)
        else:
            gradients[index] = old if new is None else old + new
    return gradients


def _with_any_rows(leaf: Array) -> object:
    if isinstance(leaf, tf.Tensor) and leaf.shape.rank:
        return tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype)
    return leaf


def _times(gradient: Array, weight: Array, counts: tf.Tensor) -> Array:
    if isinstance(gradient, tf.IndexedSlices):
        values = _times(gradient.values, weight, counts)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    weighted = gradient * tf.cast(weight, gradient.dtype)
    return weighted if counts is None else tf.where(counts, weighted, tf.zeros((), gradient.dtype))


def _no_gradients(
    _: object, tape: tf.GradientTape, target: Nest, sources: list[Nest]
) -> list[None]:
    return [None] * len(sources)


@contextmanager
def _nested_functions_inlined() -> Iterator[None]:
    """Inline a `train_step` under `@tf.function`, which would replay its old trace and update."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
