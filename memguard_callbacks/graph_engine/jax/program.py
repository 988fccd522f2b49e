"""Reads a jaxpr into a `Program`."""

import functools
import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from memguard_callbacks.aliases import Array
from memguard_callbacks.graph_engine import batching
from memguard_callbacks.graph_engine.jax import batching_rules, rng
from memguard_callbacks.graph_engine.program import (
    SUMMED,
    Axis,
    BatchingRule,
    Call,
    Chunk,
    Node,
    Operation,
    Program,
    Value,
    patch_bytes,
)

AbstractValue: TypeAlias = "jax.core.AbstractValue"
Jaxpr: TypeAlias = "core.Jaxpr | core.ClosedJaxpr"

# Once a step is differentiated, these only group operations.
_CALLS = batching.names("jit pjit closed_call custom_jvp_call custom_vjp_call checkpoint remat2")


def program_of(jaxpr: Jaxpr) -> Program:
    reader = _Reader([_value(v.aval) for v in _opened(jaxpr).invars])
    reader.program.outputs = reader.read(jaxpr, reader.program.inputs)
    return reader.program


def copied(program: Program, value: Value) -> Value:
    """Append a node that copies `value` into a buffer of its own, and return the copy."""
    copy = _value(value.kind)
    program.nodes.append(Node(Call(functools.partial(jnp.array, copy=True)), [value], [copy]))
    return copy


def _opened(jaxpr: Jaxpr) -> core.Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _value(aval: AbstractValue) -> Value:
    if not isinstance(aval, jax.core.ShapedArray):
        return Value(None, 0, aval, can_join=False)
    return Value(tuple(aval.shape), math.prod(aval.shape) * aval.dtype.itemsize, aval)


