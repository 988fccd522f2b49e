"""Reads a TensorFlow graph into a `Program`."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from memguard_callbacks.aliases import Array
from memguard_callbacks.graph_engine import batching
from memguard_callbacks.graph_engine.program import (
    SUMMED,
    BatchingRule,
    Call,
    Chunk,
    Fusion,
    Node,
    Operation,
    Program,
    Shape,
    Value,
    patch_bytes,
)
from memguard_callbacks.graph_engine.tensorflow import batching_rules, rng
from memguard_callbacks.graph_engine.tensorflow.inference import (
    Facts,
    Inference,
    as_constant,
    copy_of,
    declared,
)
from memguard_callbacks.sizes import MIB

READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_MOST_PATCHES = 32 * MIB
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("then_branch", "else_branch")
_ALIASES = ("Identity", "IdentityN", "PreventGradient", "Snapshot", "StopGradient")


@dataclass(eq=False, slots=True)
class _Tensor(Value):
    facts: Facts = field(default_factory=Facts)


@dataclass(frozen=True)
class TensorFlowChunk(Chunk):
    """The rows for which a TensorFlow function is being traced.

    Attributes:
        in_xla: Whether XLA compiles that function.
        latest: The latest large operation in each graph and on each device.
    """

    in_xla: bool = False
    latest: dict[Hashable, tf.Operation] = field(default_factory=dict)

    def take(self, array: Array, value: Value, axis: int) -> Array:
        assert value.shape is not None
        start, shape = self.start * (value.shape[axis] // self.of), self.shape(value.shape, axis)
        with tf.device(array.device):
            if self.in_xla:  # It would compile a slice anew for each start.
                return tf.gather(array, start + tf.range(shape[axis]), axis=axis)
            return tf.slice(array, [start if at == axis else 0 for at in range(len(shape))], shape)

    def once(self, array: Array) -> Array:
        return tf.where(tf.equal(self.start, 0), array, tf.zeros_like(array))


def program_of(
    graph: tf.Graph, shapes: Sequence[Shape | None] = (), in_xla: bool = False
) -> Program:
    """Read a function's graph.

    Args:
        shapes: Those of its first inputs, which the graph may leave open.
        in_xla: Whether XLA compiles it.
    """
    inputs = [*map(Facts, shapes), *map(declared, graph.inputs[len(shapes) :])]
    return _program_of(graph, inputs, _Scope(Inference(), in_xla))


def is_on_cpu() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


def is_xla_call(op: tf.Operation) -> bool:
    must_compile = op.node_def.attr.get("_XlaMustCompile") if op.type in _CALLS else None
    return must_compile is not None and must_compile.b


@dataclass(frozen=True)
class _Scope:
    """What an operation inherits from the calls around it. `after` are the tokens they wait for."""

    inference: Inference
    in_xla: bool
    device: str = ""
    after: Sequence[Value] = ()


def _program_of(graph: tf.Graph, inputs: Sequence[Facts], scope: _Scope) -> Program:
    values = list(map(_value, graph.inputs, inputs))
    program = Program(list(values))
    program.outputs += _read(program, graph, values, _Scope(scope.inference, scope.in_xla))[0]
    return program


def _value(tensor: tf.Tensor, facts: Facts) -> _Tensor:
    if tensor.dtype in (tf.variant, tf.resource):
        return _Tensor(None, 0, tensor.dtype, can_join=False, facts=facts)
    facts = declared(tensor) if facts.shape is None else facts
    size = 0 if facts.shape is None else math.prod(facts.shape) * tensor.dtype.size
    return _Tensor(facts.shape, size, tensor.dtype, facts=facts)


def _facts(values: Sequence[Value]) -> list[Facts]:
    return [value.facts for value in values if isinstance(value, _Tensor)]


def _function(op: tf.Operation, attribute: str) -> tf.Graph:
    return op.graph._get_function(op.get_attr(attribute).name).graph


def _in_order(graph: tf.Graph) -> list[tf.Operation]:
    """Sort a graph's operations topologically: a differentiated loop has later-made inputs."""
    ordered: dict[tf.Operation, None] = {}
    todo = graph.get_operations()[::-1]
    while todo:
        needs = (*(tensor.op for tensor in todo[-1].inputs), *todo[-1].control_inputs)
        if missing := [op for op in needs if op not in ordered]:
            todo += missing
        else:
            ordered[todo.pop()] = None
    return list(ordered)


