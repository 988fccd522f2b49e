"""Into how many pieces to cut a batch, learned from the sizes that failed and fitted."""

import itertools
from typing import NamedTuple

from memguard_callbacks.recovery.loads import FailedLoads

MARGIN = 1.1
"""The first pieces stay this far below an estimate. Compiled programs and the optimizer's state
will take some of the room."""
# Larger pieces are worth the risk of a failure, and on XLA a compilation, if they gain this much.
_LEAST_GAIN = 1.1


def cut(rows: int, parts: int) -> list[range]:
    """Consecutive pieces, largest first. Sizes differ by at most one, so XLA sees two shapes."""
    size, larger = divmod(rows, parts)
    starts = [index * size + min(index, larger) for index in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


def largest_piece(rows: int, parts: int) -> int:
    return -(-rows // parts)


def choices(rows: int, least_rows: int) -> list[int]:
    """For each size that pieces may have, the fewest parts that give it. The first is 1."""
    found = [1]
    while (size := largest_piece(rows, found[-1]) - 1) and (
        parts := largest_piece(rows, size)
    ) <= rows // least_rows:
        found.append(parts)
    return found


def can_be_finer(rows: int, parts: int, least_rows: int) -> bool:
    return largest_piece(rows, max(rows // least_rows, 1)) < largest_piece(rows, parts)


class Choice(NamedTuple):
    parts: int
    load: float
    """Of the largest piece. Tell `FailedLoads` how it has fared."""
    is_a_try: bool = False
    """Smaller pieces are known to fit."""


def choose(loads: FailedLoads, load: float, rows: int, least_rows: int) -> Choice:
    """The fewest parts that may fit, or else the most. Two at least, if the rows allow it."""
    cuts = [Choice(n, load * largest_piece(rows, n) / rows) for n in choices(rows, least_rows)]
    most = loads.estimate if loads.fitted else loads.estimate / MARGIN
    hopeful = [c for c in cuts[1:] if c.load <= most and not loads.is_too_large(c.load)]
    hopeful = hopeful or cuts[-1:]
    if not loads.fitted:
        # However little each failure shows, there are no more of them than with halving.
        parts = 2
        while parts < rows and loads.is_too_large(load * largest_piece(rows, parts) / rows):
            parts *= 2
        halved = (c for c in hopeful if largest_piece(rows, c.parts) <= largest_piece(rows, parts))
        return next(halved, hopeful[-1])
    safe = next((c for c in hopeful if c.load <= loads.fitted), hopeful[-1])
    untried = [c for c in hopeful if c is not safe and c.load >= _LEAST_GAIN * loads.fitted]
    if untried and not loads.has_just_failed:  # Steps close in on the fewest from both sides.
        return untried[len(untried) // 2]._replace(is_a_try=True)
    return safe
