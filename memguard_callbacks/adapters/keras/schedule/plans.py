"""Choosing the quickest way to run a program within a budget of memory."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from memguard_callbacks.adapters.keras.schedule.loops import Loop, largest_cut, with_loops
from memguard_callbacks.adapters.keras.schedule.program import (
    Node,
    Operation,
    Program,
    Value,
    needed_by,
)
from memguard_callbacks.adapters.keras.schedule.recompute import recomputing
from memguard_callbacks.adapters.keras.schedule.rows import Rows
from memguard_callbacks.recovery.split import sizing
from memguard_callbacks.sizes import MIB

# Beside the largest value: how large those are that go in loops, how small the light ones,
# and how small the random ones that are drawn whole.
_LOOPED_SHARES = (0, 1 / 256, 1 / 32, 1 / 8, 1 / 3, 1)
_LIGHT_SHARE = 1 / 256
_KEPT_DRAWS_SHARE = 1 / 32
_MOST_SEEDS = 16
_MOST_WORK = 12
"""Times the whole step's."""
_WORK_OF_A_STAGE = 4 * MIB
# At about the same work, loops go first, unless they would change the random draws.
_RECOMPUTING_COSTS, _REDRAWING_COSTS = 1.15, 1.5


@dataclass(frozen=True)
class Plan:
    """Attributes:
    parts: Into how many pieces its loops cut the rows.
    peak: The bytes that it needs beside its inputs and the update, by the values' sizes.
    redraws: Whether its random numbers may be others than the whole step's.
    is_one_pass: Whether each piece goes from the batch to its gradients in one loop.
    """

    program: Program
    parts: int
    peak: float
    cost: float
    recomputes: bool
    redraws: bool
    is_one_pass: bool


