"""Running and undoing a step's graph, for Keras 3 and tf-keras."""

import abc
import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import tensorflow as tf

from memguard_callbacks.adapters.keras.engine import Engine, signature
from memguard_callbacks.adapters.keras.schedule.stages import Schedule
from memguard_callbacks.adapters.keras.schedule.traced import TracedStep
from memguard_callbacks.adapters.keras.step_kind import StepKind
from memguard_callbacks.adapters.keras.tensorflow.arrays import without_optionals
from memguard_callbacks.adapters.keras.tensorflow.graph_step import (
    MOST_BYTES_HELD,
    ConcreteFunction,
    GraphStep,
    Reader,
)
from memguard_callbacks.adapters.keras.tensorflow.replicas import Replicas
from memguard_callbacks.adapters.keras.tensorflow.rollback import (
    BatchSizes,
    VariableRollback,
    assign,
    size_of,
)
from memguard_callbacks.adapters.keras.tensorflow.traced import TracedTensorFlowStep, least_need
from memguard_callbacks.aliases import Batch, Output
from memguard_callbacks.events import contained
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.refusal import (
    TORN_WEIGHTS,
    Obstacle,
    Refusal,
    announce_no_retry,
    unsupported,
)

if TYPE_CHECKING:
    import keras

_UNTRACED = "whose graph it could not read"


