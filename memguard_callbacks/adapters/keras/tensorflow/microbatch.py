"""A TensorFlow step on one microbatch, on every replica, with its update held back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from memguard_callbacks.adapters.keras.microbatching.engine import AnyMicrobatchEngine, Mode
from memguard_callbacks.adapters.keras.microbatching.loss_tracer import Facts, LossTracer, patched
from memguard_callbacks.adapters.keras.microbatching.terms import GRADIENT_WEIGHT
from memguard_callbacks.adapters.keras.tensorflow.graph_step import writes_of
from memguard_callbacks.adapters.keras.tensorflow.replicas import Replicas
from memguard_callbacks.aliases import Array, Batch, Nest, Output
from memguard_callbacks.graph_engine.tensorflow.stages import ConcreteFunction, pin
from memguard_callbacks.patching import Around, Function, patch

_DIVISIONS = [
    (tf.Tensor, "__truediv__"),
    *((tf, name) for name in ("divide", "truediv")),
    *((tf.math, name) for name in ("divide", "truediv", "divide_no_nan")),
]
_MEANS = [(tf, "reduce_mean"), (tf.math, "reduce_mean")]

# By the variable's position. Those without a gradient are left out, as a TPU can't return None.
Gradients = dict[int, tf.Tensor | tf.IndexedSlices]
# A term's value and count, by its slot.
Exported = dict[int, tuple[tf.Tensor, tf.Tensor]]


class MicrobatchFunction:
    """The step for a microbatch: from each replica's shard to its outputs and gradients."""

    def __init__(
        self, engine: AnyMicrobatchEngine, replicas: Replicas, mode: Mode, is_eager: bool
    ) -> None:
        self.facts = Facts()
        self._engine = engine
        self._replicas = replicas
        self._mode = mode
        self._inlines = True
        self._written: dict[ConcreteFunction, list[tf.Variable]] = {}
        self._function = None
        jit = bool(engine.model.jit_compile)
        self._is_static = jit or replicas.on_tpu  # XLA compiles for each shape anyway.
        if not is_eager:
            self._function = tf.function(
                self._step, reduce_retracing=not self._is_static, jit_compile=jit, autograph=False
            )

    def prepared(
        self, shards: list[Batch], term_weights: list[tf.Tensor]
    ) -> tuple[Function, list[tf.Variable]]:
        """Trace outside `host_limit`. Return the function, and the variables that it writes."""
        if self._function is None:
            return self._step, []
        if self._replicas.count > 1 and not self._is_static:
            # A trace costs time and memory for every replica, so one serves all sizes.
            shards = tf.nest.map_structure(_with_any_rows, shards)
        try:
            concrete = self._function.get_concrete_function(shards, term_weights)
        except tf.errors.OperatorNotAllowedInGraphError:  # A nested function needs AutoGraph.
            self._inlines = False
            concrete = self._function.get_concrete_function(shards, term_weights)
        if self._replicas.on_tpu:
            return concrete, []
        if concrete not in self._written:
            self._written[concrete] = writes_of(concrete)
        written = self._written[concrete]

        def pinned(*args: Any) -> Nest:
            # XLA isn't lent a buffer that someone holds, so a failure can't free it.
            pins = list(map(pin, written))  # noqa: F841
            return concrete(*args)

        return pinned if self._engine.model.jit_compile else concrete, written

    def _step(self, shards: list[Batch], term_weights: list[tf.Tensor]) -> list[Nest]:
        replicas = self._replicas
        with _nested_functions_inlined() if self._inlines else nullcontext():
            results = replicas.run(self._on_replica, *map(replicas.joined, (shards, term_weights)))
        return replicas.split(results)

    def _on_replica(
        self, patches: ExitStack, microbatch: Batch, term_weights: tf.Tensor
    ) -> tuple[Output, Gradients, Exported]:
        engine, model, tracing = self._engine, self._engine.model, _Tracing()
        may_be_empty = self._replicas.count > 1
        tracer = LossTracer(
            model, engine.terms, tracing, term_weights, self._mode.probe, may_be_empty
        )
        patches.enter_context(tracer.watching())
        if engine.skips_backward(self._mode):
            patches.enter_context(
                patch(tf.GradientTape, "gradient", _no_gradients, this_thread=True)
            )
        outputs = getattr(model, f"{engine.kind}_step")(microbatch)
        tracer.note_logs(outputs)
        self.facts = tracer.facts
        gradients, weight = tracer.gradients() if engine.kind == "train" else ([], 1.0)
        # One replica's microbatch may have no weight while another's has, and so a NaN gradient.
        counts = tf.not_equal(term_weights[GRADIENT_WEIGHT], 0) if may_be_empty else None
        weighted = {
            index: _times(gradient, weight, counts)
            for index, gradient in enumerate(gradients)
            if gradient is not None and self._mode.gradients
        }
        return outputs, weighted, tracing.exported


class _Tracing:
    def __init__(self) -> None:
        self.exported: Exported = {}
        self._graph = tf.compat.v1.get_default_graph()

    def intercepting(self, divide: Around, average: Around) -> AbstractContextManager[None]:
        divisions = [(*site, divide) for site in _DIVISIONS]
        return patched([*divisions, *((*site, average) for site in _MEANS)])

    def reachable(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph

    def export(self, slot: int, value: tf.Tensor, count: tf.Tensor) -> None:
        self.exported[slot] = value, count


def added(total: Gradients, gradients: Gradients) -> Gradients:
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
