"""Follows one run: samples it, keeps its history, writes its journal and watches for leaks."""

import atexit
import json
import math
import os
import platform
import threading
from collections.abc import Callable
from datetime import datetime, timezone

from memguard_callbacks.causes.breakdown import Breakdown
from memguard_callbacks.diagnosis import exceptions  # noqa: F401 (loaded before memory is short)
from memguard_callbacks.events import Event, log_errors
from memguard_callbacks.journal.files import JournalFile
from memguard_callbacks.journal.history import FORMAT, VERSION, History, Record
from memguard_callbacks.probes.identity import kernel_memory_kills, process_table, start_time
from memguard_callbacks.probes.sampling import gauges_in
from memguard_callbacks.reasons import MARK
from memguard_callbacks.run import Clock, Run, close_runs_at_exit
from memguard_callbacks.watch.leaks import LeakWatch
from memguard_callbacks.watch.pressure import Pressure, Relief

# So that a short fit has a trend too, its first steps are sampled by their count as well.
_COUNTED_STEPS = 1000
# The calm one still puts a sample into each block of the longest stretch in `trends`.
_STEP_FACTOR, _CALM_STEP_FACTOR = 1.05, 1.2
_LEAST_SECONDS, _SHARE_OF_AGE, _CALM_TIME_FACTOR = 0.2, 0.01, 5
_SAMPLES_COMPARED = 4
_SHARE_OF_LEAST_GROWTH = 1 / 32
_LONGEST_TEXT = 1000

# With the first run, so that it comes before the framework's own handlers.
atexit.register(close_runs_at_exit)


class Pace:
    """How often a run is sampled between steps.

    Attributes:
        step_due, time_due: The next sample is due once either is reached.
    """

    def __init__(self, clock: Clock, longest_seconds: float, counts_steps: bool) -> None:
        self._clock = clock
        self.step_due = self.time_due = 0.0
        self._longest_seconds = longest_seconds
        self._counts_steps = counts_steps
        self._began = self._clock.monotonic()

    def seconds(self, is_calm: bool = False) -> float:
        """Return the time between two samples, which grows with the run's age."""
        age = self._clock.monotonic() - self._began
        seconds = max(age * _SHARE_OF_AGE, _LEAST_SECONDS) * (_CALM_TIME_FACTOR if is_calm else 1)
        return min(seconds, self._longest_seconds)

    def set_next(self, step: int, samples: list[Record]) -> None:
        """Schedule the next sample between steps, later if memory has not been rising."""
        is_calm = not (_has_risen(samples) or _has_risen(samples[:-1]))
        self.time_due = self._clock.monotonic() + self.seconds(is_calm)
        self.step_due = math.inf
        if self._counts_steps and step < _COUNTED_STEPS:
            self.step_due = int(step * (_CALM_STEP_FACTOR if is_calm else _STEP_FACTOR)) + 1


def _has_risen(samples: list[Record]) -> bool:
    """Return whether any resource is higher in the last sample than in the few before it."""
    recent = samples[-_SAMPLES_COMPARED - 1 : -1]
    # Activations would hide a rise between steps.
    if not (recent := [sample for sample in recent if not sample.get("in_step")]):
        return True
    now = samples[-1]
    for gauge in gauges_in(now):
        key = f"{gauge.name}_used"
        highest = max([sample.get(key, 0) for sample in recent])
        if now[key] - highest >= gauge.least_growth(now) * _SHARE_OF_LEAST_GROWTH:
            return True
    return False