class GraphEngine(Engine):
    """Attributes:
    graph: Of the latest attempt, if it could be read.
    source: The iterator that the batch at hand came from.
    """

    def __init__(
        self, model: "keras.Model", kind: StepKind, attempts: Attempts, arrays: Arrays
    ) -> None:
        super().__init__(model, kind, attempts, arrays)
        self.replicas = Replicas(model)
        self.graph: GraphStep | None = None
        self.source: Iterator[Batch] | None = None
        self._rollback = VariableRollback(
            model, attempts.limit, self.replicas.on_tpu, self.step_counter()
        )
        self._function: Function | None = None
        self._shapes: Hashable = None
        self._needs: dict[ConcreteFunction, tuple[int, int]] = {}
        self._undo: Callable[[], None] = _nothing_to_undo

    @abc.abstractmethod
    def find_graph(self, function: Function) -> GraphStep: ...

    @abc.abstractmethod
    def argument(self, batch: Batch) -> Batch:
        """What the graph takes."""

    def call(self, function: Function, batch: Batch) -> Output:
        return function(self.argument(batch))

    def attempt(self, function: Function, batch: Batch) -> Output:
        if function is not self._function:  # A callback may compile the model again.
            self._function, self._shapes = function, None
        shards = self.replicas.split(batch)
        if (shapes := signature(shards)) != self._shapes:
            self._undo = _refuse_building
            self.graph, self._shapes = self._traced_step(function, batch), shapes
        call = partial(self.call, function, batch)
        if (step := self.graph) is None:
            self._undo = _refuse_untraced
            return self.attempts.limited(call)
        if not step.uses_xla and (room := self._limit.headroom()) < math.inf:
            self.room_before, self._undo = room, _nothing_to_undo
            self._fail_early_if_hopeless(step, room)
        if step.read_written:
            outputs = self._holding(step.written, step.read_written, call)
        else:
            key = shapes if step.uses_xla else BatchSizes.of(shards)
            outputs = self._protected(key, step.written, step.uses_xla, call)
        self._needs[step.concrete] = 0, 0  # What it took may be in an allocator's pool by now.
        return outputs

    def _fail_early_if_hopeless(self, step: GraphStep, room: float) -> None:
        """Raise the allocator's own error for a step that would fill the host's limit bit by bit.

        That aborts the process if the last bit is a kernel's scratch space, and oneDNN's allocator
        never gives back what the step took.
        """
        if step.concrete not in self._needs:
            self._needs[step.concrete] = 0, 0
            with contained("estimating a step's memory"):
                if not tf.config.list_logical_devices("GPU"):
                    self._needs[step.concrete] = least_need(step.concrete)
        need, largest = self._needs[step.concrete]
        if largest < room < need:
            with self._limit:
                tf.raw_ops.Empty(shape=[need // 4], dtype=tf.float32)

    def _traced_step(self, function: Function, batch: Batch) -> GraphStep | None:
        """An error in tracing is the one that Keras would raise, so it is not contained."""
        if step := self._graph_step(function):
            spec = getattr(self.source, "element_spec", None)
            traced_for = without_optionals(spec) if step.traces_spec and spec else batch
            # This also builds the optimizer's and the metrics' variables.
            concrete = step.compiled.get_concrete_function(self.argument(traced_for))
            with contained("reading Keras's graph"):
                step.inspect(concrete)
                return step
        announce_no_retry(self.attempts.run, _UNTRACED)
        return None

    def _graph_step(self, function: Function) -> GraphStep | None:
        with contained("finding Keras's graph"):
            # Kept on Keras's function, so that it is inspected as seldom and dropped by `compile`.
            if not hasattr(function, "_memguard_step"):
                vars(function)["_memguard_step"] = self.find_graph(function)
        return getattr(function, "_memguard_step", None)

    def traced(self, function: Function, batch: Batch) -> TracedTensorFlowStep:
        if self.is_eager:
            raise Obstacle("the step runs eagerly. Compile without run_eagerly.")
        if self.replicas.on_tpu:
            raise Obstacle("a TPU's program can't be run in stages.")
        if (step := self._graph_step(function)) is None:
            raise Obstacle("the guard can't find the step's graph.")
        concrete = step.trace_for_shapes(self.argument(batch))
        weights = [tuple(weight.shape) for weight in self.model.weights]
        return TracedTensorFlowStep(
            concrete, weights, bool(self.model.jit_compile), self.replicas.count
        )

    def run_scheduled(self, traced: TracedStep, schedule: Schedule, batch: Batch) -> Output:
        assert isinstance(traced, TracedTensorFlowStep)
        written, step = traced.written, partial(traced.run, schedule, self.argument(batch))
        if size_of(written) <= MOST_BYTES_HELD:
            return self._holding(written, lambda: [v.read_value() for v in written], step)
        return self._protected(schedule, written, False, step)  # No stage lends XLA a variable.

    def without_risk(self, steps: Callable[[], Output]) -> Output:
        """Run several of Keras's steps, none of which can be retried."""
        assert self.graph
        outputs, error = self.attempts.attempt(
            self._protected, None, self.graph.written, self.graph.uses_xla, steps
        )

        def undo() -> None:
            try:
                self.undo_attempt()
            except Refusal as refusal:
                raise Refusal(f"{refusal} Its execution's earlier steps are lost too.") from None

        if error is not None:
            self.attempts.undo(error, undo)
        return outputs

    def _holding(
        self, variables: list[tf.Variable], read: Reader, step: Callable[[], Output]
    ) -> Output:
        self._undo = _nothing_to_undo
        values = read()
        self._undo = partial(_put_back, variables, values)
        with self._limit:
            outputs = step()
        self._undo = _nothing_to_undo
        return outputs

    @property
    def is_eager(self) -> bool:
        return self.model.run_eagerly or tf.config.functions_run_eagerly()

    def undo_attempt(self) -> None:
        undo, self._undo = self._undo, _nothing_to_undo
        undo()

    def _protected(
        self,
        shapes: Hashable,
        variables: list[tf.Variable],
        uses_xla: bool,
        step: Callable[[], Output],
    ) -> Output:
        self._undo = self._rollback.undo
        outputs = self._rollback.run(shapes, variables, uses_xla, step)
        self._undo = _nothing_to_undo
        return outputs


def _put_back(variables: list[tf.Variable], values: list[tf.Tensor]) -> None:
    assign([[variable] for variable in variables], values)


def _nothing_to_undo() -> None:
    pass


def _refuse_building() -> None:
    raise Refusal(
        "the model's or the optimizer's variables do not fit, so no batch size will. "
        "Try an optimizer with less state (SGD, Adafactor) or a smaller model."
    )


def _refuse_untraced() -> None:
    raise Refusal(f"{unsupported(_UNTRACED)} {TORN_WEIGHTS}")
