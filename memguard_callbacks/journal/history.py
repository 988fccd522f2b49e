"""One run's records, bounded in number however long it lasts."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeAlias

Record: TypeAlias = dict[str, Any]
"""One line of a journal, as JSON holds it."""

FORMAT = "memguard-journal"
VERSION = 1

MOST_SAMPLES = 1000
MOST_EVENTS = 400
_RECENT_SAMPLES = 200
_PERIODS = 200


class History:
    """The same whether it is being recorded or has been read from a file.

    Attributes:
        peaks: The highest of each "_used" and "_peak" figure, dropped samples included.
        event_counts: Events by kind, dropped ones included.
        memory: The latest breakdown of a step's memory.
    """

    def __init__(self, start: Record) -> None:
        self.start = start
        self.samples: list[Record] = []
        self.events: list[Record] = []
        self.memory: Record | None = None
        self.end: Record | None = None
        self.peaks: dict[str, int] = {}
        self.event_counts: Counter[str] = Counter()
        self.path: str | None = None

    def add(self, record: Record) -> None:
        if record["type"] == "sample":
            self.samples.append(record)
            self._raise_peaks(record)
        elif record["type"] == "event":
            self.events.append(record)
            self.event_counts[record["kind"]] += 1
        elif record["type"] == "dropped":
            self._raise_peaks(record["peaks"])
            self.event_counts.update(record["events"])
        elif record["type"] == "memory":
            self.memory = record
        elif record["type"] == "end":
            self.end = record

    def thin(self) -> bool:
        """Drop samples or events if there are too many, and return whether any were dropped."""
        if len(self.samples) > MOST_SAMPLES:
            old, recent = self.samples[:-_RECENT_SAMPLES], self.samples[-_RECENT_SAMPLES:]
            self.samples = [*extremes(old, _PERIODS), *recent]
        elif len(self.events) > MOST_EVENTS:
            self.events = _first_and_last_of_each_kind(self.events)
        else:
            return False
        return True

    def records(self) -> Iterator[Record]:
        yield self.start
        dropped = self.event_counts - Counter(event["kind"] for event in self.events)
        yield {
            "type": "dropped",
            "time": self.start["time"],
            "peaks": self.peaks,
            "events": dropped,
        }
        yield from sorted((*self.samples, *self.events), key=lambda record: record["time"])
        yield from filter(None, (self.memory, self.end))

    def _raise_peaks(self, figures: Record) -> None:
        for key, value in figures.items():
            if key.endswith(("_used", "_peak")) and value >= self.peaks.get(key, 0):
                self.peaks[key] = value


def trainer_name(start: Record) -> str:
    """Return the trainer's name, or make it from the framework where the journal lacks it."""
    in_0_2_1 = {"keras": f"Keras on {start['backend']}", "lightning": "Lightning"}
    return str(start.get("trainer") or in_0_2_1.get(start["framework"], start["framework"]))


def extremes(samples: list[Record], periods: int, key: str = "host_used") -> Iterator[Record]:
    """Return each period's highest sample, and its lowest between steps."""
    first = min(sample["time"] for sample in samples)
    length = (max(sample["time"] for sample in samples) - first) / periods or 1
    # Sorted, since a clock that is set back would otherwise start periods without end.
    ordered = sorted(samples, key=lambda sample: sample["time"])
    for _, group in itertools.groupby(ordered, lambda sample: (sample["time"] - first) // length):
        members = list(group)
        floor = min(members, key=lambda sample: (sample.get("in_step", False), sample.get(key, 0)))
        peak = max(members, key=lambda sample: sample.get(key, 0))
        yield from (sample for sample in members if sample is floor or sample is peak)


def _first_and_last_of_each_kind(events: list[Record]) -> list[Record]:
    kinds = {event["kind"] for event in events}
    each = max(MOST_EVENTS // 4 // len(kinds), 1)
    kept: set[int] = set()
    for kind in kinds:
        places = [place for place, event in enumerate(events) if event["kind"] == kind]
        kept.update(places[:each], places[-each:])
    return [events[place] for place in sorted(kept)]