def _read(
    program: Program, graph: tf.Graph, inputs: list[_Tensor], scope: _Scope
) -> tuple[list[_Tensor], list[Value]]:
    """Add a graph's operations. Return its outputs, and tokens for all it changes or reads."""
    known = dict(zip(map(id, graph.inputs), inputs, strict=True))
    awaited = {before for op in graph.get_operations() for before in op.control_inputs}
    tokens: dict[tf.Operation, list[Value]] = {}
    effects = []
    for op in _in_order(graph):
        if op.outputs and id(op.outputs[0]) in known:
            continue
        given = [known[id(tensor)] for tensor in op.inputs]
        waits = [token for before in op.control_inputs for token in tokens.get(before, ())]
        outputs, tokens[op] = _add(program, op, given, waits, scope, op in awaited)
        effects += tokens[op] * op.op_def.is_stateful
        known.update(zip(map(id, op.outputs), outputs, strict=True))
    return [known[id(tensor)] for tensor in graph.outputs], list(dict.fromkeys(effects))


def _add(
    program: Program,
    op: tf.Operation,
    inputs: list[_Tensor],
    waits: list[Value],
    scope: _Scope,
    is_awaited: bool,
) -> tuple[list[_Tensor], list[Value]]:
    """Add one operation, after the tokens in `waits`. Return its outputs and its own tokens."""
    if op.type in _CALLS and len((called := _function(op, "f")).outputs) == len(op.outputs):
        in_xla, device = scope.in_xla or is_xla_call(op), op.device or scope.device
        inner = _Scope(scope.inference, in_xla, device, [*scope.after, *waits])
        outputs, effects = _read(program, called, inputs, inner)
        return outputs, effects + waits
    if op.type == "NoOp":
        return [], waits
    if op.type in _ALIASES:
        # A control dependency orders only what has an effect, and Python waits for all of that.
        for value, tensor in zip(inputs, op.outputs, strict=True):
            if value.shape is None and (better := _value(tensor, Facts())).shape is not None:
                value.shape, value.size, value.facts = better.shape, better.size, better.facts
        return inputs, waits
    operation = (_While if op.type in _LOOPS else _Operation)(op, inputs, scope)
    outputs = operation.outputs
    if op.type in ("Reshape", "Sum") and inputs[0].shape == outputs[0].shape is not None:
        return inputs[:1], waits  # A gradient has these wherever a size might have been 1.
    if op.type == "Const":
        program.add(Node(operation, [], [*outputs]))
        return outputs, waits
    if outputs and all(map(_is_known_index, outputs)):
        return [_folded(program, value) for value in outputs], waits
    token = [Value(None, 0, None)] if is_awaited or op.op_def.is_stateful else []
    needs = [*waits, *scope.after] if op.op_def.is_stateful else waits
    program.add(Node(operation, [*inputs, *dict.fromkeys(needs)], [*outputs, *token]))
    if op.type in _LOOPS:  # It hands on the variables that it was given.
        pairs = zip(inputs, outputs, strict=True)
        outputs = [given if made.kind == tf.resource else made for given, made in pairs]
    return [_folded(program, value) for value in outputs], token


def _folded(program: Program, value: _Tensor) -> _Tensor:
    """Replace a known size or axis by a constant, so that it needs no whole tensor."""
    if value.constant or not _is_known_index(value):
        return value
    constant = _Tensor(value.shape, 0, value.kind, facts=value.facts)
    program.add(Node(Call(functools.partial(as_constant, value.facts, value.kind)), [], [constant]))
    return constant


def _is_known_index(value: _Tensor) -> bool:
    return value.facts.numbers is not None and not value.kind.is_floating


