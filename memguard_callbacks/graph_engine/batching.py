"""Propagates the batch's axis through a program, and builds common batching rules.

Each rule is right for its operation on its own, whichever axis it is given. So a wrong guess about
where the rows are can only cost memory.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from memguard_callbacks.graph_engine.program import (
    SUMMED,
    Axis,
    BatchingRule,
    Call,
    Node,
    Program,
    Shape,
    Value,
)


@dataclass
class BatchAxes:
    """The axis on which values have their rows, and how nodes can run on some of them."""

    count: int
    axes: dict[Value, int]
    rules: dict[Node, BatchingRule] = field(default_factory=dict)

    def propagate(
        self, nodes: list[Node], carried: Sequence[tuple[Value, Value]] = ()
    ) -> "BatchAxes":
        """Find the axes and rules that follow from those known, forwards and backwards.

        Args:
            carried: Pairs of values that must have the same axis, as in the turns of a loop.
        """
        tried: set[tuple[Node, int]] = set()
        known = -1
        while self.count > 1 and known < (known := len(self.axes) + len(self.rules)):
            for node in (*nodes, *reversed(nodes)):
                if node.operation.is_pure and node not in self.rules:
                    self._find_rule(node, tried)
            for pair in carried:
                for value, other in (pair, pair[::-1]):
                    if value in self.axes:
                        self.axes.setdefault(other, self.axes[value])
        return self

    def _find_rule(self, node: Node, tried: set[tuple[Node, int]]) -> None:
        for port, value in enumerate(value for value in node.ports if value.kind is not None):
            if value not in self.axes or (node, port) in tried:
                continue
            tried.add((node, port))
            if rule := node.operation.batching_rule(port, self.axes[value], self.count):
                rule = replace(
                    rule,
                    inputs=_padded(rule.inputs, len(node.inputs)),
                    outputs=_padded(rule.outputs, len(node.outputs)),
                )
                pairs = zip(node.ports, rule.ports, strict=True)
                cut = [(v, axis) for v, axis in pairs if axis is not None and axis != SUMMED]
                if all(self._divides(*pair) for pair in cut):
                    self.rules[node] = rule
                    for linked, axis in cut:
                        self.axes.setdefault(linked, axis)
                    return

    def _divides(self, value: Value, axis: int) -> bool:
        if value.shape is None:
            return not value.can_join  # It is made from chunks, and used in them.
        return value.shape[axis] > 0 and value.shape[axis] % self.count == 0


def body_for_chunk(
    body: Program, seeds: dict[Value, int], rows: int, carried: Sequence[tuple[Value, Value]]
) -> Program | None:
    """Rewrite a repeated program, such as an RNN's cell, for a chunk. None if it mixes the rows.

    Args:
        seeds, rows: Values of `body` with the axis on which they have their rows, and how many.
        carried: The first outputs, each after the input that it becomes in the next turn. One may
            gather a sum over the rows, as a weight's gradient does.
    """
    found = BatchAxes(rows, seeds).propagate(body.nodes, carried)
    from_sums: set[Value] = set()
    for node in body.nodes:
        if rule := found.rules.get(node):
            from_sums.update(
                v for v, at in zip(node.outputs, rule.outputs, strict=True) if at == SUMMED
            )
        elif not from_sums.isdisjoint(node.inputs):
            from_sums.update(value for value in node.outputs if value.kind is not None)
    axes: dict[Value, Axis] = {**found.axes, **{a: SUMMED for a, b in carried if b in from_sums}}
    own = {value: replace(value, axis=axes.get(value)) for value in body.inputs}
    chunk = Program(list(own.values()))
    for node in body.nodes:
        inputs, rule = [own.get(v, v) for v in node.inputs], found.rules.get(node)
        if (outputs := _outputs_in_chunk(node, inputs, rule)) is None:
            return None
        own.update((v, replace(v, axis=at)) for v, at in zip(node.outputs, outputs, strict=True))
        chunk.nodes.append(Node(node.operation, inputs, [own[v] for v in node.outputs], rule))
    chunk.outputs = [own.get(value, value) for value in body.outputs]
    for at, (before, after) in enumerate(carried):
        axis_before, made = own[before].axis, chunk.outputs[at]
        if made.axis != axis_before:
            if made.axis is not None or axis_before == SUMMED or not after.can_join:
                return None
            # A state that is reset to a constant.
            chunk.outputs[at] = taken = replace(made, axis=axis_before, constant=None)
            rule = BatchingRule((axis_before,), (axis_before,))
            chunk.nodes.append(Node(Call(lambda rows: rows), [made], [taken], rule))
    return chunk


def _outputs_in_chunk(
    node: Node, inputs: list[Value], rule: BatchingRule | None
) -> Sequence[Axis] | None:
    """Return what a chunk has of each output, or None if the node needs more than it has."""
    if rule:
        pairs = zip(inputs, rule.inputs, strict=True)
        fits = all(v.axis == axis or (v.axis is None and v.can_join) for v, axis in pairs)
        return rule.outputs if fits else None
    partial = {at: value.axis for at, value in enumerate(inputs) if value.axis is not None}
    if partial and partial != dict.fromkeys(node.operation.linear_in, SUMMED):
        return None
    return [SUMMED if partial and value.kind is not None else None for value in node.outputs]


AxisChoices = Iterable[tuple[Sequence[Axis], Sequence[Axis]]]
"""All the ways to cut an operation: for each, the axes of its first inputs and first outputs."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def pick(
    choices: AxisChoices, inputs: int, outputs: int, port: int, axis: int
) -> BatchingRule | None:
    """Return the batching rule that cuts this port on this axis. Unlisted ports stay whole."""
    for given, made in choices:
        rule = BatchingRule(_padded(given, inputs), _padded(made, outputs))
        if rule.ports[port] == axis:
            return rule
    return None


