"""Whether a resource is growing steadily, as against warming up, levelling off or sawing.

A stretch of the run is cut into blocks, and only each block's floor, its lowest sample, counts.
Growth is steady if every floor is clearly above the one before, the last rises are not much
smaller than the others, and the peaks are rising too.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from memguard_callbacks.journal.history import Record
from memguard_callbacks.probes.sampling import Gauge

_BLOCKS = 5
# The shorter stretches find a leak that began late.
_STRETCHES = (0.75, 0.4, 0.15, 0.04)
_WARM_UP_STEPS = 2
_LEAST_RISE = 0.35  # of the mean rise
_LEAST_LAST_RISE = 0.7
_LEAST_LAST_TWO_RISES = 1.7


@dataclass(frozen=True)
class Growth:
    gauge: Gauge
    first: Record
    last: Record
    """The first and last floors."""
    share_of_run: float

    @property
    def amount(self) -> int:
        return self._change(f"{self.gauge.name}_used")

    @property
    def per_second(self) -> float:
        return self.amount / max(self._change("time"), 1e-6)

    @property
    def per_step(self) -> float | None:
        """Return the growth in each step, or None if it was within one step or validation."""
        return self.amount / steps if (steps := self._change("step")) > 0 else None

    @property
    def in_workers(self) -> bool:
        return self._change(f"{self.gauge.name}_workers") > self.amount / 2

    def limit_and_room(self, now: Record) -> tuple[int | None, int | None]:
        if self.in_workers and "workers_limit" in now:
            return now["workers_limit"], now.get("workers_available")
        return self.gauge.limit(now), self.gauge.room(now)

    def _change(self, key: str) -> int:
        return self.last.get(key, 0) - self.first.get(key, 0)


def steady_growth(samples: list[Record], gauge: Gauge) -> Growth | None:
    """Return the longest stretch of steady growth that lasts until the last sample."""
    key = f"{gauge.name}_used"
    samples = [sample for sample in samples if key in sample]
    if not samples:
        return None
    least = gauge.least_growth(samples[-1])
    if samples[-1][key] - min(sample[key] for sample in samples) < least:
        return None
    for earlier, blocks, share in _stretches(samples):
        if not all(blocks):
            continue
        values = [[sample[key] for sample in block] for block in blocks]
        floors, top = [min(block) for block in values], max(values[-1])
        if not _rises_steadily(floors, least) or top <= max(map(max, values[:-1])):
            continue
        # A short stretch may be one tooth of a saw, which only climbs to where others have been.
        amount = floors[-1] - floors[0]
        if share < 0.5 and any(sample[key] > top - amount / 2 for sample in earlier):
            continue
        # Where a block is level, its floor stands at its beginning.
        first, last = (
            next(sample for sample in blocks[end] if sample[key] <= floors[end] + amount / 50)
            for end in (0, -1)
        )
        return Growth(gauge, first, last, share)
    return None


def recent_growth(samples: list[Record], gauge: Gauge) -> Growth | None:
    """Return the steady growth up to one of the last samples, since growth comes in stairs."""
    steps = samples[-1]["step"] if samples else 0
    for share in (1, 0.96, 0.92):
        if growth := steady_growth([s for s in samples if s["step"] <= share * steps], gauge):
            # Growth within one step, or that has since been given back, is over.
            key = f"{gauge.name}_used"
            if share == 1 or (growth.per_step and samples[-1].get(key, 0) >= growth.last[key]):
                return growth
    return None


Stretch = tuple[list[Record], list[list[Record]], float]


def _stretches(samples: list[Record]) -> Iterator[Stretch]:
    """Yield what came before, the blocks, and the share of the run that they cover."""
    # Within a step, activations come and go. Between steps, like is compared with like.
    between = [s for s in samples if not s.get("in_step") and s["step"] >= _WARM_UP_STEPS]
    if between:
        steps = between[-1]["step"]
        yield from _cut(between, "step", steps, _STRETCHES[:1])
        # Growth that comes once an epoch, in a run of few epochs.
        epochs = [list(group) for _, group in itertools.groupby(between, lambda s: s["epoch"])]
        if 4 <= len(epochs) <= 12:
            yield [], epochs[len(epochs) > 4 :], _STRETCHES[0]
        yield from _cut(between, "step", steps, _STRETCHES[1:])
    # One long step, or a fit's validation, whose steps are not counted.
    last_step = [s for s in samples if s["step"] == samples[-1]["step"]]
    validation = [s for s in last_step if not s.get("in_step")]
    last_step = validation if len(validation) > 2 else [s for s in last_step if s.get("in_step")]
    if last_step:
        seconds = last_step[-1]["time"] - last_step[0]["time"]
        before = [s for s in samples if s["time"] < last_step[0]["time"]]
        for earlier, blocks, _ in _cut(last_step, "time", seconds, (1.0, 0.4, 0.15)):
            yield before + earlier, blocks, 0.0


def _cut(
    samples: list[Record], axis: str, length: float, shares: tuple[float, ...]
) -> Iterator[Stretch]:
    places = [sample[axis] for sample in samples]
    for share in shares:
        starts = [places[-1] - length * share * (1 - n / _BLOCKS) for n in range(_BLOCKS)]
        edges = [*(bisect.bisect_left(places, start) for start in starts), len(samples)]
        yield samples[: edges[0]], [samples[a:b] for a, b in itertools.pairwise(edges)], share


def _rises_steadily(floors: list[int], least: float) -> bool:
    rises = [after - before for before, after in itertools.pairwise(floors)]
    mean = sum(rises) / len(rises)
    return (
        sum(rises) >= least
        and min(rises) >= _LEAST_RISE * mean
        and rises[-1] >= _LEAST_LAST_RISE * mean
        and sum(rises[-2:]) >= _LEAST_LAST_TWO_RISES * mean
    )
