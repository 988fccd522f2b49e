"""Chooses the quickest way to run a program within a budget of memory."""

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from memguard_callbacks.graph_engine.batching import BatchAxes
from memguard_callbacks.graph_engine.loops import Loop, largest_cut, with_loops
from memguard_callbacks.graph_engine.program import (
    Node,
    Operation,
    Program,
    Shape,
    Value,
    needed_by,
)
from memguard_callbacks.graph_engine.recompute import recomputing
from memguard_callbacks.recovery import sizing
from memguard_callbacks.sizes import MIB

# Beside the largest value: how large those are that go in loops, and how small the light ones.
_LOOPED_SHARES = (0, 1 / 256, 1 / 32, 1 / 8, 1 / 5, 1 / 3, 1)
_LIGHT_SHARE = 1 / 256
_MOST_SEEDS = 16
_MOST_WORK = 12
"""Times the whole step's."""
_WORK_OF_A_STAGE = 4 * MIB
_LARGE_WORKSPACE = 32 * MIB
_FEW_ROWS, _MOST_PARTS_OF_A_ROW = 8, 64
# At about the same work, loops go first.
_RECOMPUTING_COSTS = 1.15
_MARGIN = 1.15


class Recipe(NamedTuple):
    """The kind of a plan, which may serve for batches of other shapes too.

    Attributes:
        looped_share: How large a value goes in a loop, beside the largest. None for no loops.
        axis: The axis of the batch that the loops cut.
    """

    looped_share: float | None
    may_recompute: bool
    axis: int = 0


@dataclass(frozen=True)
class Plan:
    """A program rewritten to need less memory.

    Attributes:
        rows, parts: How many rows or other slices its loops cut, and into how many chunks.
        peak: The bytes that it is estimated to need beside its inputs and the update.
    """

    program: Program
    recipe: Recipe
    rows: int
    parts: int
    peak: float
    cost: float
    recomputes: bool


