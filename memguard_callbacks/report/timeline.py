"""Draws a resource against its limit over one process's runs, as SVG."""

import itertools
import math
from collections.abc import Iterable, Iterator
from html import escape

from memguard_callbacks.escaping import printable
from memguard_callbacks.journal.history import Record, extremes
from memguard_callbacks.probes.sampling import Gauge
from memguard_callbacks.report.summary import RunSummary

_WIDTH, _HEIGHT = 880, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 866, 40, 212
_CLOCK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)


class Timeline:
    def __init__(self, runs: list[RunSummary], gauge: Gauge) -> None:
        self._runs, self._gauge, self._key = runs, gauge, f"{gauge.name}_used"
        samples = [s for run in runs for s in run.history.samples if self._key in s]
        self._samples = sorted(samples, key=lambda sample: sample["time"])
        self._began = runs[0].history.start["time"]
        self._seconds = max(max(run.last["time"] for run in runs) - self._began, 1e-3)
        peak = max((sample[self._key] for sample in samples), default=0) or 1
        self._limit = gauge.limit(self._samples[-1]) if samples else None
        # Under a distant limit the curve would be a flat line.
        self._limit_fits = self._limit is not None and self._limit <= 5 * peak
        self._top = 1.1 * max(peak, self._limit if self._limit and self._limit_fits else 0)

    def svg(self) -> str:
        if not self._samples:
            return ""
        parts = (self._axes(), self._epochs(), self._curves(), self._limit_line(), self._marks())
        return (
            f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img"'
            f' aria-label="{escape(self._gauge.label)} over time">'
            f"{''.join(itertools.chain(*parts))}</svg>"
        )

    def _x(self, moment: float) -> float:
        share = min(max((moment - self._began) / self._seconds, 0), 1)
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def _y(self, amount: float) -> float:
        return round(_BOTTOM - amount / self._top * (_BOTTOM - _TOP), 1)

    def _axes(self) -> Iterator[str]:
        yield _text(_LEFT, 14, self._gauge.label, "name")
        step = 2 ** max(math.ceil(math.log2(self._top / 5)), 0)
        for amount in range(0, int(self._top) + 1, step):
            y = self._y(amount)
            yield _line(_LEFT, y, _RIGHT, y, "grid")
            yield _text(_LEFT - 8, y + 4, self._gauge.show(amount), "end")
        wanted = self._seconds / 8
        steps = (0.001, 0.01, 0.05, 0.1, 0.2, 0.5, *_CLOCK_STEPS)
        tick = next((s for s in steps if s >= wanted), 86400 * math.ceil(wanted / 86400))
        units = ((86400, "d"), (3600, "h"), (60, "min"), (0, "s"))
        length, unit = next(unit for unit in units if tick >= unit[0])
        for n in range(int(self._seconds / tick) + 1):
            label = f"{n * tick / (length or 1):g} {unit}"
            yield _text(self._x(self._began + n * tick), _BOTTOM + 32, label, "middle")

    def _epochs(self) -> Iterator[str]:
        starts = [
            (self._x(sample["time"]), sample["epoch"] + 1)
            for run in self._runs
            for before, sample in itertools.pairwise(run.history.samples)
            if sample["epoch"] != before["epoch"]
        ]
        for x, epoch in _spaced(starts, 34):
            yield _line(x, _TOP, x, _BOTTOM + 4, "grid")
            yield _text(x, _BOTTOM + 15, str(epoch), "middle faint")
        if starts:
            yield _text(_LEFT - 8, _BOTTOM + 15, "epoch", "end faint")

    def _curves(self) -> Iterator[str]:
        samples = list(extremes(self._samples, 400, self._key))
        yield self._area(samples, self._key, "used")
        workers = f"{self._gauge.name}_workers"
        if any(sample.get(workers, 0) > self._top / 100 for sample in samples):
            yield self._area(samples, workers, "workers")
            yield _text(_LEFT + 190, 14, "of which workers", "workers")
        # What else is under the same limit explains a kill below it.
        taken = [
            f"{self._x(sample['time'])},{self._y(min(limit - room, self._top))}"
            for sample in samples
            if (limit := self._gauge.limit(sample))
            and (room := self._gauge.room(sample)) is not None
        ]
        if self._limit_fits and self._gauge.kind == "host":
            yield f'<polyline class="taken" points="{" ".join(taken)}"/>'
            yield _text(_LEFT + 320, 14, "dotted: all that counts towards the limit", "faint")

    def _area(self, samples: list[Record], key: str, style: str) -> str:
        points = " ".join(f"{self._x(s['time'])},{self._y(s.get(key, 0))}" for s in samples)
        left, right = self._x(samples[0]["time"]), self._x(samples[-1]["time"])
        return (
            f'<polygon class="{style}" points="{left},{_BOTTOM} {points} {right},{_BOTTOM}"/>'
            f'<polyline class="{style}" points="{points}"/>'
        )

    def _limit_line(self) -> Iterator[str]:
        if self._limit:
            label = f"limit {self._gauge.show(self._limit)}"
            if self._limit_fits:
                yield _line(_LEFT, self._y(self._limit), _RIGHT, self._y(self._limit), "limit")
            label += "" if self._limit_fits else ", far above this chart"
            yield _text(_RIGHT, 14, label, "end limit")

    def _marks(self) -> Iterator[str]:
        folds = [
            (self._x(next(runs).history.start["time"]), fold)
            for fold, runs in itertools.groupby(self._runs, lambda r: r.history.start.get("fold"))
            if fold is not None
        ]
        for x, fold in _spaced(folds, 48):
            yield _line(x, _TOP - 18, x, _BOTTOM, "fold")
            yield _text(x + 4, _TOP - 8, f"fold {fold}", "")
        marks = [
            (self._x(event["time"]), (event["kind"], event["message"]))
            for run in self._runs
            for event in run.history.events
            if event["kind"] not in ("fold", "killed_predecessor")
        ]
        marks += [
            (self._x(run.last["time"]), (run.status, " ".join(run.story)))
            for run in self._runs
            if run.status not in ("finished", "running")
        ]
        taken = [-math.inf] * 6  # How far each row of labels is used.
        for x, (kind, message) in sorted(marks):
            width = 7 * len(kind) + 12
            is_flipped = x + width > _WIDTH
            left = x - width if is_flipped else x
            row = next((row for row, end in enumerate(taken) if end < left - 6), None)
            if row is not None:
                taken[row] = left + width
                y = _BOTTOM - 14 - 18 * row
                label = _text(x + (-8 if is_flipped else 8), y + 4, kind, "end" * is_flipped)
                yield (
                    f'<g class="event"><title>{escape(printable(message))}</title>'
                    f'{_line(x, _TOP, x, _BOTTOM, "")}<circle cx="{x}" cy="{y}" r="4"/>{label}</g>'
                )


def _spaced(marks: Iterable[tuple[float, object]], gap: float) -> Iterator[tuple[float, object]]:
    last = -math.inf
    for x, label in marks:
        if x - last >= gap:
            last = x
            yield x, label


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line class="{style}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text class="{style}" x="{x:g}" y="{y:g}">{escape(printable(text))}</text>'
