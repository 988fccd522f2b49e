"""Runs a program's large operations on a few rows at a time.

A loop takes each chunk through as many operations as it can. Where one needs all the rows, as
BatchNorm or a loss over the batch does, the loop ends and its results are joined or added up. A
later loop computes again the large values that it needs, so that they never exist whole.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from memguard_callbacks.aliases import Array
from memguard_callbacks.graph_engine.program import (
    SUMMED,
    Axis,
    BatchingRule,
    Chunk,
    Node,
    Operation,
    Program,
    Value,
    needed_by,
    work_of,
)


class Loop(Operation):
    """A stage of its own. Its body takes whole values, and gives a chunk of each output."""

    def __init__(self, body: Program) -> None:
        self.body = body
        self._work = body.work()
        self._peaks: dict[float, float] = {}

    def apply(self, inputs: list[Array], rule: BatchingRule | None, chunk: Chunk) -> list[Array]:
        raise TypeError("A loop is run from Python, one chunk after another.")

    def scratch(self, share: float) -> float:
        if share not in self._peaks:
            joining = sum(value.size for value in self.body.outputs)
            self._peaks[share] = max(self.body.peak(share), joining)
        return self._peaks[share]

    def inner_work(self) -> float:
        return self._work


def largest_cut(node: Node, rule: BatchingRule) -> float:
    """Return the bytes of the largest thing that running the node in chunks shrinks."""
    pairs = zip(node.ports, rule.ports, strict=True)
    sizes = (value.size for value, axis in pairs if axis not in (None, SUMMED))
    return max(node.operation.scratch(1.0), *sizes)


def with_loops(
    program: Program, rules: dict[Node, BatchingRule], larger_than: float, most_work: float
) -> Program | None:
    """Rewrite a program so that its large operations run in loops over chunks.

    Args:
        rules: The batching rule of each node that has one.
        larger_than: Only nodes with a value of this many bytes go in loops.
        most_work: Return None if the result would take more.
    """
    return _Looping(program, rules, larger_than).build(most_work)


@dataclass(frozen=True)
class _Source:
    node: Node
    position: int
    index: int


class _Looping:
    def __init__(
        self, program: Program, rules: dict[Node, BatchingRule], larger_than: float
    ) -> None:
        self._program = program
        self._sources = {
            value: _Source(node, position, index)
            for position, node in enumerate(program.nodes)
            for index, value in enumerate(node.outputs)
        }
        self._looped = {
            node: rules[node]
            for node in program.nodes
            if node in rules
            and (
                largest_cut(node, rules[node]) >= larger_than
                or not all(value.can_join for value in node.ports)
            )
        }
        while stranded := set(self._stranded()) & self._looped.keys():
            for node in stranded:
                del self._looped[node]

    def _made_as(self, value: Value) -> tuple[bool, Axis]:
        """Return whether a loop makes `value`, and the axis on which its chunks are cut there."""
        source = self._sources.get(value)
        if source is None or source.node not in self._looped:
            return False, None
        return True, self._looped[source.node].outputs[source.index]

    def _uses(self, node: Node) -> Iterator[tuple[Value, bool]]:
        """Yield each input, and whether it passes to the node within a chunk."""
        rule = self._looped.get(node)
        for at, value in enumerate(node.inputs):
            takes_chunks = rule is not None and rule.inputs[at] != SUMMED
            yield (
                value,
                bool(rule and takes_chunks and self._made_as(value) == (True, rule.inputs[at])),
            )

    def _stranded(self) -> Iterator[Node]:
        """Yield the looped nodes that would have to cut or join a value that allows neither."""
        for node in self._program.nodes:
            for at, (value, in_chunk) in enumerate(self._uses(node)):
                if not value.can_join and not in_chunk:
                    if self._made_as(value)[1] is not None:
                        yield self._sources[value].node
                    if node in self._looped and self._looped[node].inputs[at] is not None:
                        yield node
        for value in self._program.outputs:
            if not value.can_join and self._made_as(value)[1] is not None:
                yield self._sources[value].node

    def build(self, most_work: float) -> Program | None:
        """Order the nodes in rounds, each of which runs its whole nodes and then one loop."""
        rounds: dict[Node, int] = {}
        whole: dict[int, list[Node]] = defaultdict(list)
        wanted = dict.fromkeys(v for v in self._program.outputs if self._made_as(v)[0])
        for node in self._program.nodes:
            rounds[node] = 0
            for value, in_chunk in self._uses(node):
                if source := self._sources.get(value):
                    if ends_loop := source.node in self._looped and not in_chunk:
                        wanted[value] = None
                    rounds[node] = max(rounds[node], rounds[source.node] + ends_loop)
            if node not in self._looped:
                whole[rounds[node]].append(node)
        results: dict[int, list[Value]] = defaultdict(list)
        for value in wanted:
            results[rounds[self._sources[value].node]].append(value)
        nodes: list[Node] = []
        joined: set[Value] = set()
        for turn in range(max(rounds.values(), default=0) + 1):
            added = [
                replace(node, starts_stage=node.starts_stage or not at)
                for at, node in enumerate(whole[turn])
            ]
            if results[turn]:
                added.append(self._loop(results[turn], joined))
                joined.update(value for value in results[turn] if value.can_join)
            if (most_work := most_work - sum(map(work_of, added))) < 0:
                return None
            nodes += added
        return Program(self._program.inputs, nodes, self._program.outputs)

    def _loop(self, results: list[Value], joined: set[Value]) -> Node:
        members, todo = {}, list(results)
        while todo:
            source = self._sources[todo.pop()]
            if source.position not in members:
                members[source.position] = source.node
                todo += (
                    v for v, in_chunk in self._uses(source.node) if in_chunk and v not in joined
                )
        own: dict[Value, Value] = {}
        body = []
        for _, node in sorted(members.items()):
            rule = self._looped[node]
            inputs = [own.get(v, v) if in_chunk else v for v, in_chunk in self._uses(node)]
            own.update(
                (v, replace(v, axis=a)) for v, a in zip(node.outputs, rule.outputs, strict=True)
            )
            body.append(
                Node(
                    node.operation, inputs, [own[v] for v in node.outputs], rule, node.starts_stage
                )
            )
        inputs = needed_by(body)
        loop = Loop(Program(inputs, body, [own[value] for value in results]))
        return Node(loop, inputs, results, starts_stage=True)
