"""Runs a program's large operations on a few rows at a time.

A loop takes each chunk through as many operations as it can. Where one needs all the rows, as
BatchNorm or a loss over the batch does, the loop ends and its results are joined or added up. A
later loop computes again the large values that it needs, so that they never exist whole.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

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


class _Looping:
    """Decides which nodes of a program go in loops, and builds those."""

    def __init__(
        self, program: Program, rules: dict[Node, BatchingRule], larger_than: float
    ) -> None:
        self._program = program
        self._positions = {node: at for at, node in enumerate(program.nodes)}
        self._makers = {value: node for node in program.nodes for value in node.outputs}
        self._looped = {
            node: rules[node]
            for node in program.nodes
            if node in rules
            and (
                largest_cut(node, rules[node]) >= larger_than
                or not all(value.can_join for value in node.ports)
            )
        }
        self._axes: dict[Value, Axis] = {}
        """For each value that a loop makes, what a chunk has of it."""
        for node, rule in self._looped.items():
            self._axes.update(zip(node.outputs, rule.outputs, strict=True))
        while stranded := set(self._stranded()):
            for node in stranded:
                del self._looped[node]
                for value in node.outputs:
                    del self._axes[value]

    def _uses(self, node: Node) -> Iterator[tuple[Value, bool]]:
        """Yield each input, and whether it passes to the node within a chunk."""
        rule = self._looped.get(node)
        for at, value in enumerate(node.inputs):
            made_as = self._axes.get(value, SUMMED)  # No sum passes within a chunk either.
            yield value, rule is not None and made_as == rule.inputs[at] != SUMMED

    def _stranded(self) -> Iterator[Node]:
        """Yield the looped nodes that would have to cut or join a value that allows neither."""
        whole = [value for value in self._program.outputs if not value.can_join]
        for node in self._program.nodes:
            for at, (value, in_chunk) in enumerate(self._uses(node)):
                if not value.can_join and not in_chunk:
                    whole.append(value)
                    if node in self._looped and self._looped[node].inputs[at] is not None:
                        yield node
        yield from (self._makers[value] for value in whole if self._axes.get(value) is not None)

    def build(self, most_work: float) -> Program | None:
        """Order the nodes in rounds, each of which runs its whole nodes and then one loop."""
        rounds: dict[Node, int] = {}
        wanted = dict.fromkeys(v for v in self._program.outputs if v in self._axes)
        for node in self._program.nodes:
            rounds[node] = 0
            for value, in_chunk in self._uses(node):
                if maker := self._makers.get(value):
                    if ends_loop := maker in self._looped and not in_chunk:
                        wanted[value] = None
                    rounds[node] = max(rounds[node], rounds[maker] + ends_loop)
        self._put_off(rounds)
        whole: dict[int, list[Node]] = defaultdict(list)
        for node in self._program.nodes:
            if node not in self._looped:
                whole[rounds[node]].append(node)
        results: dict[int, list[Value]] = defaultdict(list)
        for value in wanted:
            results[rounds[self._makers[value]]].append(value)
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

    def _put_off(self, rounds: dict[Node, int]) -> None:
        """Move each node that makes light values to the round that first needs them.

        Those are never dropped, and can be many: backward flips the kernel of each convolution.
        """
        first_use: dict[Value, int] = {}
        for node in reversed(self._program.nodes):
            may_move = node.operation.is_pure and not node.operation.reads
            made = sum(value.size for value in node.outputs if value.is_light)
            kept = sum(value.size for value in node.inputs if value in self._makers)
            if may_move and node not in self._looped and made >= max(kept, 1):
                uses = (first_use[value] for value in node.outputs if value in first_use)
                rounds[node] = min(uses, default=rounds[node])
            for value in node.inputs:
                first_use[value] = min(first_use.get(value, rounds[node]), rounds[node])

    def _loop(self, results: list[Value], joined: set[Value]) -> Node:
        """Build the loop that makes `results`, from values that are whole or already `joined`."""
        members, todo = set(), list(results)
        while todo:
            if (node := self._makers[todo.pop()]) not in members:
                members.add(node)
                todo += (v for v, in_chunk in self._uses(node) if in_chunk and v not in joined)
        own: dict[Value, Value] = {}
        body = []
        for node in sorted(members, key=self._positions.__getitem__):
            inputs = [own.get(v, v) if in_chunk else v for v, in_chunk in self._uses(node)]
            outputs = [replace(value, axis=self._axes[value]) for value in node.outputs]
            own.update(zip(node.outputs, outputs, strict=True))
            body.append(replace(node, inputs=inputs, outputs=outputs, rule=self._looped[node]))
        inputs = needed_by(body)
        loop = Loop(Program(inputs, body, [own[value] for value in results]))
        return Node(loop, inputs, results, starts_stage=True)
