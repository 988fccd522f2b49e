"""Finds the runs that were ranks of one job, and the fullest of them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from memguard_callbacks.journal.files import UnreadableJournal, load, load_ends
from memguard_callbacks.journal.history import History, Record
from memguard_callbacks.report.summary import RunSummary
from memguard_callbacks.sizes import format_size

# Ranks start between two barriers, but their machines' clocks differ.
_START_SECONDS = 60
_WORST_FIRST = ("killed", "failed", "interrupted", "stopped", "running", "finished")
_RANKS_LISTED = 16


class Job:
    """The ranks of one fit, evaluation or prediction. Most jobs have one."""

    def __init__(self, first: RunSummary) -> None:
        self.ranks = [first]

    @property
    def fullest(self) -> RunSummary:
        return max(self.ranks, key=_fullness) if len(self.ranks) > 1 else self.ranks[0]

    @property
    def status(self) -> str:
        return self.worst.status

    @property
    def worst(self) -> RunSummary:
        """Return the rank whose end best explains the job's, preferring one that ran out."""

        def badness(run: RunSummary) -> tuple[bool, int, bool]:
            ran_out = run.kill_cause == "memory_limit" or bool((run.error or {}).get("resource"))
            followed = run.history.event_counts["rank_failed"] > 0
            order = _WORST_FIRST.index(run.status) if run.status in _WORST_FIRST else 0
            return ran_out and not followed, -order, run is fullest

        fullest = self.fullest
        return max(self.ranks, key=badness)

    @property
    def title(self) -> str:
        first = self.ranks[0]
        return first.title if len(self.ranks) == 1 else first.title_with(f"{len(self.ranks)} ranks")

    @property
    def story(self) -> list[str]:
        worst, fullest = self.worst, self.fullest
        if len(self.ranks) == 1:
            return worst.story
        first, *rest = worst.story
        sentences = [first if worst.status == "finished" else f"Rank {worst.rank}: {first}", *rest]
        return [*sentences, f"The fullest was rank {fullest.rank}, whose peaks follow."]

    @property
    def counts(self) -> list[tuple[str, str]]:
        if len(self.ranks) == 1:
            return self.ranks[0].counts
        listed = sorted(self.ranks, key=_fullness, reverse=True)[:_RANKS_LISTED]
        return [(f"Rank {run.rank}", _in_brief(run)) for run in self.ranks if run in listed]

    @property
    def events(self) -> list[Record]:
        if len(self.ranks) == 1:
            return self.ranks[0].history.events
        events = (
            {**event, "message": f"Rank {run.rank}: {event['message']}"}
            for run in self.ranks
            for event in run.history.events
        )
        return sorted(events, key=lambda event: event["time"])

    @property
    def event_count(self) -> int:
        return sum(run.history.event_counts.total() for run in self.ranks)

    def to_dict(self, runs: list[RunSummary]) -> dict[str, Any]:
        return {
            "status": self.status,
            "runs": [runs.index(run) for run in self.ranks],
            "fullest_rank": self.fullest.rank,
        }

    def takes(self, run: RunSummary) -> bool:
        return all(_are_ranks(other.history.start, run.history.start) for other in self.ranks)


def jobs_of(runs: Iterable[RunSummary]) -> list[Job]:
    """Group runs, given oldest first, into the jobs that they are ranks of."""
    jobs: list[Job] = []
    latest: dict[str, Job] = {}
    for run in runs:
        job = latest.get(meeting := _meeting(run.history.start))
        if run.rank is None:
            jobs.append(Job(run))
        elif job and job.takes(run):
            job.ranks = sorted([*job.ranks, run], key=lambda member: member.rank or 0)
        else:
            latest[meeting] = Job(run)
            jobs.append(latest[meeting])
    return jobs


def with_other_ranks(histories: list[History]) -> list[History]:
    """Add the journals that lie beside these runs' own, and come from the same jobs."""
    shared = [h for h in histories if h.path and (h.start.get("world_size") or 1) > 1]
    known = {os.path.realpath(history.path or "") for history in shared}
    others = []
    for folder in {Path(path).parent for path in known}:
        for path in folder.glob("*.jsonl"):
            if str(path) in known:
                continue
            with suppress(UnreadableJournal, OSError):
                start, _ = load_ends(path)
                if any(_are_ranks(h.start, start) for h in shared):
                    others.append(load(path)[0])
    return sorted([*histories, *others], key=lambda history: history.start["time"])


def _are_ranks(start: Record, other: Record) -> bool:
    is_close = abs(start["time"] - other["time"]) < _START_SECONDS
    return (
        is_close and start.get("rank") != other.get("rank") and _meeting(start) == _meeting(other)
    )


def _meeting(start: Record) -> str:
    return repr([start.get(key) for key in ("rendezvous", "world_size", "framework", "task")])


def _fullness(run: RunSummary) -> tuple[float, float]:
    shares = [peak.share for peak in run.peaks if peak.gauge.kind == "device"]
    limit = next((peak.limit for peak in run.peaks if peak.gauge.kind == "host"), None)
    return max(shares, default=0.0), _own_host_peak(run) / (limit or 1)


def _own_host_peak(run: RunSummary) -> int:
    """Return a rank's peak without its descendants, which may include the other ranks."""
    samples = run.history.samples
    return max((s.get("host_used", 0) - s.get("host_workers", 0) for s in samples), default=0)


def _in_brief(run: RunSummary) -> str:
    devices = [peak for peak in run.peaks if peak.gauge.kind == "device"]
    parts = [run.status, f"own host memory {format_size(_own_host_peak(run))}"]
    parts += [f"device {max(devices, key=lambda peak: peak.share)}"] if devices else []
    return "; ".join([*parts, *(f"{label.lower()} {value}" for label, value in run.counts)])