class Monitor:
    """Watches one run. `on_fault` is called when its journal can't be written."""

    def __init__(self, run: Run, on_fault: Callable[[OSError], None]) -> None:
        self.history = History(_start_record(run))
        relief = Relief(run)
        self.pressure = run.pressure = Pressure(run, relief, self._note_rise)
        self._error: Record | None = None
        self._leaks = LeakWatch(run, relief)
        self._run = run
        self._on_fault = on_fault
        self._file: JournalFile | None = None
        self._lock = threading.RLock()
        self._is_closed = False
        self._pace = Pace(run.clock, run.settings.sample_seconds, counts_steps=run.task == "fit")
        self._quiet_since = run.clock.monotonic()

    def open_file(self, folder: str) -> None:
        start = self.history.start
        moment = datetime.fromtimestamp(start["time"], timezone.utc).strftime("%Y%m%dT%H%M%S.%fZ")
        path = os.path.join(folder, f"{moment}-{start['pid']}-{start['task']}.jsonl")
        try:
            self._file = JournalFile(path, start)
            self.history.path = path
        except OSError as error:
            self._on_fault(error)

    def start(self) -> None:
        run = self._run
        run.cleanup.callback(self._close)
        run.on_step.append(self._before_step)
        run.on_tick.append(self._within_step)
        run.on_error.append(self._explain)
        run.causes.on_breakdown = self._add_breakdown
        self._before_step()

    def add_event(self, event: Event) -> None:
        self._add({**event_record(event), "step": self._run.step, "epoch": self._run.epoch})

    def note_position(self) -> None:
        """Take a sample, so that a report on this run shows how far it has got."""
        figures = self._run.sampler.read(quickly=True).figures()
        self._add({"type": "sample", **self._position(), "in_step": True, **figures})

    def _before_step(self) -> None:
        pace, step = self._pace, self._run.step
        now = self._quiet_since = self._run.clock.monotonic()
        if step >= pace.step_due or now >= pace.time_due:
            try:
                self._sample()
            finally:  # A fault must not be repeated on every step.
                pace.set_next(step, self.history.samples)
        if now >= self.pressure.due:
            self.pressure.is_running_out()

    def _note_rise(self) -> bool:
        self._sample()
        return self._leaks.hurry(list(self.history.samples), self.pressure.level)

    def _explain(self, error: BaseException) -> None:
        message = str(error).partition(MARK)[0].strip()[:_LONGEST_TEXT]
        verdict = self._run.causes.tell(error)
        self._error = {"type": type(error).__name__, "message": message, **verdict.to_record()}

    def _add_breakdown(self, breakdown: Breakdown) -> None:
        self._add({"type": "memory", **self._position(), **breakdown.to_record()})

    def _within_step(self) -> None:
        self._run.sampler.host.follow_workers()
        self.pressure.note_peak()
        is_long = self._run.clock.monotonic() - self._quiet_since >= 1.2 * self._pace.seconds()
        if is_long or self._jumped():
            self._sample(in_step=True)

    def _jumped(self) -> bool:
        """Return whether free host memory has fallen so far that a sample must record it now."""
        last, now = self.history.samples[-1], self._run.sampler.host.read(quickly=True).figures()
        fall = last["host_available"] - now["host_available"]
        return fall > max(last["host_available"] / 10, last["host_limit"] / 100)

    def _sample(self, **marks: bool) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._quiet_since = self._run.clock.monotonic()
            position, sample = self._position(), self._run.sampler.read(quickly=True)
            self._add({"type": "sample", **position, **marks, **sample.figures()})
            samples = list(self.history.samples)
        # Outside the lock: a warning takes those of logging and of the progress bar.
        self._leaks.check(samples)

    def _position(self) -> Record:
        run = self._run
        splits = {"split_steps": dict(run.recovered_steps)} if run.recovered_steps else {}
        return {"time": round(run.clock.time(), 4), "epoch": run.epoch, "step": run.step, **splits}

    def _add(self, record: Record) -> None:
        with self._lock:
            self.history.add(record)
            thinned = self.history.thin()
            try:
                if self._file and thinned:
                    self._file.replace(self.history.records())
                elif self._file:
                    self._file.append(record)
            except OSError as error:
                self._on_fault(error)

    def _close(self) -> None:
        run = self._run
        end: Record = {"type": "end", "status": run.status}
        if run.status == "stopped":
            end["stopped_for"] = run.stopped_for
        if run.fit_key:
            end["fit"] = run.fit_key
        if self._error:
            end["error"] = self._error
        if run.task == "fit" or run.error or self._run.clock.monotonic() >= self._pace.time_due:
            with log_errors("taking the last sample"):
                self._sample()
                self._leaks.finish(list(self.history.samples))
        with self._lock, log_errors("closing the journal"):
            self._is_closed = True
            self.history.add({**end, **self._position()})
            file, self._file = self._file, None
            if file and self.history.end:
                file.close(self.history.end)


def event_record(event: Event) -> Record:
    details = {key: json.dumps(value, default=str) for key, value in event.details.items()}
    return {
        "type": "event",
        "time": event.time,
        "kind": event.kind,
        "message": event.message[:_LONGEST_TEXT],
        "details": {
            k: json.loads(text) for k, text in details.items() if len(text) <= _LONGEST_TEXT
        },
    }


def _start_record(run: Run) -> Record:
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or ""
    rank = rank if run.rank is None else str(run.rank)
    port = os.environ.get("MASTER_PORT") if rank else None
    return {
        "type": "start",
        "format": FORMAT,
        "version": VERSION,
        "time": run.clock.time(),
        "trainer": run.trainer.name,
        "framework": run.trainer.framework,
        "backend": run.backend,
        "task": run.task,
        "fold": run.fold,
        "rank": int(rank) if rank.isdecimal() else None,
        "world_size": run.world_size,
        "rendezvous": port and f"{os.environ.get('MASTER_ADDR', '')}:{port}",
        "host": platform.node(),
        "pid": os.getpid(),
        "process_start": start_time(os.getpid()),
        "process_table": process_table(),
        "kernel_memory_kills": kernel_memory_kills(),
        "sample_seconds": run.settings.sample_seconds,
    }
