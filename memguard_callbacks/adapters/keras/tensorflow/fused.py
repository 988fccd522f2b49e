"""`steps_per_execution` above 1, where Keras's graph would take its batches out of reach.

The guard's own loop stands in for Keras's, around the same step. It stops at a batch that is larger
than any that has fitted, and hands that back to be run alone, where it can be retried.
"""

import functools
from collections.abc import Iterator

import tensorflow as tf

from memguard_callbacks.adapters.keras.tensorflow.arrays import without_optionals
from memguard_callbacks.adapters.keras.tensorflow.graph_mode import GraphEngine
from memguard_callbacks.adapters.keras.tensorflow.graph_step import TracedFunction
from memguard_callbacks.adapters.keras.tensorflow.replicas import Replicas
from memguard_callbacks.aliases import Batch, Nest, Output
from memguard_callbacks.events import log_errors
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.errors import Refusal
from memguard_callbacks.recovery.risk import Risk


class FusedSteps:
    """Runs together the steps of Keras's `function` whose batches are known to fit."""

    def __init__(self, engine: GraphEngine, function: Function) -> None:
        self.function = function
        self._engine = engine
        self._risk = Risk[None](engine.attempts.limit, backend="tensorflow")
        self._fitted: tf.Tensor | None = None
        """The sizes of a batch in each row."""
        self._outputs: Output = None

    @property
    def has_fitted(self) -> bool:
        return self._fitted is not None

    def forget_if_memory_has_shrunk(self) -> None:
        if self._risk.threatens(None):
            self._fitted = None
            self._risk.note_passed(None)

    def note_fitted(self, batch: Batch, outputs: Output) -> None:
        is_traced = self._engine.graph is not None and hasattr(self._engine.source, "element_spec")
        with log_errors("measuring a batch"):
            if is_traced:
                sizes = _sizes(self._engine.replicas, batch)[None]
                if self._fitted is not None:
                    others = self._fitted[tf.reduce_any(self._fitted > sizes, 1)]
                    sizes = tf.concat([others, sizes], 0)
                self._fitted, self._outputs = sizes, outputs

    def run(self, source: Iterator[Batch], most: int) -> tuple[int, Output, Batch | None]:
        """Run up to `most` steps. Return their number, the last outputs and any batch left over."""
        engine, graph = self._engine, self._engine.graph
        assert graph
        if is_new := graph.loop is None:
            loop = functools.partial(_loop, graph.compiled, engine.replicas)
            graph.loop = tf.function(loop, reduce_retracing=True, autograph=False)
        call = functools.partial(graph.loop, source, tf.constant(most), self._fitted, self._outputs)
        lifted = engine.attempts.limit.lifted()(call)  # Its first call traces and compiles.
        done, outputs, waiting = self._run_without_retry(lifted if is_new else call)
        engine.steps_done += (done := int(done))
        if done == most or not waiting.has_value():
            return done, outputs, None
        return done, outputs, without_optionals(waiting.get_value())

    def _run_without_retry(self, steps: Function) -> Nest:
        """Call the loop. An OOM in it is refused, since its batches are gone."""
        engine, graph = self._engine, self._engine.graph
        assert graph
        results, error = engine.attempts.attempt(
            engine.run_protected, None, graph.written, graph.uses_xla, steps
        )

        def undo() -> None:
            try:
                engine.undo_attempt()
            except Refusal as refusal:
                raise Refusal(f"{refusal} Its execution's earlier steps are lost too.") from None

        if error is not None:
            engine.attempts.undo(error, undo)
        return results


def _loop(
    step: TracedFunction,
    replicas: Replicas,
    source: tf.data.Iterator,
    most: tf.Tensor,
    fitted: tf.Tensor,
    outputs: Output,
) -> Nest:
    def has_fitted(waiting: tf.experimental.Optional) -> tf.Tensor:
        sizes = _sizes(replicas, without_optionals(waiting.get_value()))
        return tf.reduce_any(tf.reduce_all(sizes <= fitted, 1))

    def goes_on(done: tf.Tensor, _: Output, waiting: tf.experimental.Optional) -> tf.Tensor:
        has_batch = (done < most) & waiting.has_value()
        return tf.cond(has_batch, lambda: has_fitted(waiting), lambda: False)

    def turn(done: tf.Tensor, _: Output, waiting: tf.experimental.Optional) -> Nest:
        outputs = step(without_optionals(waiting.get_value()))
        return (
            done + 1,
            outputs,
            tf.cond(done + 1 < most, source.get_next_as_optional, lambda: waiting),
        )

    first = source.get_next_as_optional()
    any_shapes = tf.nest.map_structure(_with_any_shape, outputs)
    invariants = tf.TensorShape([]), any_shapes, tf.type_spec_from_value(first)
    return tf.while_loop(goes_on, turn, (0, outputs, first), invariants)


def _with_any_shape(output: Output) -> object:
    return (
        tf.TensorShape(None) if isinstance(output, tf.Tensor) else tf.type_spec_from_value(output)
    )


def _sizes(replicas: Replicas, batch: Batch) -> tf.Tensor:
    """Return a batch's sizes as one vector, whose length depends only on its structure."""
    sizes = []
    for leaf in tf.nest.flatten(replicas.split(batch)):
        if isinstance(leaf, tf.RaggedTensor):
            sizes.append(leaf.bounding_shape(out_type=tf.int64))
        for tensor in tf.nest.flatten(leaf, expand_composites=True) if leaf is not None else ():
            sizes.append(tf.shape(tensor, tf.int64))
            if tensor.dtype == tf.string:
                lengths = tf.cast(tf.strings.length(tensor), tf.int64)
                sizes.append(tf.stack([tf.reduce_max(lengths), tf.reduce_sum(lengths)]))
    return tf.concat(sizes, 0)
