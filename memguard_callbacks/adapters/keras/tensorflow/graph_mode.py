"""Runs and undoes a step's graph, for Keras 3 and tf-keras."""

import abc
import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from memguard_callbacks.adapters.keras.engine import Engine, KerasStep, StepKind, signature
from memguard_callbacks.adapters.keras.reschedule import Reschedule
from memguard_callbacks.adapters.keras.runner import INPUT_PIPELINE, Runner
from memguard_callbacks.adapters.keras.tensorflow.arrays import (
    TensorFlowArrays,
    is_dense,
    without_optionals,
)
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
    optimizer_variables,
    size_of,
)
from memguard_callbacks.aliases import Batch, Output
from memguard_callbacks.events import log_errors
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
from memguard_callbacks.recovery.ladder import OomHistory, Remedy
from memguard_callbacks.recovery.rollback import WeightsLost
from memguard_callbacks.run import Run

if TYPE_CHECKING:
    import keras

_UNTRACED = "whose graph it could not read"


class GraphEngine(Engine):
    """Runs one kind of step as a graph.

    Attributes:
        graph: Of the latest attempt, if it could be read.
        source: The iterator that the batch at hand came from.
        function: Keras's step function in the latest attempt.
        undo: Undoes what is running, should that fail, or raises `Refusal`.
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
        self.function: Function | None = None
        self._shapes: Hashable = None
        self._on_cpu = is_on_cpu()
        self._sizes: BatchSizes | None = None
        self._fitted: set[Hashable] = set()
        self._estimated = 1, math.inf
        """The `numel` and the need of the latest batch that was estimated."""
        self.undo: Callable[[], None] = _nothing_to_undo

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
        if function is not self.function:  # A callback may compile the model again.
            self.function, self._shapes = function, None
        shards = self.replicas.split(batch)
        if (shapes := signature(shards)) != self._shapes:
            self.undo = _refuse_building
            self.graph, self._shapes = self._traced_step(function, batch), shapes
            self._sizes = BatchSizes.of(shards) if is_dense(shards) else None
        call: Function = partial(self.call, function, batch)
        if (step := self.graph) is None:
            self.undo = _refuse_untraced
            return self.attempts.limited(call)
        key = shapes if step.uses_xla else self._sizes or BatchSizes.of(shards)
        if is_new := shapes not in self._fitted:
            call = self._prepared(step, batch, call)
        elif (self._on_cpu or not step.read_written) and self._rollback.is_routine(
            key, step.written, step.uses_xla
        ):
            self.undo = self._rollback.undo
            return call()
        if step.read_written and (not self._on_cpu or self._limit.headroom() < math.inf):
            outputs = self._holding(step.written, step.read_written, call)
        else:  # A call that compiles is not bound by `host_limit`, and so vouches for no other.
            key = (key, "compiling") if is_new and step.uses_xla and self._limit.is_set else key
            outputs = self.run_protected(key, step.written, step.uses_xla, call)
        if is_new:
            self._fitted.add(shapes)  # What it took may be in an allocator's pool by now.
        return outputs

    def _prepared(self, step: GraphStep, batch: Batch, call: Function) -> Function:
        """Return the call for a shape's first step, which compiles outside `host_limit`.

        Raises an OOM at once if the step can't fit. One that fills a limit bit by bit aborts the
        process if the last bit is a kernel's scratch space, and one that fills the machine gets it
        killed. XLA asks for all at once.
        """
        limit, self.undo = self._limit, _nothing_to_undo
        is_limited = limit.headroom() < math.inf
        if self._on_cpu and not (step.uses_xla and is_limited and not limit.is_set):
            with log_errors("estimating a step's memory"), limit.lifted():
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
        with log_errors("optimising a graph"), limit.lifted():
            instantiate(step.concrete, self.argument(batch))
        return call

    def _estimate(self, step: GraphStep, batch: Batch) -> None:
        numel, (known_numel, known_need) = numel_of(batch, self.arrays), self._estimated
        at_most = known_need * max(numel / known_numel, 1) ** 2  # As in attention.
        if self._shapes not in step.needs and at_most > self._limit.room():
            program = program_for(step.concrete, self.argument(batch)).pruned()
            sizes = (value.size for node in program.nodes for value in node.outputs)
            largest = 0 if step.uses_xla else max(sizes, default=0)
            step.needs[self._shapes] = program.peak(), largest, program.largest_patches()
        if self._shapes in step.needs:
            self._estimated = numel, step.needs[self._shapes][0]

    def _traced_step(self, function: Function, batch: Batch) -> GraphStep | None:
        """Trace the step as Keras would, and inspect its graph; None if that can't be read.

        An error in tracing is Keras's own, so it is raised.
        """
        if step := self._graph_step(function):
            spec = getattr(self.source, "element_spec", None)
            traced_for = without_optionals(spec) if step.traces_spec and spec else batch
            # This also builds the optimizer's and the metrics' variables.
            with self._limit.lifted(lambda: _optimizer_bytes(self.model)):
                concrete = step.compiled.get_concrete_function(self.argument(traced_for))
            with log_errors("reading Keras's graph"):
                step.inspect(concrete)
                return step
        announce_no_retry(self.attempts.run, _UNTRACED)
        return None

    def _graph_step(self, function: Function) -> GraphStep | None:
        with log_errors("finding Keras's graph"):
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
            return self.run_protected((schedule, schedule.runs > 0), written, False, step)
        except BaseException:
            if held is not None and not traced.has_reached_update:
                self.undo = partial(_put_back, early, held)
            raise

    def _holding(
        self, variables: list[tf.Variable], read: Reader, step: Callable[[], Output]
    ) -> Output:
        self.undo = _nothing_to_undo
        values = read()
        self.undo = partial(_put_back, variables, values)
        with self._limit:
            outputs = step()
        self.undo = _nothing_to_undo
        return outputs

    @property
    def is_eager(self) -> bool:
        return self.model.run_eagerly or tf.config.functions_run_eagerly()

    def undo_attempt(self) -> None:
        undo, self.undo = self.undo, _nothing_to_undo
        try:
            undo()
        except Exception as error:
            if isinstance(error, WeightsLost) or not isinstance(error, Refusal):
                self.attempts.run.has_torn_weights = True
            raise

    def run_protected(
        self,
        shapes: Hashable,
        variables: list[tf.Variable],
        uses_xla: bool,
        step: Callable[[], Output],
    ) -> Output:
        """Call `step` as `VariableRollback.run` does, and have `undo_attempt` go by that."""
        self.undo = self._rollback.undo
        outputs = self._rollback.run(shapes, variables, uses_xla, step)
        self.undo = _nothing_to_undo
        return outputs


class GraphRunner(Runner[GraphEngine]):
    """Fetches each step's batch itself, so that the batch outlives a failure."""

    damage = TORN_WEIGHTS

    def __init__(self, run: Run, model: "keras.Model") -> None:
        self._replicas = Replicas(model)
        self._spec_without_optionals: object = None
        super().__init__(run, model, TensorFlowArrays(self._replicas))

    def remedies(self, ooms: OomHistory, engine: GraphEngine) -> list[Remedy[KerasStep]]:
        return [Reschedule(ooms)]

    def obstacle(self) -> str | None:
        return self._replicas.obstacle()

    def oom_resource(self, error: BaseException) -> str | None:
        resource = super().oom_resource(error)
        if resource and is_on_cpu():
            return "host_memory"  # XLA calls the CPU a device.
        return resource

    def ends_epoch(self, error: BaseException) -> bool:
        return isinstance(error, (StopIteration, tf.errors.OutOfRangeError))

    def call(self, kind: StepKind, function: Function, *args: Any) -> Output:
        engine = self.engine(kind)
        (engine.source,) = args
        try:
            return self.execute(kind, function, *args)
        finally:
            engine.source = None

    def execute(self, kind: StepKind, function: Function, source: Iterator[Batch]) -> Output:
        """Run what one call of Keras's function would, on the next of `source`'s batches."""
        try:
            batch = self._next(source)
        except StopIteration:
            if kind != "train" or not self.fetches_inside_graph(function):
                raise
            # Such a graph counts an update before it fails, and so it must with the guard.
            return function(source)
        return self.step(kind, function, batch)

    def fetches_inside_graph(self, function: Function) -> bool:
        """Return whether Keras would find the end of the data within the step's graph."""
        return True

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


def _optimizer_bytes(model: "keras.Model") -> int:
    return size_of([copy for v in optimizer_variables(model) for copy in copies_of(v)])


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
