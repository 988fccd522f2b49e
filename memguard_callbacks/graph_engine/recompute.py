"""Drops the values that a program holds across its peak, and computes them again after it.

What leads up to the peak is cut into blocks. Only what passes from one block to another is kept,
and a block runs again when its other values are first needed. That is gradient checkpointing,
found without knowing which operations are the backward pass.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from memguard_callbacks.graph_engine.loops import Loop
from memguard_callbacks.graph_engine.program import Fusion, Node, Program, Value, size_in_chunk

_BLOCK_COUNTS = (2, 3, 4, 6, 9, 14, 24, 48)
_LEAST_GAIN, _MOST_MISSES = 0.97, 5
_LONGEST_CHAIN = 12


def recomputing(program: Program, share: float, budget: float) -> Program:
    """Checkpoint a program, peak after peak, until it fits `budget` bytes or stops shrinking.

    `share` is the fraction of the rows in a chunk.
    """
    lowest, peak, misses = program, program.peak(share), 0
    # Another peak may be as high, so a round that gains little may still lead on.
    while peak > budget and misses < _MOST_MISSES:
        if (lower := _Peak(program, share).lowered()) is program:
            break
        program, misses = lower, misses + 1
        if (reached := program.peak(share)) <= max(_LEAST_GAIN * peak, budget):
            lowest, peak, misses = program, reached, 0
    return lowest


class _Peak:
    """The node at which a program is fullest, and the values that are held across it."""

    def __init__(self, program: Program, share: float) -> None:
        self._program, self._share = program, share
        memory = program.memory(share)
        self._at = at = memory.index(max(memory))
        self._before, self._after = program.nodes[:at], program.nodes[at:]
        self._made = {v: made for made, node in enumerate(self._before) for v in node.outputs}
        self._last_use = {v: used for used, node in enumerate(self._before) for v in node.inputs}
        self._results = set(program.outputs)
        self._later = later = dict.fromkeys(value for node in self._after for value in node.inputs)
        self._held = [value for value in later if self._may_drop(value)]

    def _may_drop(self, value: Value) -> bool:
        if value not in self._made or value.is_light or value in self._results:
            return False
        operation = self._before[self._made[value]].operation
        return operation.is_pure and not operation.spoils_inputs

    def lowered(self) -> Program:
        """Try several numbers of blocks, and return the program that needs the least memory."""
        held, passing = [0.0] * (self._at + 1), [0.0] * (self._at + 2)
        for value in self._held:
            held[self._made[value] + 1] += size_in_chunk(value, self._share)
        for value, used in self._last_use.items():
            if value in self._made and not value.is_light:
                passing[self._made[value] + 1] += size_in_chunk(value, self._share)
                passing[used + 1] -= size_in_chunk(value, self._share)
        held, passing = list(itertools.accumulate(held)), list(itertools.accumulate(passing))
        cuts = dict.fromkeys(_cuts(held, passing, count) for count in _BLOCK_COUNTS)
        rewritten = [self._without_elementwise(), *map(self._in_blocks, cuts)]
        return min([self._program, *rewritten], key=self._badness)

    def _badness(self, program: Program) -> float:
        """Score a program by its peak, so that lowering one of two equal peaks counts too."""
        memory = program.memory(self._share)
        return max(memory) + sum(memory) / len(memory)

    def _in_blocks(self, cuts: tuple[int, ...]) -> Program:
        """Return the program with each block before the last cut checkpointed.

        What follows that cut is needed again at once, so it is kept.
        """
        blocks = list(map(range, (0, *cuts), cuts))
        block_of = {at: block for block in blocks for at in block}

        def is_dropped(value: Value) -> bool:
            block = block_of.get(self._made[value]) if self._may_drop(value) else None
            return block is not None and self._last_use.get(value, 0) < block.stop

        dropped = {value: block_of[self._made[value]] for value in self._held if is_dropped(value)}
        return self._rewritten(dropped, is_dropped, cuts)

    def _without_elementwise(self) -> Program:
        """Return the program without the values that follow elementwise from others it holds.

        Within a block that is run again, those are most: a BatchNorm's and its activation's.
        """
        chains: dict[Value, float] = {}
        for node in self._before:
            length = 1 + sum(chains.get(value, 0) for value in node.inputs)
            is_short = node.operation.fusion >= Fusion.COSTLY and length <= _LONGEST_CHAIN
            for value in node.outputs:
                if is_short and self._may_drop(value) and value not in self._after[0].inputs:
                    chains[value] = length
                elif value not in self._later and not value.is_light:
                    chains[value] = math.inf
        dropped = {v: range(self._made[v] + 1) for v in self._held if v in chains}
        return self._rewritten(dropped, chains.__contains__, ())

    def _rewritten(
        self, dropped: dict[Value, range], is_dropped: Callable[[Value], bool], cuts: Iterable[int]
    ) -> Program:
        """Return the program with some held values computed again where they are next needed.

        Args:
            dropped: For each, its block. All those of a block come back together.
            is_dropped: Tells which of their inputs have to be computed again too.
            cuts: Where stages are to begin.
        """
        nodes, again = list(self._before), dict[Value, Value]()
        for at in cuts:  # Or the framework may start on a later block's work early.
            nodes[at] = replace(nodes[at], starts_stage=True)

        def append(node: Node, outputs: list[Value], is_first: bool = False) -> None:
            follows_loop = bool(nodes) and isinstance(nodes[-1].operation, Loop)
            starts_stage = node.starts_stage or is_first or follows_loop
            inputs = [again.get(value, value) for value in node.inputs]
            nodes.append(Node(node.operation, inputs, outputs, node.rule, starts_stage))

        def run_again(block: range) -> None:
            needed, members = {value for value, own in dropped.items() if own is block}, []
            for node in reversed(self._before[block.start : block.stop]):
                if not needed.isdisjoint(node.outputs):
                    members.append(node)
                    needed.update(filter(is_dropped, node.inputs))
            for node in reversed(members):
                copies = {value: replace(value) for value in node.outputs}
                append(node, list(copies.values()), is_first=node is members[-1])
                again.update((value, copy) for value, copy in copies.items() if value in needed)

        for node in self._after:
            for value in node.inputs:
                if value in dropped and value not in again:
                    run_again(dropped[value])
            append(node, node.outputs)
        return Program(self._program.inputs, nodes, self._program.outputs)


def _cuts(held: list[float], passing: list[float], count: int) -> tuple[int, ...]:
    """Return where to cut `count` blocks that hold about equal bytes and pass on the fewest."""
    step, best = held[-1] / count, dict[int, tuple[float, float, int]]()
    for at in range(1, len(held)) if step else ():
        if 0 < (nearest := round(held[at] / step)) < count:
            choice = passing[at], abs(held[at] - nearest * step), at
            best[nearest] = min(best.get(nearest, choice), choice)
    return tuple(choice[-1] for _, choice in sorted(best.items()))
