"""A guard's memory of its runs: the journal, trends and the report."""

import itertools
import os
from collections import deque
from typing import TYPE_CHECKING

from memguard_callbacks.events import Event, EventLog, log_errors
from memguard_callbacks.journal.rank_journals import Address, Mailbox
from memguard_callbacks.run import Run, close_abandoned_runs
from memguard_callbacks.settings import Settings

# The rest of this package loads with the first run, to keep importing `MemGuard` quick.
if TYPE_CHECKING:
    from memguard_callbacks.journal.history import History
    from memguard_callbacks.report.report import Report
    from memguard_callbacks.watch.monitor import Monitor

_RUNS_KEPT = 100
_RUNS_BETWEEN_PRUNINGS = 10
_runs_begun = itertools.count()


class Recorder:
    """Keeps one guard's runs and events, journals them, and makes its report."""

    def __init__(self, settings: Settings, log: EventLog) -> None:
        self._settings = settings
        self._log = log
        self._open: list[Monitor] = []
        # Apart, so that predictions in a loop don't push the fits out.
        self._fits: deque[History] = deque(maxlen=_RUNS_KEPT)
        self._others: deque[History] = deque(maxlen=_RUNS_KEPT)
        self._run_count = 0
        self._between_runs: deque[Event] = deque(maxlen=_RUNS_KEPT)
        self._has_warned = False
        self.mailbox = Mailbox()
        self.original: Recorder | None = None
        """That of the guard which this one's was copied from. It is given all runs and events."""
        log.listeners.append(self._on_event)

    def attach(self, run: Run, parent: Address | None) -> None:
        """Journal and watch a run. `parent` is the user's process, if it has started this rank."""
        from memguard_callbacks.journal.files import prune
        from memguard_callbacks.watch.monitor import Monitor
        from memguard_callbacks.watch.predecessors import mention_killed

        self.collect_from_ranks()
        monitor = Monitor(run, self._on_fault)
        if parent:
            self._between_runs.clear()  # A fork's copy of the parent's.
        if self._settings.log_dir is not None:
            with log_errors("opening the journal"):
                folder = os.path.abspath(self._settings.log_dir)
                with log_errors("looking for killed runs"):
                    monitor.history.start["mentioned"] = mention_killed(folder, self._log)
                monitor.open_file(folder)
                if monitor.history.path and next(_runs_begun) % _RUNS_BETWEEN_PRUNINGS == 0:
                    prune(folder)
        if parent:
            with log_errors("sending the journal to the parent process"):
                if monitor.history.path:
                    parent.link(monitor.history.path)
                else:
                    monitor.open_file(parent.open())
        self._keep(monitor.history)
        self._open.append(monitor)
        run.cleanup.callback(self._open.remove, monitor)
        while self._between_runs:
            monitor.add_event(self._between_runs.popleft())
        with log_errors("taking the first sample"):
            monitor.start()

    def has_stopped_fits(self) -> bool:
        """Return whether a fit was stopped, and no later run of it has finished."""
        self.collect_from_ranks()
        ends = (history.end for history in self._fits if history.end)
        latest = {end.get("fit") or id(end): end["status"] for end in ends}
        return "stopped" in latest.values()

    def collect_from_ranks(self) -> None:
        """Collect the runs and events of the ranks that this process started."""
        with log_errors("collecting the ranks' journals"):
            for history in self.mailbox.collect():
                self._adopt(history)

    def report(self) -> "Report":
        from memguard_callbacks.report.jobs import with_other_ranks
        from memguard_callbacks.report.report import Report
        from memguard_callbacks.watch.monitor import event_record

        close_abandoned_runs()
        self.collect_from_ranks()
        for monitor in tuple(self._open):
            with log_errors("sampling a run under way"):
                monitor.note_position()
        histories = sorted((*self._fits, *self._others), key=lambda history: history.start["time"])
        notes = []
        if forgotten := self._run_count - len(histories):
            notes.append(f"{forgotten:,} earlier runs are left out.")
        if (forgotten or not histories) and self._settings.log_dir is not None:
            command = f"python -m memguard_callbacks report {self._settings.log_dir}"
            notes.append(f"For all journals, those of other processes too, run `{command}`.")
        with log_errors("reading the other ranks' journals"):
            histories = with_other_ranks(histories)
        return Report(histories, notes, [event_record(event) for event in self._between_runs])

    def _adopt(self, history: "History") -> None:
        from memguard_callbacks.watch.monitor import event_record

        events, earlier = self._log.events, self._between_runs
        events += (Event(r["kind"], r["message"], r["details"], r["time"]) for r in history.events)
        events.sort(key=lambda event: event.time)
        while earlier and earlier[0].time < history.start["time"]:
            history.add({**event_record(earlier.popleft()), "step": 0, "epoch": 0})
        self._keep(history)

    def _keep(self, history: "History") -> None:
        (self._fits if history.start["task"] == "fit" else self._others).append(history)
        self._run_count += 1
        if self.original:
            self.original._keep(history)

    def _on_event(self, event: Event) -> None:
        original = self.original
        while original:
            original._log.events.append(event)
            original = original.original
        if self._open:
            self._open[-1].add_event(event)
        else:  # Such as a fold's reset. It goes into the next run's journal.
            self._between_runs.append(event)

    def _on_fault(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._log.record(
                "journal_unwritable",
                f"The journal can't be written in {self._settings.log_dir!r}"
                f" ({error.strerror or error}). Training goes on, and guard.report() still works."
                " Give log_dir another folder, or None for no files.",
                log_dir=self._settings.log_dir,
            )