class _Reader:
    def __init__(self, inputs: list[Value]) -> None:
        self.program = Program(inputs)
        self._last_effect: list[Value] = []

    def read(self, closed: Jaxpr, inputs: list[Value]) -> list[Value]:
        jaxpr = _opened(closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            known[variable] = self._constant(array, variable.aval)

        def get(atom: core.Literal | core.Var) -> Value:
            if isinstance(atom, core.Literal):
                return self._constant(atom.val, atom.aval)
            return known[atom]

        for equation in jaxpr.eqns:
            outputs = self._equation(equation, list(map(get, equation.invars)))
            known.update(zip(equation.outvars, outputs, strict=True))
        return list(map(get, jaxpr.outvars))

    def _constant(self, array: Array, aval: AbstractValue) -> Value:
        self.program.add(Node(Call(lambda: array), [], [value := _value(aval)]))
        return value

    def _equation(self, equation: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        name, given, nodes = equation.primitive.name, equation.params, self.program.nodes
        if name in _CALLS:
            first = len(nodes)
            outputs = self.read(given.get("jaxpr") or given["call_jaxpr"], inputs)
            if given.get("differentiated") and nodes[first:]:  # The user's own checkpoint.
                nodes[first].starts_stage = True
            return outputs
        if name == "stop_gradient":
            return inputs
        outputs = [_value(variable.aval) for variable in equation.outvars]
        node = Node(_operation(equation), inputs, list(outputs))
        if equation.effects:  # Callbacks keep their order.
            node.inputs, self._last_effect = [*inputs, *self._last_effect], [Value(None, 0, None)]
            node.outputs += self._last_effect
        self.program.add(node)
        return outputs


def _operation(equation: core.JaxprEqn) -> Operation:
    name = equation.primitive.name
    if name == "random_bits" and rng.can_be_drawn_in_parts(equation):
        return _SameDraw(equation)
    return (_Scan if name == "scan" else _Primitive)(equation)


class _Primitive(Operation):
    def __init__(self, equation: core.JaxprEqn) -> None:
        self._equation = equation
        self._name = name = equation.primitive.name
        self.scope = str(equation.source_info.name_stack)
        self.is_pure = not equation.effects
        self.linear_in = batching_rules.linear_in(equation)
        self.fusion = batching_rules.fusion(name)
        if name == "conv_general_dilated" and _is_cpu():
            kernel, result = equation.invars[1].aval, _value(equation.outvars[0].aval)
            features = kernel.shape[equation.params["dimension_numbers"][1][0]]
            self.patches = result.size * kernel.size // features**2
        if (groups := equation.params.get("batch_group_count", 1)) > 1 and _is_cpu():
            # For a depthwise kernel's gradient, XLA makes the dense kernel's, and a copy.
            self.workspace = 2 * groups * _value(equation.outvars[0].aval).size

    def apply(self, inputs: list[Array], rule: BatchingRule | None, chunk: Chunk) -> list[Array]:
        equation = self._equation
        inputs, given = inputs[: len(equation.invars)], dict(equation.params)
        if rule:
            shape = chunk.shape(equation.outvars[0].aval.shape, rule.outputs[0])
            if self._name in batching_rules.SHAPE_PARAMETERS:
                given[batching_rules.SHAPE_PARAMETERS[self._name]] = shape
            if self._name == "slice":
                given["limit_indices"] = chunk.shape(given["limit_indices"], rule.inputs[0])
            if self._name == "gather" and rule.inputs[1] is None:
                given["slice_sizes"] = chunk.shape(given["slice_sizes"], rule.inputs[0])
        with equation.ctx.manager:
            outputs = equation.primitive.bind(*inputs, **given)
        outputs = list(outputs) if equation.primitive.multiple_results else [outputs]
        return outputs + [None] * (not self.is_pure)

    def batching_rule(self, port: int, axis: int, count: int) -> BatchingRule | None:
        inputs, outputs = (
            [tuple(getattr(v.aval, "shape", ())) for v in own]
            for own in (self._equation.invars, self._equation.outvars)
        )
        choices = batching_rules.axes_of(self._name, self._equation.params, inputs, outputs)
        return batching.pick(choices, len(inputs), len(outputs), port, axis)

    def scratch(self, share: float) -> float:
        return self._scratch + super().scratch(share)

    @functools.cached_property
    def _scratch(self) -> float:
        given = self._equation.params
        if self._name == "conv_general_dilated":
            return _convolution_scratch(self._equation)
        bodies = [
            *given.get("branches", ()),
            *(given[key] for key in ("body_jaxpr", "jaxpr") if key in given),
        ]
        return max((program_of(body).peak() for body in bodies), default=0)


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _convolution_scratch(equation: core.JaxprEqn) -> int:
    """Estimate the copies that a convolution makes. The CPU's kernels make far more."""
    images, kernel, result = (_value(v.aval) for v in (*equation.invars, *equation.outvars))
    given, copy = equation.params, max(images.size, kernel.size)
    if not _is_cpu():
        return copy
    window = [(kernel.shape or ())[axis] for axis in given["dimension_numbers"][1][2:]]
    patches = patch_bytes(result.size, window, given["lhs_dilation"])
    return max(2 * copy, patches)


class _SameDraw(_Primitive):
    """Random bits, of which each chunk makes its own part."""

    def batching_rule(self, port: int, axis: int, count: int) -> BatchingRule | None:
        return BatchingRule((None,), (axis,)) if port else None

    def apply(self, inputs: list[Array], rule: BatchingRule | None, chunk: Chunk) -> list[Array]:
        if rule is None or (axis := rule.outputs[0]) is None:
            return super().apply(inputs, None, chunk)
        shape, dtype = self._equation.params["shape"], self._equation.outvars[0].aval.dtype
        rows = jnp.arange(shape[axis], dtype="uint32")
        rows = chunk.take(rows, _value(jax.typeof(rows)), 0)
        return [rng.part_of_draw(inputs[0], shape, dtype, axis, rows)]


class _Scan(_Primitive):
    """A `lax.scan`. It takes constants, carried values and stacked ones, and gives the last two."""

    @functools.cached_property
    def _body(self) -> Program:
        return program_of(self._equation.params["jaxpr"])

    def batching_rule(self, port: int, axis: int, count: int) -> BatchingRule | None:
        given, body = self._equation.params, self._body
        constants, carried = given["num_consts"], given["num_carry"]
        is_stacked = [at >= constants + carried for at in range(len(body.inputs))]
        is_stacked += [at >= carried for at in range(len(body.outputs))]
        if axis < is_stacked[port]:
            return None
        pairs = list(zip(body.inputs[constants : constants + carried], body.outputs, strict=False))
        seed = [*body.inputs, *body.outputs][port]
        chunk = batching.body_for_chunk(body, {seed: axis - is_stacked[port]}, count, pairs)
        if chunk is None:
            return None
        axes = tuple(map(_stacked, (v.axis for v in chunk.inputs + chunk.outputs), is_stacked))
        inputs = len(body.inputs)
        return BatchingRule(axes[:inputs], axes[inputs:], chunk) if axes[port] == axis else None

    def apply(self, inputs: list[Array], rule: BatchingRule | None, chunk: Chunk) -> list[Array]:
        if rule is None or (body := rule.body) is None:
            return super().apply(inputs, None, chunk)
        given = self._equation.params
        constants, carried = given["num_consts"], given["num_carry"]

        def turn(carry: list[Array], stacked: list[Array]) -> tuple[list[Array], list[Array]]:
            outputs = body.evaluate([*inputs[:constants], *carry, *stacked], chunk)
            return outputs[:carried], outputs[carried:]

        first, stacked = inputs[constants : constants + carried], inputs[constants + carried :]
        options = {key: given[key] for key in ("length", "reverse", "unroll")}
        last, results = jax.lax.scan(turn, first, stacked, **options)
        return [*last, *results]

    def inner_work(self) -> float:
        return self._equation.params["length"] * self._body.work()


def _stacked(axis: Axis, is_stacked: bool) -> Axis:
    return axis if axis is None or axis == SUMMED else axis + is_stacked
