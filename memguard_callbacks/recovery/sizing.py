"""Choosing into how many parts to cut a batch, from the sizes that have failed and fitted.

Sizes are in `numel`: the number of elements in a batch or in a part of one.
"""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

from memguard_callbacks.diagnosis import explain
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks import tensorflow
from memguard_callbacks.probes.sampling import gauges_in
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.host_limit import LEAST_ROOM

_FIRST_PATIENCE = 8
_DOUBTFUL_EXCESS = 4
MARGIN = 1.1
"""The first parts stay this far below an estimate. Compiled programs and the optimizer's state
will take some of the room."""
# Larger parts are worth the risk of a failure, and on XLA a compilation, if they gain this much.
_LEAST_GAIN = 1.1


class Excess:
    """How many times too large a failed attempt was.

    Make it while the attempt still holds its memory, and read `factor` once that is free. The
    attempt needed at least what it had taken and what it then asked for. That is all of its need on
    XLA, which asks for a program's memory at once. An attempt that fills the room bit by bit shows
    little more than that it was too large.
    """

    def __init__(self, attempts: Attempts, error: BaseException) -> None:
        self._attempts = attempts
        self._resource: str | None = None
        self._asked, self._left = 0, math.inf
        with log_errors("measuring a failure"):
            self._resource = attempts.oom_resource(error)
            self._asked, self._left = explain(error).requested_bytes or 0, self._room()

    @functools.cached_property
    def factor(self) -> float:
        """Return the least need as a multiple of the room, or 1 where the figures show nothing."""
        with log_errors("measuring a failure"):
            # A request that was smaller than what was left has met some other limit.
            if self._asked > self._left and 0 < (room := self._room()) < math.inf:
                return max((max(room - self._left, 0) + self._asked) / room, 1.0)
        return 1.0

    def _room(self) -> float:
        """Return the free bytes, erring high: that costs a failure, but too few slow all steps."""
        run = self._attempts.run
        if self._resource == "host_memory":
            pooled = tensorflow.idle_host_pool() if run.backend == "tensorflow" else 0
            return max(self._attempts.limit.headroom() + pooled, LEAST_ROOM)
        figures = run.sampler.read(quickly=True).figures()
        rooms = (gauge.room(figures) for gauge in gauges_in(figures) if gauge.kind == "device")
        return max((room for room in rooms if room is not None), default=math.inf)


class TriedSizes:
    """The sizes of batch and microbatch that have failed and fitted in one phase.

    After some steps without a failure it forgets the smallest, and so tries more at once. Each such
    try that fails doubles the wait.

    Attributes:
        fitted: The largest size that has fitted, or 0 once one as small has failed.
        estimate: The size that would just fill the room, if need is in proportion to size.
        has_just_failed: Nothing has fitted since the latest failure.
    """

    def __init__(self) -> None:
        self._failed: list[float] = []
        self._patience = _FIRST_PATIENCE
        self._calm_steps = 0
        self._is_growing = self.has_just_failed = False
        self.fitted, self.estimate = 0.0, math.inf

    @property
    def has_failures(self) -> bool:
        return bool(self._failed)

    def note_failure(self, numel: float, excess: float = 1.0) -> None:
        """Note a size that has failed, and that needed at least `excess` times the room."""
        if numel <= self.fitted:
            self.fitted = 0.0
        if excess > 1 and numel / excess > self.fitted:
            # An estimate that rules out much is put to the test when the batch has failed again.
            if excess < _DOUBTFUL_EXCESS or not self._is_growing:
                self.estimate = min(self.estimate, numel / excess)
            # Shorter rows may need less by the square, as in attention. This much is sure to fail.
            numel /= math.sqrt(excess)
        if numel not in self._failed:
            bisect.insort(self._failed, numel)
        if self._is_growing:
            self._patience *= 2
        self._calm_steps, self._is_growing, self.has_just_failed = 0, False, True

    def note_fitted(self, numel: float) -> None:
        self.fitted, self.has_just_failed = max(self.fitted, numel), False
        if numel > self.estimate:
            self.estimate = math.inf

    def should_avoid(self, numel: float) -> bool:
        """Return whether a step's batch is known to be too large. Ask once a step."""
        if not self.is_too_large(numel):
            return False
        self._calm_steps += 1
        if self._calm_steps > self._patience:
            del self._failed[0]
            self.estimate, self._is_growing = math.inf, True
        return self.is_too_large(numel)

    def is_too_large(self, numel: float) -> bool:
        return bool(self._failed) and numel >= self._failed[0]


def cut(rows: int, parts: int) -> list[range]:
    """Cut rows into consecutive parts, largest first, of two sizes at most for XLA's sake."""
    size, larger = divmod(rows, parts)
    starts = [index * size + min(index, larger) for index in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


def largest_part(rows: int, parts: int) -> int:
    """Return the rows of the first part that `cut` gives."""
    return -(-rows // parts)


def choices(rows: int, least_rows: int) -> list[int]:
    """Return, for each size that parts may have, the fewest that give it. The first is 1."""
    found = [1]
    while (size := largest_part(rows, found[-1]) - 1) and (
        parts := largest_part(rows, size)
    ) <= rows // least_rows:
        found.append(parts)
    return found


def can_be_finer(rows: int, parts: int, least_rows: int) -> bool:
    """Return whether a cut into more parts has smaller ones, and none below `least_rows`."""
    return largest_part(rows, max(rows // least_rows, 1)) < largest_part(rows, parts)


class Choice(NamedTuple):
    """A number of parts to try."""

    parts: int
    numel: float
    """Of the largest part. Tell `TriedSizes` how it has fared."""
    is_a_try: bool = False
    """Smaller parts are known to fit."""


def choose(sizes: TriedSizes, numel: float, rows: int, least_rows: int) -> Choice:
    """Choose the fewest parts that may fit, or else the most. Two at least, if the rows allow it.

    Args:
        sizes: What has failed and fitted so far.
        numel: That of the whole batch.
        rows: Those of the whole batch.
        least_rows: The fewest that a part may have.
    """
    cuts = [Choice(n, numel * largest_part(rows, n) / rows) for n in choices(rows, least_rows)]
    most = sizes.estimate if sizes.fitted else sizes.estimate / MARGIN
    hopeful = [c for c in cuts[1:] if c.numel <= most and not sizes.is_too_large(c.numel)]
    hopeful = hopeful or cuts[-1:]
    if not sizes.fitted:
        # However little each failure shows, there are no more of them than with halving.
        parts = 2
        while parts < rows and sizes.is_too_large(numel * largest_part(rows, parts) / rows):
            parts *= 2
        halved = (c for c in hopeful if largest_part(rows, c.parts) <= largest_part(rows, parts))
        return next(halved, hopeful[-1])
    safe = next((c for c in hopeful if c.numel <= sizes.fitted), hopeful[-1])
    untried = [c for c in hopeful if c is not safe and c.numel >= _LEAST_GAIN * sizes.fitted]
    if untried and not sizes.has_just_failed:  # Steps close in on the fewest from both sides.
        return untried[len(untried) // 2]._replace(is_a_try=True)
    return safe
