"""Runs and undoes a step's graph, for Keras 3 and tf-keras."""

import abc
import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import tensorflow as tf

from memguard_callbacks.adapters.keras.engine import Engine, signature
from memguard_callbacks.adapters.keras.optimizer_state import variables_of
from memguard_callbacks.adapters.keras.step_kind import StepKind
from memguard_callbacks.adapters.keras.tensorflow.arrays import is_dense, without_optionals
from memguard_callbacks.adapters.keras.tensorflow.graph_step import (
    MOST_BYTES_HELD,
    GraphStep,
    Reader,
)
from memguard_callbacks.adapters.keras.tensorflow.replicas import Replicas, copies_of
from memguard_callbacks.adapters.keras.tensorflow.rollback import (
    BatchSizes,
    VariableRollback,
    assign,
    size_of,
)
from memguard_callbacks.aliases import Batch, Output
from memguard_callbacks.events import contained
from memguard_callbacks.graph_engine.stages import SURELY_NEEDED, Schedule, TracedStep
from memguard_callbacks.graph_engine.tensorflow.program import is_on_cpu
from memguard_callbacks.graph_engine.tensorflow.stages import (
    TracedTensorFlowStep,
    allocate,
    instantiate,
    program_for,
)
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.arrays import Arrays, numel_of
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import (
    TORN_WEIGHTS,
    Obstacle,
    Refusal,
    announce_no_retry,
    unsupported,
)
from memguard_callbacks.recovery.rollback import WeightsLost

if TYPE_CHECKING:
    import keras

_UNTRACED = "whose graph it could not read"


