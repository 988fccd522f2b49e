"""A traced step, as a list of operations on values whose sizes are known."""

import abc
import enum
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from memguard_callbacks.aliases import Array

Kind: TypeAlias = Any
"""TensorFlow's dtype, or JAX's abstract value."""
Shape: TypeAlias = tuple[int, ...]
Axis: TypeAlias = int | None
"""What a chunk has of a value: its rows along this axis, the whole (None), or `SUMMED`."""
SUMMED = -1
"""The chunks' values add up to the whole's."""

MOST_CONSTANT_ELEMENTS = 64


@dataclass(eq=False, slots=True)
class Value:
    """An input or a result of an operation.

    Attributes:
        shape: None if it is known only when the program runs.
        size: The bytes that it takes, or 0 if they are unknown or not its own.
        kind: The framework's type. None for a token, which only says that its operation has run.
        can_join: Whether it can be cut into chunks, and joined from them.
        axis: In a chunk's program, what the chunk has of it.
        is_light: Dropping it would save next to nothing, or it is as large as a weight.
        constant: The node that makes it from nothing, wherever it is needed.
        place: How the framework is to divide it among devices, if that is known.
    """

    shape: Shape | None
    size: int
    kind: Kind
    can_join: bool = True
    axis: Axis = None
    is_light: bool = False
    constant: "Node | None" = None
    place: Any = None


@dataclass(frozen=True)
class BatchingRule:
    """A way to run an operation on a chunk: the axis on which each input and output is cut.

    Attributes:
        body: For an operation that repeats a program, that program for a chunk.
    """

    inputs: tuple[Axis, ...]
    outputs: tuple[Axis, ...]
    body: "Program | None" = None

    @property
    def ports(self) -> tuple[Axis, ...]:
        return self.inputs + self.outputs


