"""Compiles and runs the stages of a TensorFlow step."""

import functools
import math
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

import tensorflow as tf
from tensorflow.python.eager.cancellation import CancellationManager

from memguard_callbacks.aliases import Array, Batch, Output
from memguard_callbacks.frameworks.tensorflow import idle_host_pool
from memguard_callbacks.graph_engine.program import Node, Program, Shape
from memguard_callbacks.graph_engine.stages import Compiled, Schedule, Stage, TracedStep
from memguard_callbacks.graph_engine.tensorflow.program import (
    TensorFlowChunk,
    is_on_cpu,
    program_of,
)
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.sizes import MIB

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction

_CUSHION_PART, _MOST_CUSHION = 8 * MIB, 128 * MIB


class TracedTensorFlowStep(TracedStep):
    """A function's graph, for one shape of its argument.

    Args:
        weights: The shapes of the model's weights.
        written: The variables that it may change.
        uses_xla: Whether to compile the stages with XLA.
        shards: How many replicas have their own rows in the graph.
    """

    def __init__(
        self,
        concrete: ConcreteFunction,
        argument: Batch,
        weights: Sequence[Shape],
        written: list[tf.Variable],
        uses_xla: bool,
        shards: int = 1,
    ) -> None:
        self.concrete, self.written, self.shards = concrete, written, shards
        self.compiler_bytes = (96 if uses_xla else 24) << 10
        self._uses_xla = uses_xla
        self._cushion: list[mmap.mmap] = []
        self.on_cpu = is_on_cpu()
        program = program_for(concrete, argument)
        given = len(program.inputs) - len(concrete.captured_inputs)
        self._handles = dict(zip(program.inputs[given:], concrete.captured_inputs, strict=True))
        super().__init__(program, program.inputs[:given], weights)
        self.has_reached_update = False

    def run(self, schedule: Schedule, argument: Batch) -> Output:
        try:
            self._cushion = [] if schedule.runs else _cushion(self.limit)
            self.has_reached_update = False
            outputs = schedule(_flat_inputs(self.concrete, argument))
            return self.concrete.function_type.pack_output(outputs)
        finally:
            self._cushion = []

    def written_early(self, schedule: Schedule) -> list[tf.Variable]:
        """List the variables that a plan may change before its last stage."""
        program = schedule.plan.program
        return self._written_by(program.nodes[: [*program.stages()][-1].start])

    def _written_by(self, nodes: Sequence[Node]) -> list[tf.Variable]:
        handles = {id(self._handles.get(v)) for node in nodes for v in node.operation.writes}
        return [variable for variable in self.written if id(variable.handle) in handles]

    def compile(self, stage: Stage, arrays: list[Array]) -> tuple[Compiled, float]:
        program, size = stage.program, TensorFlowChunk(0, stage.rows, stage.of)
        # XLA frees the variables that it updates if it fails, and takes no list from outside.
        uses_xla = self._uses_xla and not stage.is_last
        uses_xla &= all(
            v.can_join or v.kind == tf.resource for v in program.inputs + program.outputs
        )

        def function(start: tf.Tensor, *arrays: tf.Tensor) -> list[tf.Tensor]:
            return program.evaluate(arrays, TensorFlowChunk(start, stage.rows, stage.of, uses_xla))

        specs = [
            tf.TensorSpec(None if v.shape is None else size.shape(v.shape, v.axis), v.kind)
            for v in program.inputs
        ]
        traced = tf.function(function, autograph=False, jit_compile=uses_xla)
        concrete = traced.get_concrete_function(tf.TensorSpec((), tf.int32), *specs)
        lent = self._written_by(program.nodes) if uses_xla else []
        is_last = stage.is_last

        def run(start: int, arrays: list[tf.Tensor]) -> list[tf.Tensor]:
            self.has_reached_update = is_last
            while self._cushion and self.limit.headroom() < _CUSHION_PART:
                self._cushion.pop().close()
            # XLA isn't lent a buffer that someone holds.
            pins = list(map(pin, lent))  # noqa: F841
            return list(concrete(tf.constant(start), *arrays))

        # The update works in place.
        return run, 0 if is_last else program.peak(stage.rows / stage.of)

    def idle_bytes(self) -> int:
        return idle_host_pool()

    def add(self, totals: list[Array] | None, parts: list[Array], is_last: bool) -> list[Array]:
        sums = []
        for part in parts:  # One by one, so that the old sums are freed as it goes.
            with tf.device(part.device):
                is_narrow = part.dtype in (tf.float16, tf.bfloat16)
                total = tf.cast(part, tf.float32) if is_narrow else part
                total = tf.raw_ops.AddV2(x=totals.pop(0), y=total) if totals else total
                sums.append(tf.cast(total, part.dtype) if is_last else total)
        return sums

    def join(self, parts: list[Array], axis: int) -> Array:
        with tf.device(parts[0].device):
            return tf.concat(parts, axis)


def program_for(concrete: ConcreteFunction, argument: Batch) -> Program:
    """Read a function's graph for the shapes of this argument."""
    given = _flat_inputs(concrete, argument)[: len(concrete.inputs) - len(concrete.captured_inputs)]
    must_compile = concrete.function_def.attr.get("_XlaMustCompile")
    shapes = [None if x.dtype in (tf.variant, tf.resource) else tuple(x.shape) for x in given]
    return program_of(concrete.graph, shapes, must_compile is not None and must_compile.b)


def _flat_inputs(concrete: ConcreteFunction, argument: Batch) -> list[tf.Tensor]:
    signature = concrete.function_type
    return [*signature.unpack_inputs(signature.bind(argument)), *concrete.captured_inputs]


def instantiate(concrete: ConcreteFunction, *arguments: Batch) -> None:
    """Have TensorFlow optimise a function and make its kernels, by a call that is cancelled."""
    if _cancelled_calls_do_nothing():
        _call_cancelled(concrete, *arguments)


@functools.cache
def _cancelled_calls_do_nothing() -> bool:
    calls = tf.Variable(0.0)
    _call_cancelled(tf.function(lambda: calls.assign_add(1)).get_concrete_function())
    return not calls.numpy()


def _call_cancelled(concrete: ConcreteFunction, *arguments: Batch) -> None:
    manager = CancellationManager()
    manager.start_cancel()
    with suppress(tf.errors.CancelledError):
        manager.get_cancelable_function(concrete)(*arguments)


def allocate(size: int) -> None:
    tf.raw_ops.Empty(shape=[size // MIB + 1, MIB // 4], dtype=tf.float32)


def pin(variable: tf.Variable) -> tf.Tensor:
    """Return a tensor that shares the variable's buffer."""
    # A variable that has been gathered from is otherwise copied when it is read.
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _cushion(limit: HostLimit) -> list[mmap.mmap]:
    """Map memory to release later, so that oneDNN's pool can't take all that a ulimit leaves."""
    room = limit.hard_headroom()
    if room == math.inf or limit.is_set or os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0":
        return []
    parts = int(min(room / 5, _MOST_CUSHION)) // _CUSHION_PART
    return [mmap.mmap(-1, _CUSHION_PART, access=mmap.ACCESS_COPY) for _ in range(parts)]