def _padded(axes: Sequence[Axis], length: int) -> tuple[Axis, ...]:
    return (*axes, *[None] * (length - len(axes)))


def elementwise(inputs: Sequence[Shape], outputs: Sequence[Shape]) -> AxisChoices:
    """Yield the batching rules of an elementwise operation: any axis, with broadcasting."""
    result = outputs[0]
    for axis, size in enumerate(result):
        own = [axis - len(result) + len(shape) for shape in inputs]
        pairs = zip(own, inputs, strict=True)
        yield [a if a >= 0 and s[a] == size else None for a, s in pairs], [axis] * len(outputs)


def along_others(inputs: int, outputs: int, rank: int, touched: Iterable[int]) -> AxisChoices:
    """Yield a batching rule for each axis but those, `touched`, along which the operation works."""
    for axis in sorted(set(range(rank)) - {at % rank for at in touched}):
        yield [axis] * inputs, [axis] * outputs


def differing(first: Shape, second: Shape) -> list[int]:
    return [axis for axis, size in enumerate(first) if size != second[axis]]


def reduction(rank: int, axes: Iterable[int], adds: bool, keeps_axes: bool = False) -> AxisChoices:
    gone = {axis % rank for axis in axes}
    for axis in range(rank):
        if axis not in gone:
            yield [axis], [axis if keeps_axes else axis - sum(at < axis for at in gone)]
        elif adds:
            yield [axis], [SUMMED]


def stacking(count: int, rank: int, new_axis: int) -> AxisChoices:
    """Yield the batching rules for stacking `count` arrays: any axis but the new one."""
    for axis in range(rank):
        yield [axis] * count, [axis + (axis >= new_axis % (rank + 1))]


def reshaping(before: Shape, after: Shape) -> AxisChoices:
    """Yield a reshape's batching rules: pairs of axes with equally many elements before them."""
    starts = {math.prod(after[:axis]): axis for axis, size in enumerate(after) if size > 1}
    for axis, size in enumerate(before):
        if size > 1 and (leading := math.prod(before[:axis])) in starts:
            yield [axis], [starts[leading]]


def product(
    shapes: Sequence[Shape], inputs: Sequence[Sequence[object]], output: Sequence[object]
) -> AxisChoices:
    """Yield the batching rules of a sum of products whose axes are named, as for `einsum`."""
    for name in dict.fromkeys(name for labels in inputs for name in labels):
        sizes = [
            dict(zip(labels, shape, strict=True))
            for labels, shape in zip(inputs, shapes, strict=True)
        ]
        size = max(own.get(name, 1) for own in sizes)
        if all(labels.count(name) <= 1 for labels in (*inputs, output)):
            pairs = zip(inputs, sizes, strict=True)
            axes = [labels.index(name) if own.get(name) == size else None for labels, own in pairs]
            yield axes, [output.index(name) if name in output else SUMMED]


def inverse(choices: AxisChoices) -> AxisChoices:
    return ((made, given) for given, made in choices)