@dataclass(frozen=True)
class Chunk(abc.ABC):
    """Some consecutive rows out of `of`. An axis may hold several elements for each row."""

    start: Array
    rows: int
    of: int

    def shape(self, shape: Sequence[int], axis: Axis) -> Shape:
        """Return the shape of this chunk of a value."""
        return tuple(n * self.rows // self.of if at == axis else n for at, n in enumerate(shape))

    def part(self, array: Array, value: Value, axis: Axis) -> Array:
        """Return what an operation gets of `array` if its batching rule asks for `axis`."""
        if axis is None or axis == value.axis:
            return array
        return self.once(array) if axis == SUMMED else self.take(array, value, axis)

    @abc.abstractmethod
    def take(self, array: Array, value: Value, axis: int) -> Array:
        """Slice this chunk's rows out of a whole array.

        Args:
            array: The whole array, in the function being traced.
            value: Its description in the program.
            axis: The axis that has the rows.
        """

    @abc.abstractmethod
    def once(self, array: Array) -> Array:
        """Return `array` in the first chunk and zeros in the others, so that a sum counts it once.

        Args:
            array: A whole array that is added to a sum over the chunks.
        """


class Fusion(enum.IntEnum):
    """How a compiler spares the memory between operations. All but `NONE` take fused inputs."""

    NONE = 0
    REDUCTION = 1
    COSTLY = 2
    """Elementwise. It is fused into its consumer, if it has only one."""
    CHEAP = 3
    """Elementwise. It is repeated within each of its consumers."""
    VIEW = 4
    """Its result shares the memory of its input, with or without a compiler."""


class Operation(abc.ABC):
    """What a framework says about one of its operations.

    Attributes:
        is_pure: It may run again: it changes nothing, and the same inputs give the same outputs.
        spoils_inputs: It is pure only if its inputs are made anew for it.
        has_rng_state: It draws from a generator that belongs to its graph and that no one can copy.
        workspace: The bytes that it holds while it runs, on however few rows.
        patches: The bytes of all the windows of a convolution. The CPU's kernel maps them, fills
            only a few, and aborts if it can't.
        counts_patches: A `ulimit` is set. Patches count against that, and nowhere else.
        reads, writes: The variables among its inputs.
        linear_in: Its output is linear in these inputs, taken together.
        scope: The names of the layers that it was traced in, as the framework writes them.
    """

    is_pure = True
    spoils_inputs = False
    has_rng_state = False
    fusion = Fusion.NONE
    workspace = patches = 0
    counts_patches = False
    reads: frozenset[Value] = frozenset()
    writes: frozenset[Value] = frozenset()
    linear_in: Sequence[int] = ()
    scope = ""

    @abc.abstractmethod
    def apply(self, inputs: list[Array], rule: BatchingRule | None, chunk: Chunk) -> list[Array]:
        """Add this operation to the function that the framework is tracing; return its outputs.

        Args:
            inputs: Already cut as `rule` asks.
            rule: None if it is to run on all the rows.
            chunk: The rows that the function is for.
        """

    def batching_rule(self, port: int, axis: int, count: int) -> BatchingRule | None:
        """Return a batching rule that cuts one axis of one input or output, or None.

        Args:
            port: Counts the inputs and then the outputs, tokens aside.
            axis: The axis to cut.
            count: The number of rows on it.
        """
        return None

    def scratch(self, share: float) -> float:
        """Estimate the temporary bytes that this operation holds while it runs.

        Args:
            share: The fraction of the rows in a chunk.
        """
        return self.patches * self.counts_patches

    def inner_work(self) -> float:
        """Estimate the work of this operation's loop body over all turns, or 0 if it has none."""
        return 0


class Call(Operation):
    """An operation of the engine's own with one output, such as a constant or a copy."""

    def __init__(self, function: Callable[..., Array]) -> None:
        self._function = function

    def apply(self, inputs: list[Array], rule: BatchingRule | None, chunk: Chunk) -> list[Array]:
        return [self._function(*inputs)]


@dataclass(eq=False, slots=True)
class Node:
    """One use of an operation.

    Attributes:
        rule: In a chunk's program, how it runs on the chunk. None if it gets all the rows.
        starts_stage: Stages are compiled apart, so that no compiler can merge a recomputation
            with its original.
    """

    operation: Operation
    inputs: list[Value]
    outputs: list[Value]
    rule: BatchingRule | None = None
    starts_stage: bool = False

    @property
    def ports(self) -> list[Value]:
        return self.inputs + self.outputs


@dataclass
class Program:
    """Nodes in the order in which they run. Small constants hang on their values instead."""

    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def add(self, node: Node) -> None:
        """Append a node, unless it only makes a shape, an axis or another small constant."""
        operation = node.operation
        is_small = not node.inputs or all(
            v.can_join and v.shape is not None and math.prod(v.shape) <= MOST_CONSTANT_ELEMENTS
            for v in node.outputs
        )
        if operation.is_pure and is_small and all(v.constant for v in node.inputs):
            for value in node.outputs:
                value.constant, value.size = node, 0
        else:
            self.nodes.append(node)

    def pruned(self) -> "Program":
        """Return a copy of the program without the pure nodes whose results nothing uses."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if not node.operation.is_pure or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return Program(self.inputs, nodes[::-1], self.outputs)

    def evaluate(self, arrays: Iterable[Array], chunk: Chunk) -> list[Array]:
        """Add the program's operations to the function being traced, and return its outputs."""
        known = dict(zip(self.inputs, arrays, strict=True))

        def get(value: Value) -> Array:
            if value.constant and value not in known:
                apply(value.constant)
            return known.get(value) if value.kind is None else known[value]

        def apply(node: Node) -> None:
            inputs = list(map(get, node.inputs))
            if node.rule:
                inputs = list(map(chunk.part, inputs, node.inputs, node.rule.inputs))
            outputs = node.operation.apply(inputs, node.rule, chunk)
            known.update(zip(node.outputs, outputs, strict=False))  # Its token may go unused.

        for node in self.nodes:
            apply(node)
        return list(map(get, self.outputs))

    def memory(self, share: float = 1.0) -> list[float]:
        """Estimate the bytes in use at each node, beside the program's inputs.

        Args:
            share: The fraction of the rows in a chunk.
        """
        count = len(self.nodes)
        last = dict.fromkeys(self.outputs, count - 1)
        stored = set(self.outputs)
        changes = [0.0] * (count + 1)
        for stage in reversed(list(self.stages())):
            own = {value for at in stage for value in self.nodes[at].outputs}
            shared: set[Value] = set()
            for at in reversed(stage):
                node, end = self.nodes[at], at
                fusion, result = node.operation.fusion, node.outputs[0] if node.outputs else None
                used_until = last.get(result, at) if result else at
                is_stored = result in stored or used_until > stage[-1]
                if fusion and _takes_no_memory(node, is_stored, result in shared):
                    end = used_until  # Its inputs are needed for as long.
                else:
                    for value in node.outputs:
                        size = size_in_chunk(value, share)
                        changes[at] += size
                        changes[last.get(value, at) + 1] -= size
                if not fusion or (fusion is Fusion.VIEW and is_stored):
                    stored.update(node.inputs)
                for value in node.inputs:
                    if value in last:
                        shared.add(value)
                    # A stage's inputs are held to its end.
                    last[value] = max(last.get(value, 0), end, 0 if value in own else stage[-1])
        used, memory = 0.0, []
        for node, change in zip(self.nodes, changes, strict=False):
            used += change
            scratch = node.operation.scratch(share)
            memory.append(used + node.operation.workspace + scratch * (share if node.rule else 1))
        return memory

    def peak(self, share: float = 1.0) -> float:
        return max(self.memory(share), default=0)

    def largest_patches(self) -> int:
        return max((node.operation.patches for node in self.nodes), default=0)

    def work(self) -> float:
        """Estimate the program's running time, as the bytes that it reads and writes."""
        return sum(map(work_of, self.nodes))

    def stages(self) -> Iterator[range]:
        starts = [at for at, node in enumerate(self.nodes) if node.starts_stage or not at]
        return map(range, starts, [*starts[1:], len(self.nodes)])


def _takes_no_memory(node: Node, is_stored: bool, has_several_uses: bool) -> bool:
    fusion = node.operation.fusion
    if fusion is Fusion.VIEW or is_stored or fusion < Fusion.COSTLY:
        return fusion is Fusion.VIEW
    if not has_several_uses:
        return True
    # Repeating it must not read much more than its result, as a residual sum's would.
    return fusion is Fusion.CHEAP and sum(v.size for v in node.inputs) < 2 * node.outputs[0].size


def size_in_chunk(value: Value, share: float) -> float:
    return value.size if value.axis in (None, SUMMED) else value.size * share


def patch_bytes(result: int, window: Sequence[int], strides: Sequence[int]) -> int:
    """Return what XLA takes on the CPU, beside its plan, for a transposed convolution."""
    step = math.prod(strides)
    return result * math.prod(window) // step if step > 1 else 0


def work_of(node: Node) -> float:
    return node.operation.inner_work() or sum(value.size for value in node.ports)


def needed_by(nodes: Sequence[Node]) -> list[Value]:
    """List the values that these nodes take from outside."""
    own = {value for node in nodes for value in node.outputs}
    taken = (value for node in nodes for value in node.inputs)
    return list(dict.fromkeys(v for v in taken if v not in own and not v.constant))