class Planner:
    """For one program.

    Args:
        batch: The inputs that have the rows on axis 0.
        weights: The shapes of the model's weights.
        replicas: Among how many devices each piece is divided.
    """

    def __init__(
        self,
        program: Program,
        batch: Sequence[Value],
        weights: Sequence[Sequence[int]],
        replicas: int = 1,
    ) -> None:
        lengths = Counter(value.shape[0] for value in batch if value.shape)
        self.rows = max(lengths, key=lengths.__getitem__, default=1)
        self.replicas = replicas if self.rows % replicas == 0 else 1
        seeds = {value: 0 for value in batch if value.shape and value.shape[0] == self.rows}
        self._program = program = program.pruned()
        self._rows = Rows(self.rows, seeds).follow(program.nodes)
        _follow_other_rows(program, self._rows, weights)
        _mark_light_values(program, self._rows, weights)
        self._head, self._tail = _head_and_tail(program, self._rows)
        # Such a generator belongs to its graph, and a stage starts a new one.
        self._has_own_generators = any(
            n.operation.draws and not n.operation.is_pure for n in program.nodes
        )
        self._work = max(program.work(), 1)
        self._writes_seen = dict(_writes_seen(program))
        self.whole_peak = self._head.peak()
        self._looped: list[tuple[Program, bool]] | None = None

    def plan(self, budget: float, least_rows: int = 1) -> Plan:
        """The quickest within the budget, or else the smallest."""
        least_each = sizing.largest_piece(least_rows, self.replicas)
        parts = sizing.choices(self.rows // self.replicas, least_each)
        plans = [self._plan(self._head, 1, False)]
        starts = [(self._head, False), *(self._with_loops() if parts[1:] else ())]
        for may_recompute in (False, True):
            for program, loops_all in starts:
                best = min((plan.cost for plan in plans if plan.peak <= budget), default=math.inf)
                if program.work() * (_RECOMPUTING_COSTS if may_recompute else 1) < best:
                    choices = [1] if program is self._head else parts[1:]
                    plan = self._fitted(program, choices, budget, may_recompute, loops_all)
                    plans += [plan] if self._is_current(plan) else []
        if fitting := [plan for plan in plans if plan.peak <= budget]:
            return min(fitting, key=lambda plan: plan.cost)
        least = min(plan.peak for plan in plans)
        return min((p for p in plans if p.peak <= 1.1 * least), key=lambda plan: plan.cost)

    def _with_loops(self) -> list[tuple[Program, bool]]:
        if self._looped is None:
            links, self._looped = self._rows.links, []
            sizes = [largest_cut(node, links[node]) for node in self._head.nodes if node in links]
            largest = max(sizes, default=0)
            links = {
                node: link
                for node, link in links.items()
                if not node.operation.draws or largest_cut(node, link) > _KEPT_DRAWS_SHARE * largest
            }
            # Of two bounds that loop over the same nodes, the lower one stays.
            bounds = {
                sum(size >= share * largest for size in sizes): share
                for share in _LOOPED_SHARES[::-1]
            }
            for share in sorted(bounds.values()) if sizes else ():
                if looped := with_loops(
                    self._head, links, share * largest, _MOST_WORK * self._work
                ):
                    self._looped.append((looped, share == 0))
        return self._looped

    def _share(self, parts: int) -> float:
        rows = self.rows // self.replicas
        return sizing.largest_piece(rows, parts) / rows

    def _fewest(self, choices: list[int], fits: Callable[[float], bool]) -> int:
        """The fewest parts whose share of the rows fits, or else the most."""
        at = bisect.bisect_left(choices, True, key=lambda parts: fits(self._share(parts)))
        return choices[min(at, len(choices) - 1)]

    def _fitted(
        self,
        program: Program,
        choices: list[int],
        budget: float,
        may_recompute: bool,
        loops_all: bool,
    ) -> Plan:
        if not may_recompute:
            enough = max(budget, 1.05 * program.peak(self._share(choices[-1])))
            parts = self._fewest(choices, lambda share: program.peak(share) <= enough)
            return self._plan(program, parts, False, loops_all)
        # The loops get half of the budget, and what is held around them the other.
        loops = [node.operation for node in program.nodes if isinstance(node.operation, Loop)]
        parts = self._fewest(choices, lambda s: all(x.scratch(s) <= budget / 2 for x in loops))
        share = self._share(parts)
        nodes = [
            replace(node, operation=Loop(recomputing(node.operation.body, share, budget / 2)))
            if isinstance(node.operation, Loop)
            else node
            for node in program.nodes
        ]
        smaller = recomputing(replace(program, nodes=nodes), share, budget)
        return self._plan(smaller, parts, smaller.work() > program.work())

    def _plan(self, head: Program, parts: int, recomputes: bool, loops_all: bool = False) -> Plan:
        loops = [node.operation for node in head.nodes if isinstance(node.operation, Loop)]
        redraws = any(node.operation.draws for loop in loops for node in loop.body.nodes)
        stages = len(list(head.stages())) + parts * sum(len(list(x.body.stages())) for x in loops)
        cost = head.work() + stages * _WORK_OF_A_STAGE
        cost *= (_RECOMPUTING_COSTS if recomputes else 1) * (_REDRAWING_COSTS if redraws else 1)
        redraws |= self._has_own_generators
        program = replace(self._program, nodes=head.nodes + self._tail)
        peak = head.peak(self._share(parts))
        # One more loop may count a mask's elements beforehand.
        is_one_pass = loops_all and len(loops) <= 2
        return Plan(program, parts if loops else 1, peak, cost, recomputes, redraws, is_one_pass)

    def _is_current(self, plan: Plan) -> bool:
        """Whether each read of a variable, each time that it runs, sees the value that it did."""
        return all(self._writes_seen[read] == seen for read, seen in _writes_seen(plan.program))


def _like_weights(
    program: Program, rows: Rows, weights: Sequence[Sequence[int]]
) -> dict[Value, bool]:
    """For each value that it makes, whether that seems to be a weight's gradient or update."""

    def sizes(shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(sorted(size for size in shape if size > 1))

    known = set(map(sizes, weights))
    return {
        value: value.shape is not None and value not in rows.axes and sizes(value.shape) in known
        for node in program.nodes
        for value in node.outputs
    }


def _follow_other_rows(program: Program, rows: Rows, weights: Sequence[Sequence[int]]) -> None:
    """Not all come straight from the batch: a GAN draws its own, and stacks real ones on them."""
    others = [value for value, like in _like_weights(program, rows, weights).items() if not like]
    others.sort(key=lambda value: -value.size)
    seeds = (
        (value, axis)
        for value in others
        for axis, size in enumerate(value.shape or ())
        if value not in rows.axes
        and size % rows.count == 0
        and value.size > others[0].size * _LIGHT_SHARE
    )
    for value, axis in itertools.islice(seeds, _MOST_SEEDS * (rows.count > 1)):
        rows.axes[value] = axis
        rows.follow(program.nodes)


def _mark_light_values(program: Program, rows: Rows, weights: Sequence[Sequence[int]]) -> None:
    """A weight's gradient is held to the end too, but only the whole backward pass makes it."""
    made = _like_weights(program, rows, weights)
    for value, is_like_a_weight in made.items():
        value.is_light = is_like_a_weight
    largest = max((value.size for value in made if not value.is_light), default=0)
    for value in made:
        value.is_light |= value.size <= largest * _LIGHT_SHARE


def _head_and_tail(program: Program, rows: Rows) -> tuple[Program, list[Node]]:
    """The tail is the updates: what no large value waits for. It runs last, as one stage."""
    head, tail, needed = [], [], set[Value]()
    for node in reversed(program.nodes):
        is_light = all(v.is_light or not v.size for v in node.ports) and not node.operation.scratch(
            1
        )
        if is_light and node not in rows.links and needed.isdisjoint(node.outputs):
            tail.append(node)
        else:
            head.append(node)
            needed.update(node.inputs)
    tail = [replace(node, starts_stage=not at) for at, node in enumerate(reversed(tail))]
    return Program(program.inputs, head[::-1], [*needed_by(tail), *program.outputs]), tail


def _writes_seen(program: Program) -> Iterator[tuple[Operation, dict[Value, int]]]:
    writes: Counter[Value] = Counter()
    for node in program.nodes:
        operation = node.operation
        for inner in operation.body.nodes if isinstance(operation, Loop) else [node]:
            if inner.operation.reads:
                yield inner.operation, {v: writes[v] for v in inner.operation.reads}
        writes.update(operation.writes)
