"""Keras's own TensorFlow graph for a step, and what it may change.

TensorFlow reorders arithmetic by what surrounds it, so even a control dependency added to the
graph changes results in the last bit. The guard therefore only reads the graph, and protects the
variables from outside.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeAlias

import tensorflow as tf

from memguard_callbacks.adapters.keras.engine import StepKind
from memguard_callbacks.adapters.keras.tensorflow.replicas import Replicas, copies_of
from memguard_callbacks.adapters.keras.tensorflow.rollback import optimizer_variables, size_of
from memguard_callbacks.events import log_errors
from memguard_callbacks.graph_engine.tensorflow.program import READS, is_xla_call
from memguard_callbacks.graph_engine.tensorflow.stages import ConcreteFunction
from memguard_callbacks.sizes import MIB

if TYPE_CHECKING:
    import keras

# Copying more on every step would be a second copy of the model.
MOST_BYTES_HELD = 4 * MIB

TracedFunction: TypeAlias = tf.types.experimental.PolymorphicFunction
Reader: TypeAlias = Callable[[], list[tf.Tensor]]
"""Gives the values of some variables."""
_Effects: TypeAlias = tuple[list[tf.Variable], bool, Reader | None]


class GraphStep:
    """What the guard knows of one of Keras's step functions. It outlives a run.

    Attributes:
        compiled: Keras's `tf.function` for one step.
        traces_spec: Whether Keras traces it for the iterator's shapes, which may be open.
        written: Every variable that the step may change. A failure leaves some of them updated.
        uses_xla: Whether a failure frees the buffers of `written`.
        read_written: Gives their values, if they are few enough to hold during every step.
        needs: The bytes of its peak, its largest tensor and its largest patches, by shapes.
        compiled_for: The graphs, or with XLA the shapes, that it has been called for.
    """

    def __init__(
        self, model: "keras.Model", kind: StepKind, compiled: TracedFunction, traces_spec: bool
    ) -> None:
        self.written: list[tf.Variable] = []
        self.uses_xla = False
        self.read_written: Reader | None = None
        self.needs: dict[Hashable, tuple[float, int, int]] = {}
        self.compiled_for: set[Hashable] = set()
        self.loop: TracedFunction | None = None
        """What `FusedSteps` has made of it."""
        self._model = model
        self._kind = kind
        self.compiled, self.traces_spec = compiled, traces_spec
        self._inspected: dict[tf.Graph, _Effects] = {}

    def inspect(self, concrete: ConcreteFunction) -> None:
        """Set the attributes for this graph. Batches of several shapes may switch graphs often."""
        if concrete.graph not in self._inspected:
            self._inspected[concrete.graph] = self._effects_of(concrete)
        self.concrete = concrete
        self.written, self.uses_xla, self.read_written = self._inspected[concrete.graph]

    def _effects_of(self, concrete: ConcreteFunction) -> _Effects:
        training = self._kind == "train"
        if Replicas(self._model).on_tpu:
            return state_of(self._model, training), True, None
        # In this order, `_reader` needs one operation for each device.
        written = sorted(writes_of(concrete), key=_device_of)
        operations = concrete.graph.get_operations()
        uses_xla = bool(self._model.jit_compile) or any(map(is_xla_call, operations))
        is_small = size_of(written) <= MOST_BYTES_HELD and not (training and uses_xla)
        return written, uses_xla, _reader(written) if is_small else None


def _reader(variables: list[tf.Variable]) -> Reader:
    """Return a reader that copies nothing: TensorFlow copies a held buffer before it writes."""
    with log_errors("reading variables together"):
        reads = [_joint_read(list(own)) for _, own in itertools.groupby(variables, _device_of)]
        if len(reads) == 1:
            return reads[0]
        return lambda: [value for read in reads for value in read()]
    return lambda: [variable.read_value() for variable in variables]


def _joint_read(variables: list[tf.Variable]) -> Reader:
    """Return a reader of all the variables in one private op: public ways slow tiny steps 40%."""
    from tensorflow.python.eager import context, execute

    count, handles = len(variables), [variable.handle for variable in variables]
    attributes = "N", count, "dtypes", [variable.dtype.as_datatype_enum for variable in variables]

    def read() -> list[tf.Tensor]:
        return execute.execute(b"_ReadVariablesOp", count, handles, attributes, context.context())

    read()  # If it can't work, it fails here and not in a step.
    return read


def _device_of(variable: tf.Variable) -> str:
    return variable.device


def state_of(model: "keras.Model", training: bool) -> list[tf.Variable]:
    """List the variables that a step may change, for a TPU, whose graph doesn't show them."""
    variables = [*model.variables, *(v for metric in model.metrics for v in metric.variables)]
    if training:
        variables += optimizer_variables(model)
    else:
        weights = set(map(id, model.weights))
        variables = [variable for variable in variables if id(variable) not in weights]
    return [copy for v in {id(v): v for v in variables}.values() for copy in copies_of(v)]


def writes_of(concrete: ConcreteFunction) -> list[tf.Variable]:
    """List the variables that a traced function may change."""
    handles = {id(outer): inner for outer, inner in concrete.graph.captures}
    variables = {id(c): c for variable in concrete.variables for c in copies_of(variable)}
    return [
        variable
        for variable in variables.values()
        if id(variable.handle) in handles and _is_written(handles[id(variable.handle)])
    ]


def _is_written(handle: tf.Tensor) -> bool:
    return any(op.type not in READS and not _only_reads(op, handle) for op in handle.consumers())


def _only_reads(call: tf.Operation, handle: tf.Tensor) -> bool:
    """Tell whether a loop, condition or nested function lists the variable as left alone."""
    read_only = call.node_def.attr.get("_read_only_resource_inputs")
    positions = {index for index, tensor in enumerate(call.inputs) if tensor is handle}
    return read_only is not None and positions <= set(read_only.list.i)