class _Operation(Operation):
    """An operation of the graph.

    Attributes:
        needs_xla: XLA must run it, even in a stage that is otherwise compiled without.
        sizes_list: It reads only the size of a list.
    """

    def __init__(self, op: tf.Operation, inputs: list[_Tensor], scope: _Scope) -> None:
        self._op, self._inputs, self.scope = op, _facts(inputs), op.name
        self._device, self._in_xla = op.device or scope.device, scope.in_xla
        self._bodies: list[Program] = []
        self.outputs = list(map(_value, op.outputs, self._infer(scope)))
        self._shapes = [value.shape for value in self.outputs]
        self._size_outputs()
        self._is_large = any(value.size >= MIB for value in (*inputs, *self.outputs))
        inner = [node.operation for body in self._bodies for node in body.nodes]
        if self._bodies:
            self.is_pure = all(operation.is_pure for operation in inner)
        else:
            self.is_pure = op.type in READS or batching_rules.is_pure(op)
        self.has_rng_state = "Random" in op.type and not self.is_pure
        self.has_rng_state |= any(operation.has_rng_state for operation in inner)
        # From one seed, XLA draws other numbers. On a CPU, only XLA has grouped convolutions.
        self.needs_xla: bool = scope.in_xla and ("Random" in op.type or op.type.startswith("Conv"))
        self.needs_xla |= any(getattr(operation, "needs_xla", False) for operation in inner)
        if "Conv" in op.type and is_on_cpu():
            self._size_convolution()
        self.sizes_list = op.type in ("TensorListLength", "TensorListElementShape")
        self.spoils_inputs = op.type == "CudnnRNNBackpropV3"
        self.linear_in = batching_rules.linear_in(op)
        fusion = batching_rules.fusion(op.type)
        self.fusion = fusion if scope.in_xla or fusion is Fusion.VIEW else Fusion.NONE
        variables = frozenset(value for value in inputs if value.kind == tf.resource)
        self.reads = variables if self.is_pure else frozenset()
        self.writes = variables - self.reads

    def _infer(self, scope: _Scope) -> list[Facts]:
        op = self._op
        if not op.type.endswith("If"):
            return scope.inference.outputs_of(op, self._inputs)
        self._bodies = [_program_of(_function(op, x), self._inputs[1:], scope) for x in _BRANCHES]
        either = map(Facts.meet, *(_facts(body.outputs) for body in self._bodies))
        return [facts._replace(numbers=None) for facts in either]

    def _size_convolution(self) -> None:
        """Set what a convolution takes on the CPU beside its inputs and its output."""
        op, ports = self._op, [*map(_value, self._op.inputs, self._inputs), *self.outputs]
        if op.type.endswith("BackpropFilter") and self._in_xla:
            # For a grouped kernel's gradient, XLA makes the dense kernel's, and a copy.
            shape, kernel = self._inputs[0].shape or (1,), self._shapes[0] or (1, 1)
            groups = kernel[-2] if "Depthwise" in op.type else shape[-1] // kernel[-2]
            self.workspace = 2 * groups * self.outputs[0].size * (groups > 1)
        if op.type in ("Conv2D", "Conv3D") or (self._in_xla and "strides" in op.node_def.attr):
            images = ports[-1] if "BackpropInput" in op.type else ports[0]
            window = (ports[-1 if "BackpropFilter" in op.type else 1].shape or ())[:-2]
            self.patches = images.size * math.prod(window) // math.prod(op.get_attr("strides"))

    def _size_outputs(self) -> None:
        """Correct the byte sizes of outputs whose shapes misstate their memory."""
        if self._op.type == "ReadVariableOp":
            self.outputs[0].size = 0
        elif self._op.type == "CudnnRNNV3":
            for space in self.outputs[3:]:
                space.shape, space.can_join = None, False
            self.outputs[3].size = batching_rules.CUDNN_RESERVE * self.outputs[0].size

    def scratch(self, share: float) -> float:
        return self._scratch + super().scratch(share)

    @functools.cached_property
    def _scratch(self) -> float:
        op = self._op
        if "MatMul" in op.type or "Conv" in op.type:  # It may pack or transpose a copy.
            copy = max(value.size for value in map(_value, op.inputs, self._inputs))
            if "Conv" in op.type and not self._in_xla:
                return min(copy, _MOST_PATCHES)
            if "BackpropInput" in op.type and is_on_cpu():
                window = (self._inputs[1].shape or ())[:-2]
                copy = max(copy, patch_bytes(self.outputs[0].size, window, op.get_attr("strides")))
            return copy
        return max((body.peak() for body in self._bodies), default=0)

    def batching_rule(self, port: int, axis: int, count: int) -> BatchingRule | None:
        if self._op.type in rng.COUNTED_DRAWS and not self._numbers_per_count():
            return None
        choices = batching_rules.axes_of(self._op, self._inputs, self._shapes)
        return batching.pick(choices, len(self._inputs), len(self._shapes), port, axis)

    def _numbers_per_count(self) -> int | None:
        op, algorithm = self._op, self._inputs[3].numbers
        if algorithm is None or self._inputs[2].shape != (2,):
            return None
        return rng.numbers_per_count(op.type, op.outputs[0].dtype, algorithm[0], self._in_xla)

    def apply(self, inputs: list[Array], rule: BatchingRule | None, chunk: Chunk) -> list[Array]:
        assert isinstance(chunk, TensorFlowChunk)
        count = len(self._inputs)
        waits = [token for token in inputs[count:] if token is not None]
        # Left to itself, TensorFlow runs them side by side and in another order than was planned.
        queue = tf.compat.v1.get_default_graph(), self._device
        if (is_queued := self._is_large and not chunk.in_xla) and queue in chunk.latest:
            waits.append(chunk.latest[queue])
        with tf.control_dependencies(waits), tf.device(self._device):
            if rule or (self.needs_xla and not chunk.in_xla):
                outputs = self._rewritten(inputs[:count], rule, chunk)
                done = outputs[0].op
            else:
                outputs = (done := copy_of(self._op, inputs[:count])).outputs
        if is_queued:
            chunk.latest[queue] = done
        axes = rule.outputs if rule else [None] * len(outputs)
        for output, shape, axis in zip(outputs, self._shapes, axes, strict=False):
            if shape is not None:
                output.set_shape(chunk.shape(shape, axis))
        return [*outputs, done]

    def _rewritten(
        self, inputs: list[tf.Tensor], rule: BatchingRule | None, chunk: TensorFlowChunk
    ) -> list[tf.Tensor]:
        def run(*arrays: tf.Tensor) -> list[tf.Tensor]:
            return list(copy_of(self._op, arrays).outputs)

        if self.needs_xla and not chunk.in_xla:
            run = tf.function(run, jit_compile=True, autograph=False)
        if rule is None:
            return run(*inputs)
        name, axis, whole = self._op.type, rule.outputs[0], self._shapes[0] or ()
        shape = chunk.shape(whole, axis)
        if name in batching_rules.RESHAPES:
            return [tf.reshape(inputs[0], shape)]
        if name in rng.COUNTED_DRAWS:
            _, key, counter, algorithm = inputs

            def draw(size: Shape, counter: tf.Tensor) -> tf.Tensor:
                return run(tf.constant(size, inputs[0].dtype), key, counter, algorithm)[0]

            per_count, row = self._numbers_per_count() or 1, math.prod(whole) // chunk.of
            return [rng.part_of_draw(draw, counter, per_count, chunk.start, row, shape)]
        if (at := batching_rules.ELEMENT_SHAPE_INPUTS.get(name)) is not None:
            inputs[at] = _element_shape(self._inputs[at], inputs[at], rule, chunk)
        elif (at := batching_rules.SHAPE_INPUTS.get(name)) is not None:
            inputs[at] = tf.constant(shape, inputs[at].dtype)
        elif name == "Tile":
            pairs = zip(shape, inputs[0].shape, strict=True)
            inputs[1] = tf.constant([after // before for after, before in pairs], inputs[1].dtype)
        outputs = run(*inputs)
        if name == "Mean" and axis == SUMMED:
            return [outputs[0] * (chunk.rows / chunk.of)]
        return outputs


def _element_shape(known: Facts, given: tf.Tensor, rule: BatchingRule, chunk: Chunk) -> tf.Tensor:
    """Return a TensorList's element shape for a chunk. One read off a list is already cut."""
    if known.numbers is None or not known.shape:
        return given
    axis = max(axis for axis in rule.ports if axis is not None) - 1
    sizes = chunk.shape(list(map(int, known.numbers)), axis)
    return tf.constant([max(size, -1) for size in sizes], given.dtype)


class _While(_Operation):
    """A `tf.while_loop`, with an output for each input. Lists gather what backward will need."""

    def _infer(self, scope: _Scope) -> list[Facts]:
        """Infer the loop's outputs, weakening the inputs' facts until they hold in every turn."""
        assumed, carried = None, self._inputs
        while carried != assumed:
            body = _program_of(_function(self._op, "body"), assumed := carried, scope)
            carried = list(map(Facts.meet, assumed, _facts(body.outputs)))
        self._bodies = [body, _program_of(_function(self._op, "cond"), carried, scope)]
        return carried

    def _size_outputs(self) -> None:
        body = self._bodies[0]
        added = {n.outputs[0]: sum(v.size for v in n.inputs) for n in body.nodes if n.outputs}
        for value, in_body in zip(self.outputs, body.outputs, strict=True):
            if value.kind == tf.variant:
                value.size = self._turns() * added.get(in_body, 0)

    def _turns(self) -> int:
        most = self._inputs[1].numbers if len(self._inputs) > 1 else None
        return max(int(most[0]), 1) if most else 1

    def inner_work(self) -> float:
        return self._work

    @functools.cached_property
    def _work(self) -> float:
        return self._turns() * self._bodies[0].work()

    def batching_rule(self, port: int, axis: int, count: int) -> BatchingRule | None:
        body, condition = self._bodies
        pairs = list(zip(body.inputs, body.outputs, strict=True))
        seeds = {**self._unread_lists(count), body.inputs[port % len(pairs)]: axis}
        if (chunk := batching.body_for_chunk(body, seeds, count, pairs)) is None:
            return None
        axes = tuple(value.axis for value in chunk.inputs)
        asked = {*condition.outputs, *(v for node in condition.pruned().nodes for v in node.inputs)}
        cut = {value for value, at in zip(condition.inputs, axes, strict=True) if at is not None}
        fits = asked.isdisjoint(cut) and axes[port % len(pairs)] == axis
        return BatchingRule(axes, axes, chunk) if fits else None

    def _unread_lists(self, rows: int) -> dict[Value, int]:
        """Find the rows' axis in lists of which the body asks only the size, as under XLA.

        No operation leads to it, and the loop that has filled such a list has cut it.
        """
        body = self._bodies[0]
        readers = (n for n in body.nodes if not getattr(n.operation, "sizes_list", False))
        read = {value for node in readers for value in node.inputs}
        return {
            value: 1
            for value, given, made in zip(body.inputs, self._inputs, body.outputs, strict=True)
            if value is made and value not in read
            if given.item and (given.item.shape or ())[:1] == (rows,)
        }

    def _rewritten(
        self, inputs: list[tf.Tensor], rule: BatchingRule | None, chunk: TensorFlowChunk
    ) -> list[tf.Tensor]:
        body, condition = (rule and rule.body) or self._bodies[0], self._bodies[1].pruned()
        moving = [at for at, value in enumerate(body.inputs) if body.outputs[at] is not value]

        def with_fixed(arrays: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            moved = dict(zip(moving, arrays, strict=True))
            return [moved.get(at, array) for at, array in enumerate(inputs)]

        def turn(*arrays: tf.Tensor) -> list[tf.Tensor]:
            outputs = body.evaluate(with_fixed(arrays), chunk)
            return [outputs[at] for at in moving]

        last = tf.while_loop(
            lambda *arrays: condition.evaluate(with_fixed(arrays), chunk)[0],
            turn,
            [inputs[at] for at in moving],
            parallel_iterations=self._op.get_attr("parallel_iterations"),
        )
        return with_fixed(last)
