"""A guard's memory of its runs: the journal, trends and the report."""

import os
from collections import deque
from typing import TYPE_CHECKING

from memguard_callbacks.events import Event, EventLog, contained
from memguard_callbacks.run import Run
from memguard_callbacks.settings import Settings

# The rest of this package loads with the first run, to keep importing `MemGuard` quick.
if TYPE_CHECKING:
    from memguard_callbacks.journal.history import History
    from memguard_callbacks.journal.monitor import Monitor
    from memguard_callbacks.journal.report import Report

_RUNS_KEPT = 100


class Recorder:
    """One for each guard."""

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
        log.listeners.append(self._on_event)

    def attach(self, run: Run) -> None:
        from memguard_callbacks.journal.monitor import Monitor
        from memguard_callbacks.journal.predecessors import mention_killed

        monitor = Monitor(run, self._on_fault)
        if self._settings.log_dir is not None:
            with contained("opening the journal"):
                folder = os.path.abspath(self._settings.log_dir)
                with contained("looking for killed runs"):
                    monitor.history.start["mentioned"] = mention_killed(folder, self._log)
                monitor.open_file(folder)
        (self._fits if run.task == "fit" else self._others).append(monitor.history)
        self._run_count += 1
        self._open.append(monitor)
        run.cleanup.callback(self._open.remove, monitor)
        while self._between_runs:
            monitor.add_event(self._between_runs.popleft())
        monitor.start()

    def report(self) -> "Report":
        from memguard_callbacks.journal.monitor import event_record
        from memguard_callbacks.journal.report import Report

        histories = sorted((*self._fits, *self._others), key=lambda history: history.start["time"])
        notes = []
        if forgotten := self._run_count - len(histories):
            notes.append(f"{forgotten:,} earlier runs are left out.")
        if (forgotten or not histories) and self._settings.log_dir is not None:
            command = f"python -m memguard_callbacks report {self._settings.log_dir}"
            notes.append(f"For all journals, those of other processes too, run `{command}`.")
        return Report(histories, notes, [event_record(event) for event in self._between_runs])

    def _on_event(self, event: Event) -> None:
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