class Planner:
    """Makes the plans for one program.

    Args:
        batch: The inputs that have the rows on axis 0.
        weights: The shapes of the model's weights.
        replicas: Among how many devices each chunk is divided.
        axis: Take the slices along this axis of the batch as the rows.
    """

    def __init__(
        self,
        program: Program,
        batch: Sequence[Value],
        weights: Sequence[Shape],
        replicas: int = 1,
        axis: int = 0,
    ) -> None:
        sizes = {v: v.shape[axis] for v in batch if v.shape and len(v.shape) > axis}
        lengths = Counter(sizes.values())
        self.rows = max(lengths, key=lengths.__getitem__, default=1)
        self.replicas = replicas if self.rows % replicas == 0 else 1
        self._axis, self._batch, self._weights = axis, batch, weights
        seeds = {value: axis for value, size in sizes.items() if size == self.rows}
        self._program = program = program.pruned()
        self._rows = BatchAxes(self.rows, seeds).propagate(program.nodes)
        _follow_other_rows(program, self._rows, weights)
        for value in set(program.inputs).difference(batch):
            value.is_light = True
        _mark_light_values(program, self._rows, weights)
        self._head, self._tail = _head_and_tail(program, self._rows)
        results = set(self._head.outputs).difference(program.inputs)
        self._gradient_bytes = sum(value.size for value in results if value.is_light)
        self._writes_seen = dict(_writes_seen(program))
        self._looped: dict[float | None, Program | None] = {None: self._head}
        rules = self._rows.rules
        self._cuts = [largest_cut(node, rules[node]) for node in self._head.nodes if node in rules]
        self.nodes, self.whole_peak = len(program.nodes), self._head.peak()
        for node in self._head.nodes:  # A compiler may give several their space at once.
            node.starts_stage |= node.operation.workspace > _LARGE_WORKSPACE
        self._whole = self._plan(self._head, Recipe(None, False), 1, False)
        self.whole_cost = self._whole.cost
        self.has_rng_state = any(node.operation.has_rng_state for node in program.nodes)

    def plan(
        self, budget: float, ceiling: float, least_rows: int, like: Recipe | None
    ) -> Plan | None:
        """Find the quickest plan that fits, or else one of the smallest.

        Args:
            budget: The bytes to aim for.
            ceiling: A plan of this many bytes would fail. Return None if none is smaller.
            least_rows: No chunk may have fewer.
            like: What has served another shape of batch. If it fits, nothing else is tried.
        """
        plan = self.plan_on_axis(budget, ceiling, least_rows, like)
        is_finest = plan.parts == self.rows or self.rows < _FEW_ROWS
        if ((plan.peak > budget and is_finest) or self.rows == 1) and self._within_rows:
            plans = plan, self._within_rows.plan_on_axis(budget, ceiling, least_rows, like)
            plan = min(plans, key=lambda plan: (max(plan.peak, budget), plan.cost))
        return plan if plan.peak < ceiling else None

    @functools.cached_property
    def _within_rows(self) -> "Planner | None":
        """Return a planner that cuts the longest other axis, for when one row is too large."""
        axes = [(n, at) for value in self._batch for at, n in enumerate(value.shape or ()) if at]
        if self.replicas > 1 or not axes:
            return None
        return Planner(self._program, self._batch, self._weights, axis=max(axes)[1])

    def plan_on_axis(
        self, budget: float, ceiling: float, least_rows: int, like: Recipe | None
    ) -> Plan:
        """Find the quickest plan that fits, or the smallest, cutting only this planner's axis."""
        if self._axis:
            least_rows = sizing.largest_part(self.rows, _MOST_PARTS_OF_A_ROW)
        least_each = sizing.largest_part(least_rows, self.replicas)
        parts = sizing.choices(self.rows // self.replicas, least_each)[1:]
        if like and (plan := self.follow(like, parts, budget)) and plan.peak <= budget:
            return plan
        plans = [self._whole]
        shares = self._looped_shares() if parts else []
        # The less goes in loops, the less is computed twice, so the first that fits will do.
        recipes = [Recipe(share, False) for share in shares]
        recipes += (Recipe(share, True) for share in (None, *shares))
        for recipe in recipes:
            best = min((plan.cost for plan in plans if plan.peak <= budget), default=math.inf)
            if recipe.may_recompute and best < _RECOMPUTING_COSTS * self.whole_cost:
                break
            plans += filter(None, [self.follow(recipe, parts, budget)])
            if recipe.may_recompute and plans[-1].recomputes and plans[-1].peak <= budget:
                break
        self._looped = {None: self._head}  # The others take much memory.
        plans = [plan for plan in plans if plan.peak < ceiling] or plans
        # The budget has a margin. A plan that uses it is worth the risk if it is far quicker.
        if fitting := [plan for plan in plans if plan.peak <= _MARGIN * budget]:
            return min(fitting, key=lambda plan: plan.cost * (2 if plan.peak > budget else 1))
        least = min(plan.peak for plan in plans)
        return min((p for p in plans if p.peak <= 1.1 * least), key=lambda plan: plan.cost)

    def held_at_peak(self) -> Counter[str]:
        """Add up, by scope, the values that a whole step holds at its fullest, gradients aside."""
        nodes, memory = self._head.nodes, self._head.memory()
        fullest = memory.index(max(memory))
        needed = {*self._head.outputs, *nodes[fullest].outputs}
        needed.update(value for node in nodes[fullest:] for value in node.inputs)
        held: Counter[str] = Counter()
        for node in nodes[: fullest + 1]:
            values = (value for value in node.outputs if value in needed and not value.is_light)
            held[node.operation.scope] += sum(value.size for value in values)
        return +held

    def _looped_shares(self) -> list[float]:
        """List the values of `Recipe.looped_share` that give different loops, largest first."""
        largest = max(self._cuts, default=0)
        by_count = {
            sum(size >= share * largest for size in self._cuts): share
            for share in _LOOPED_SHARES[::-1]
        }
        return sorted(by_count.values(), reverse=True) if self._cuts else []

    def follow(self, recipe: Recipe, parts: Sequence[int], budget: float) -> Plan | None:
        """Return the plan of this `recipe` that comes nearest the budget, or None if it has none.

        Args:
            parts: The numbers of chunks to choose from, in rising order.
        """
        parts = [1] if recipe.looped_share is None else parts
        if not parts or (program := self._with_loops(recipe.looped_share)) is None:
            return None
        if recipe.may_recompute:
            count, smaller = self._recomputing(program, parts, budget)
        else:
            enough, smaller = max(budget, 1.05 * program.peak(self._share(parts[-1]))), program
            count = self._fewest(parts, lambda share: smaller.peak(share) <= enough)
        plan = self._plan(smaller, recipe, count, smaller.work() > program.work())
        # Each read of a variable, each time that it runs, must see the value that it did.
        reads = _writes_seen(plan.program)
        return plan if all(self._writes_seen[read] == seen for read, seen in reads) else None

    def _with_loops(self, share: float | None) -> Program | None:
        if share is not None and share not in self._looped:
            least, most_work = share * max(self._cuts, default=0), _MOST_WORK * self._head.work()
            self._looped[share] = with_loops(self._head, self._rows.rules, least, most_work)
        return self._looped[share]

    def _share(self, parts: int) -> float:
        rows = self.rows // self.replicas
        return sizing.largest_part(rows, parts) / rows

    def _fewest(self, parts: Sequence[int], fits: Callable[[float], bool]) -> int:
        """Pick the fewest chunks whose share of the rows fits, or else the most."""
        at = bisect.bisect_left(parts, True, key=lambda count: fits(self._share(count)))
        fewest, *more = parts[min(at, len(parts) - 1) :]
        # Chunks of two sizes would have each stage compiled twice.
        even = (n for n in (fewest, *more) if self.rows // self.replicas % n == 0)
        return count if (count := next(even, fewest)) <= 2 * fewest else fewest

    def _recomputing(
        self, program: Program, parts: Sequence[int], budget: float
    ) -> tuple[int, Program]:
        # The loops get half of what the gradients leave, and what is held around them the other.
        loops, each = _loops_in(program), max(budget - self._gradient_bytes, budget / 3) / 2
        count = self._fewest(parts, lambda s: all(x.scratch(s) <= each for x in loops))
        share = self._share(count)
        nodes = [
            replace(node, operation=Loop(recomputing(node.operation.body, share, each)))
            if isinstance(node.operation, Loop)
            else node
            for node in program.nodes
        ]
        return count, recomputing(replace(program, nodes=nodes), share, budget)

    def _plan(self, head: Program, recipe: Recipe, parts: int, recomputes: bool) -> Plan:
        loops = _loops_in(head)
        stages = len(list(head.stages())) + parts * sum(len(list(x.body.stages())) for x in loops)
        cost = (head.work() + stages * _WORK_OF_A_STAGE) * (_RECOMPUTING_COSTS if recomputes else 1)
        program = replace(self._program, nodes=head.nodes + self._tail)
        peak = head.peak(self._share(parts))
        recipe = recipe._replace(axis=self._axis)
        return Plan(program, recipe, self.rows, parts if loops else 1, peak, cost, recomputes)


def _loops_in(program: Program) -> list[Loop]:
    return [node.operation for node in program.nodes if isinstance(node.operation, Loop)]


def _like_weights(program: Program, rows: BatchAxes, weights: Sequence[Shape]) -> dict[Value, bool]:
    """Map each computed value to whether it seems to be a weight's gradient or update."""

    def sizes(shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(sorted(size for size in shape if size > 1))

    known = set(map(sizes, weights))
    return {
        value: value.shape is not None and value not in rows.axes and sizes(value.shape) in known
        for node in program.nodes
        for value in node.outputs
    }


def _follow_other_rows(program: Program, rows: BatchAxes, weights: Sequence[Shape]) -> None:
    """Add batch axes that don't come from the inputs, such as those of a GAN's own noise."""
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
        rows.propagate(program.nodes)


def _mark_light_values(program: Program, rows: BatchAxes, weights: Sequence[Shape]) -> None:
    """Mark what is not worth dropping: small values, and the weights' gradients."""
    made = _like_weights(program, rows, weights)
    for value, is_like_a_weight in made.items():
        value.is_light = is_like_a_weight
    largest = max((value.size for value in made if not value.is_light), default=0)
    for value in made:
        value.is_light |= value.size <= largest * _LIGHT_SHARE


def _head_and_tail(program: Program, rows: BatchAxes) -> tuple[Program, list[Node]]:
    """Split a program into its main part and the weight updates, which can run last."""
    head, tail, needed = [], [], set[Value]()
    for node in reversed(program.nodes):
        is_light = all(v.is_light or not v.size for v in node.ports)
        is_light = is_light and not node.operation.scratch(1) and node not in rows.rules
        if is_light and needed.isdisjoint(node.outputs):
            tail.append(node)
        else:
            head.append(node)
            needed.update(node.inputs)
    tail = [replace(node, starts_stage=not at) for at, node in enumerate(reversed(tail))]
    return Program(program.inputs, head[::-1], [*needed_by(tail), *program.outputs]), tail


def _writes_seen(program: Program) -> Iterator[tuple[Operation, dict[Value, int]]]:
    """Yield each operation that reads variables, and how often each has been written by then."""
    writes: Counter[Value] = Counter()
    for node in program.nodes:
        operation = node.operation
        for inner in operation.body.nodes if isinstance(operation, Loop) else [node]:
            if inner.operation.reads:
                yield inner.operation, {v: writes[v] for v in inner.operation.reads}
        writes.update(operation.writes)
