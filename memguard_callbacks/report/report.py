"""The report on a guard's runs, or on a folder of journals."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from memguard_callbacks.escaping import printable
from memguard_callbacks.journal.files import load_folder
from memguard_callbacks.journal.history import History, Record
from memguard_callbacks.paths import local_path
from memguard_callbacks.report.html import fragment, page
from memguard_callbacks.report.jobs import Job, jobs_of
from memguard_callbacks.report.summary import RunSummary
from memguard_callbacks.report.wording import position
from memguard_callbacks.sizes import MIB, format_size

_ROUTINE_RUNS_SHOWN = 5
_EVENTS_SHOWN = 12


class Report:
    """A summary of some runs. It prints as text, shows as HTML in a notebook, and can be saved.

    Attributes:
        runs: A summary of each run, oldest first. Each rank has its own.
        jobs: The same runs, with the ranks of each job together.
        notes: What was left out, and why.
        later_events: Those since the last run.
    """

    def __init__(
        self,
        histories: Sequence[History],
        notes: Sequence[str] = (),
        later_events: Sequence[Record] = (),
    ) -> None:
        self.runs = [RunSummary(history) for history in histories]
        self.jobs = jobs_of(self.runs)
        self.notes = list(notes) if histories else ["No runs to report.", *notes]
        self.later_events = list(later_events)

    @classmethod
    def of_folder(cls, folder: str | os.PathLike[str]) -> "Report":
        histories, notes = load_folder(folder)
        if not histories and not notes:
            notes = [f"{os.fspath(folder)} has no journals (*.jsonl). Is it the guard's log_dir?"]
        return cls(histories, notes)

    @property
    def processes(self) -> list[list[RunSummary]]:
        """Return the runs, grouped by the process that ran them."""
        groups: dict[str, list[RunSummary]] = {}
        for run in self.runs:
            identity = [run.history.start.get(key) for key in ("host", "pid", "process_start")]
            groups.setdefault(repr(identity), []).append(run)
        return list(groups.values())

    @property
    def advice(self) -> list[str]:
        """Return the advice of all runs without repeats, the latest run's first."""
        advice = [line for run in reversed(self.runs) for line in run.advice]
        advice += filter(None, map(_growth_between_fits, self.processes))
        return list(dict.fromkeys(advice))

    def shown(self) -> tuple[list[Job], list[str]]:
        """Return the jobs worth a paragraph each, and the notes that go under them."""
        routine = [
            job
            for job in self.jobs
            if all(run.history.start["task"] != "fit" and run.is_uneventful for run in job.ranks)
        ]
        hidden = set(routine[:-_ROUTINE_RUNS_SHOWN])
        notes = [f"Since then: {event['message']}" for event in self.later_events] + self.notes
        if hidden:
            notes.append(f"{len(hidden):,} uneventful evaluations and predictions are not listed.")
        return [job for job in self.jobs if job not in hidden], notes

    def to_dict(self) -> dict[str, Any]:
        runs = [run.to_dict() for run in self.runs]
        rest = {"advice": self.advice, "notes": self.notes, "later_events": self.later_events}
        jobs = [job.to_dict(self.runs) for job in self.jobs if len(job.ranks) > 1]
        return {"runs": runs, "jobs": jobs, **rest}

    def to_html(self) -> str:
        """Return the report as one self-contained HTML page."""
        return page(self._repr_html_())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the report to a file, and return its path.

        Args:
            path: Its ending chooses the format: .html, .json or .txt. Missing folders are made.
        """
        file = Path(local_path(path, "path"))
        if file.suffix.lower() in (".html", ".htm"):
            content = self.to_html()
        elif file.suffix.lower() == ".json":
            content = json.dumps(self.to_dict(), indent=2)
        elif file.suffix.lower() == ".txt":
            content = str(self)
        else:
            raise ValueError(f"The name must end in .html, .json or .txt. Received: {str(path)!r}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content + "\n", encoding="utf-8")
        return file

    def _repr_html_(self) -> str:
        shown, notes = self.shown()
        return fragment(
            advice=self.advice, processes=self.processes, jobs=self.jobs, shown=shown, notes=notes
        )

    def __repr__(self) -> str:
        jobs, notes = self.shown()
        paragraphs = [list(_job_lines(job)) for job in jobs]
        if advice := self.advice:
            paragraphs.append(["What to change", *(f"  - {line}" for line in advice)])
        paragraphs += [notes] if notes else []
        return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs)


def _job_lines(job: Job) -> Iterator[str]:
    run = job.fullest
    yield f"{run.started}  {job.title}: {job.status}"
    yield from (f"  {sentence}" for sentence in job.story)
    rows = [*((peak.gauge.label, f"peak {peak}") for peak in run.peaks), *job.counts]
    width = max((len(label) for label, _ in rows), default=0)
    yield from (f"  {label:{width}}  {value}" for label, value in rows)
    if breakdown := job.worst.breakdown:
        yield from (f"  {line}" for line in breakdown.lines())
    events = job.events[:_EVENTS_SHOWN]
    for event in events:
        where = f" at {position(event, run.history.start['task'])}" if event.get("step") else ""
        yield f"  [{event['kind']}{where}] {event['message']}"
    if more := job.event_count - len(events):
        yield f"  ... and {more:,} more events"


def _growth_between_fits(runs: list[RunSummary]) -> str | None:
    fits = [run.history for run in runs if run.history.start["task"] == "fit"]
    # The first fit loads libraries and fills caches, so the second always starts higher.
    starts = [fit.samples[0].get("host_used", 0) for fit in fits[1:] if fit.samples]
    rises = [after - before for before, after in itertools.pairwise(starts)]
    if len(rises) < 2 or min(rises) < 16 * MIB:
        return None
    has_folds = any(fit.start.get("fold") for fit in fits)
    reset = "loop with guard.folds(...), or call guard.new_fold() before building each model"
    remedy = "drop what you keep of earlier folds" if has_folds else reset
    mean = format_size(sum(rises) / len(rises))
    return f"Each fit began with about {mean} more host memory in use than the last: {remedy}."
