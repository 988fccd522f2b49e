"""Runs a plan. Its stages are compiled one by one, and Python holds what passes between them."""

import abc
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from memguard_callbacks.aliases import Array
from memguard_callbacks.graph_engine.loops import Loop
from memguard_callbacks.graph_engine.planner import Plan, Planner
from memguard_callbacks.graph_engine.program import (
    SUMMED,
    Program,
    Shape,
    Value,
    needed_by,
    size_in_chunk,
)
from memguard_callbacks.probes.heap import collect_garbage, trim_heap
from memguard_callbacks.recovery import sizing
from memguard_callbacks.recovery.errors import Obstacle
from memguard_callbacks.recovery.host_limit import DoesNotFit, HostLimit
from memguard_callbacks.sizes import MIB
from memguard_callbacks.tracebacks import clear_frames

Compiled: TypeAlias = Callable[[int, list[Array]], list[Array]]
"""Takes the first row of the chunk, or 0 outside a loop, and the stage's inputs."""

SURELY_NEEDED = 0.6
"""The share of an estimate below which the real need has not been seen to fall."""
_MARGIN = 16 * MIB


@dataclass(frozen=True)
class Stage:
    """A part of a plan that is compiled on its own.

    Attributes:
        rows, of: The size of the chunk that it is for. They are equal outside a loop.
        spent: The values that nothing needs after it.
        is_last: Whether it ends the step.
    """

    program: Program
    rows: int
    of: int
    spent: frozenset[Value]
    is_last: bool


class TracedStep(abc.ABC):
    """A step that a framework has traced for one shape of batch, and how to compile parts of it.

    It outlives a run, so that the next `predict` compiles nothing. It holds no weights.

    Args:
        program, batch, weights, replicas: As for `Planner`.

    Attributes:
        schedule: The one to use, until it fails.
        shards: How many replicas have their own rows in the program.
        compiled_nodes: How many operations have been compiled for it, in all of its plans.
        compiler_bytes: What compiling takes of the host's memory for each operation.
        on_cpu: Whether its arrays take the host's memory.
        limit: That of the run under way.
    """

    limit: HostLimit
    on_cpu: bool
    compiler_bytes: int
    schedule: "Schedule | None" = None
    shards, compiled_nodes = 1, 0

    def __init__(
        self, program: Program, batch: list[Value], weights: Sequence[Shape], replicas: int = 1
    ) -> None:
        self.patches = program.largest_patches()
        if HostLimit(None).hard_headroom() < math.inf:
            for node in program.nodes:
                node.operation.counts_patches = True
        self.planner = Planner(program, batch, weights, replicas)

    @abc.abstractmethod
    def compile(self, stage: Stage, arrays: list[Array]) -> tuple[Compiled, float]:
        """Compile a stage. Return a function that runs it and waits, and its bytes on a CPU.

        Args:
            stage: The part of the plan to compile.
            arrays: The inputs of its first call.
        """

    @abc.abstractmethod
    def add(self, totals: list[Array] | None, parts: list[Array], is_last: bool) -> list[Array]:
        """Add a chunk's results to the running sums, and return the new sums.

        Args:
            totals: The sums so far, with at least 32 bits. None for the first chunk.
            parts: This chunk's results.
            is_last: Cast the sums back to the types of `parts`.
        """

    @abc.abstractmethod
    def join(self, parts: list[Array], axis: int) -> Array:
        """Concatenate the chunks of a value.

        Args:
            parts: The chunks, in order.
            axis: The axis that has the rows.
        """

    def idle_bytes(self) -> int:
        """Return the bytes that the framework's allocator has freed but not given back."""
        return 0

    def room_beside_compiler(self, room: float) -> float:
        """Return how much of `room` a plan may use, leaving the compiler its share of a ulimit."""
        compiled = self.planner.nodes * self.compiler_bytes
        return min(room, max(self.limit.hard_headroom() - compiled, room / 2))