class GraphEngine(Engine):
    """Runs one kind of step as a graph.

    Attributes:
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
        self._on_cpu = is_on_cpu()
        self._sizes: BatchSizes | None = None
        self._fitted: set[Hashable] = set()
        self._estimated = 1, math.inf
        """The load and the need of the latest batch that was estimated."""
        self._undo: Callable[[], None] = _nothing_to_undo

    @abc.abstractmethod
    def find_graph(self, function: Function) -> GraphStep:
        """Return the `tf.function` for one step, wrapped for inspection.

        Args:
            function: Keras's step function, which is it or holds it.
        """

    @abc.abstractmethod
    def argument(self, batch: Batch) -> Batch:
        """Wrap a batch in the form that the step's graph takes.

        Args:
            batch: The step's data, or its specs for tracing.
        """

    def call(self, function: Function, batch: Batch) -> Output:
        return function(self.argument(batch))

    def attempt(self, function: Function, batch: Batch) -> Output:
        if function is not self._function:  # A callback may compile the model again.
            self._function, self._shapes = function, None
        shards = self.replicas.split(batch)
        if (shapes := signature(shards)) != self._shapes:
            self._undo = _refuse_building
            self.graph, self._shapes = self._traced_step(function, batch), shapes
            self._sizes = BatchSizes.of(shards) if is_dense(shards) else None
        call: Function = partial(self.call, function, batch)
        if (step := self.graph) is None:
            self._undo = _refuse_untraced
            return self.attempts.limited(call)
        key = shapes if step.uses_xla else self._sizes or BatchSizes.of(shards)
        if is_new := shapes not in self._fitted:
            call = self._prepared(step, batch, call)
        elif (self._on_cpu or not step.read_written) and self._rollback.is_routine(
            key, step.written, step.uses_xla
        ):
            self._undo = self._rollback.undo
            return call()
        if step.read_written and (not self._on_cpu or self._limit.headroom() < math.inf):
            outputs = self._holding(step.written, step.read_written, call)
        else:  # A call that compiles is not bound by `host_limit`, and so vouches for no other.
            key = (key, "compiling") if is_new and step.uses_xla and self._limit.is_set else key
            outputs = self._protected(key, step.written, step.uses_xla, call)
        if is_new:
            self._fitted.add(shapes)  # What it took may be in an allocator's pool by now.
        return outputs

    def _prepared(self, step: GraphStep, batch: Batch, call: Function) -> Function:
        """Return the call for a shape's first step, which compiles outside `host_limit`.

        Raises an OOM at once if the step can't fit. One that fills a limit bit by bit aborts the
        process if the last bit is a kernel's scratch space, and one that fills the machine gets it
        killed. XLA asks for all at once.
        """
        limit, self._undo = self._limit, _nothing_to_undo
        is_limited = limit.headroom() < math.inf
        if self._on_cpu and not (step.uses_xla and is_limited and not limit.is_set):
            with contained("estimating a step's memory"), limit.lifted():
                self._estimate(step, batch)
            self.room_before = limit.room()
            peak, largest, patches = step.needs.get(self._shapes, (0, 0, 0))
            limit.unfilled = max(limit.unfilled, patches)
            # Doubt counts against a step where the guard's own limit, or any, would abort it.
            share = 0.9 if limit.is_set or (is_limited and patches) else SURELY_NEEDED
            limit.require(max(share * peak, largest), allocate)
        key = self._shapes if step.uses_xla else step.concrete
        if key in step.compiled_for or not limit.is_set:
            return call
        step.compiled_for.add(key)
        if step.uses_xla:  # It compiles only as it runs.
            return limit.lifted()(call)
        with contained("optimising a graph"), limit.lifted():
            instantiate(step.concrete, self.argument(batch))
        return call

    def _estimate(self, step: GraphStep, batch: Batch) -> None:
        load, (known_load, known_need) = numel_of(batch, self.arrays), self._estimated
        at_most = known_need * max(load / known_load, 1) ** 2  # As in attention.
        if self._shapes not in step.needs and at_most > self._limit.room():
            program = program_for(step.concrete, self.argument(batch)).pruned()
            sizes = (value.size for node in program.nodes for value in node.outputs)
            largest = 0 if step.uses_xla else max(sizes, default=0)
            step.needs[self._shapes] = program.peak(), largest, program.largest_patches()
        if self._shapes in step.needs:
            self._estimated = load, step.needs[self._shapes][0]

    def _traced_step(self, function: Function, batch: Batch) -> GraphStep | None:
        """Trace the step as Keras would, and inspect its graph; None if that can't be read.

        An error in tracing is Keras's own, so it is not contained.
        """
        if step := self._graph_step(function):
            spec = getattr(self.source, "element_spec", None)
            traced_for = without_optionals(spec) if step.traces_spec and spec else batch
            # This also builds the optimizer's and the metrics' variables.
            with self._limit.lifted(self._optimizer_bytes):
                concrete = step.compiled.get_concrete_function(self.argument(traced_for))
            with contained("reading Keras's graph"):
                step.inspect(concrete)
                return step
        announce_no_retry(self.attempts.run, _UNTRACED)
        return None

    def _optimizer_bytes(self) -> int:
        optimizer = getattr(self.model, "optimizer", None)
        variables = variables_of(optimizer) if optimizer else []
        return size_of([copy for variable in variables for copy in copies_of(variable)])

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
        if (step := self._traced_step(function, batch)) is None:
            raise Obstacle("the guard can't find the step's graph.")
        self._shapes = None  # The step now describes this batch's graph.
        return TracedTensorFlowStep(
            step.concrete,
            self.argument(batch),
            [tuple(weight.shape) for weight in self.model.weights],
            step.written,
            bool(self.model.jit_compile),
            self.replicas.count,
        )

    def run_scheduled(self, traced: TracedStep, schedule: Schedule, batch: Batch) -> Output:
        assert isinstance(traced, TracedTensorFlowStep)
        written, early = traced.written, traced.written_early(schedule)
        step = partial(traced.run, schedule, self.argument(batch))
        if size_of(written) <= MOST_BYTES_HELD:
            return self._holding(written, partial(_values_of, written), step)
        # It runs near the limit, so any call may fail. Up to the update, little needs undoing.
        held = _values_of(early) if size_of(early) <= MOST_BYTES_HELD else None
        try:  # No stage lends XLA a variable. The first call compiles, so the second may fail.
            return self._protected((schedule, schedule.runs > 0), written, False, step)
        except BaseException:
            if held is not None and not traced.has_reached_update:
                self._undo = partial(_put_back, early, held)
            raise

    def without_risk(self, steps: Callable[[], Output]) -> Output:
        """Run fused steps that are known to fit. An OOM in them is refused, not retried."""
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
        try:
            undo()
        except Exception as error:
            if isinstance(error, WeightsLost) or not isinstance(error, Refusal):
                self.attempts.run.has_torn_weights = True
            raise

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


def _values_of(variables: list[tf.Variable]) -> list[tf.Tensor]:
    return [variable.read_value() for variable in variables]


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
    raise WeightsLost(f"{unsupported(_UNTRACED)} {TORN_WEIGHTS}")