class Schedule:
    """A plan that can be called. Each stage is compiled when it is first reached.

    On the CPU a refused allocation may abort the process, so nothing starts that won't fit. As on a
    card, the arrays alone count: the process's own figures hold the compiler's leavings too.

    Attributes:
        runs: How many times it has run to its end.
    """

    def __init__(self, traced: TracedStep, plan: Plan) -> None:
        self.plan, self.runs = plan, 0
        self._traced = traced
        self._held, self._need, self._room = 0.0, 0.0, math.inf
        self._rows = plan.rows // traced.planner.replicas
        self._chunks = sizing.cut(self._rows, plan.parts)
        self._loops: dict[Loop, Compiled] = {}
        self._run = self._staged(plan.program, self._rows, is_outermost=True)

    def __call__(self, inputs: list[Array]) -> list[Array]:
        limit, self._held = self._traced.limit, 0
        limit.unfilled = max(limit.unfilled, self._traced.patches)
        if self._traced.on_cpu and (limit.is_set or not self.runs):
            self._room = limit.room() + self._traced.idle_bytes()
            if self._need > self._room:
                limit.require(self._need - self._traced.idle_bytes())
        with limit.loosened() if self.runs else limit.lifted():
            try:
                outputs = self._run(0, inputs)
            except Exception as error:
                clear_frames(error)  # Or its arrays would pass for the compiler's.
                raise
        self.runs += 1
        return outputs

    def _staged(self, program: Program, rows: int, is_outermost: bool = False) -> Compiled:
        """Return a function that runs a program stage by stage, and frees each value when spent."""
        given, results = (
            {v: at for at, v in enumerate(x)} for x in (program.inputs, program.outputs)
        )
        needed = set(results)
        stages: list[tuple[Compiled, list[Value], list[Value], list[Value], float]] = []
        for span in reversed(list(program.stages())):
            nodes = program.nodes[span.start : span.stop]
            if isinstance(loop := nodes[0].operation, Loop):
                run, inputs, outputs = self._loop(loop), nodes[0].inputs, nodes[0].outputs
            else:
                # In the program's order, in which JAX pairs the old state's buffers with the new.
                made = [value for node in nodes for value in node.outputs if value in needed]
                inputs = _arrays(sorted(needed_by(nodes), key=lambda v: given.get(v, -1)))
                outputs = _arrays(sorted(made, key=lambda v: results.get(v, -1)))
                stage = Stage(
                    Program(inputs, nodes, outputs),
                    rows,
                    self._rows,
                    frozenset(inputs) - needed,
                    is_outermost and not stages,
                )
                run = self._lazily_compiled(stage)
            spent = [value for value in dict.fromkeys([*inputs, *outputs]) if value not in needed]
            freed = (value for value in spent if value not in given)
            growth = _bytes(outputs, rows / self._rows) - _bytes(freed, rows / self._rows)
            stages.append((run, inputs, outputs, spent, growth))
            needed.update(inputs)

        def run_stages(start: int, arrays: list[Array]) -> list[Array]:
            known, before = dict(zip(program.inputs, arrays, strict=True)), self._held
            for run, inputs, outputs, spent, growth in reversed(stages):
                known.update(zip(outputs, run(start, list(map(known.get, inputs))), strict=True))
                for value in spent:
                    known.pop(value, None)
                self._held += growth
            self._held = before
            return list(map(known.get, program.outputs))

        return run_stages

    def _lazily_compiled(self, stage: Stage) -> Compiled:
        ready: tuple[Compiled, float] | None = None

        def run(start: int, arrays: list[Array]) -> list[Array]:
            nonlocal ready
            compiled, need = ready = ready or self._compiled_if_it_fits(stage, arrays)
            if self._traced.limit.is_set and self.runs and self._traced.limit.headroom() < need:
                trim_heap()  # Arrays in the compiler's holes stay resident when freed.
            return compiled(start, arrays)

        return run

    def _compiled_if_it_fits(self, stage: Stage, arrays: list[Array]) -> tuple[Compiled, float]:
        traced, nodes = self._traced, len(stage.program.nodes)
        # A compiler aborts the process if it is refused memory.
        if traced.limit.hard_headroom() < (wanted := _MARGIN + nodes * traced.compiler_bytes):
            collect_garbage()
            trim_heap()
        if traced.limit.hard_headroom() < wanted:
            raise Obstacle(
                "the limit on this process's memory (ulimit) leaves too little to compile "
                "the step in parts. Raise it, or use host_limit in its place."
            )
        traced.compiled_nodes += nodes
        compiled, need = traced.compile(stage, arrays)
        if traced.on_cpu:
            self._need = max(self._need, self._held + need)
            left = traced.limit.hard_headroom() + traced.idle_bytes() - _MARGIN
            if (room := min(self._room, self._held + left)) < self._held + need:
                raise DoesNotFit(self._held + need, room)
        return compiled, need

    def _loop(self, loop: Loop) -> Compiled:
        """Return a function that runs a loop's body on each chunk, and gathers the results."""
        if loop in self._loops:  # It is recomputed.
            return self._loops[loop]
        body, chunks, traced = loop.body, self._chunks, self._traced
        by_size = {rows: self._staged(body, rows) for rows in set(map(len, chunks))}
        axes = [value.axis for value in body.outputs]
        gathered = _bytes(body.outputs, 1)
        summed = [at for at, axis in enumerate(axes) if axis == SUMMED]

        def run(_: int, arrays: list[Array]) -> list[Array]:
            totals = None
            self._held += gathered
            parts: dict[int, list[Array]] = {
                at: [] for at, x in enumerate(axes) if x not in (None, SUMMED)
            }
            for chunk in chunks:
                results = None  # The last chunk's must not stand beside this one's.
                results = by_size[len(chunk)](chunk.start, arrays)
                if summed:
                    totals = traced.add(totals, [results[at] for at in summed], chunk is chunks[-1])
                for at in parts:
                    parts[at].append(results[at])
            assert results is not None
            self._held -= gathered
            for at, total in zip(summed, totals or (), strict=True):
                results[at] = total
            for at in list(parts):
                results[at] = traced.join(parts.pop(at), axes[at] or 0)
            return results

        self._loops[loop] = run
        return run


def _bytes(values: Iterable[Value], share: float) -> float:
    return sum(size_in_chunk(value, share) for value in values)


def _arrays(values: Sequence[Value]) -> list[Value]:
    """Return the values that are not tokens. Stages run in order, so no token has to pass."""
    return [value for value in values if value.kind is not None]
