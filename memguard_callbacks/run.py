"""One guarded `fit`, evaluation or prediction: its position, its samples and its end."""

import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeAlias

from memguard_callbacks.events import EventLog, in_brief, log_errors, note_fault
from memguard_callbacks.interrupts import interrupts_kept
from memguard_callbacks.probes.sampling import Sample, Sampler
from memguard_callbacks.settings import Settings
from memguard_callbacks.trainer_view import Task, TrainerView

_WATCH_SECONDS = 0.25
_open_runs: set["Run"] = set()


class Clock(Protocol):
    """The part of the `time` module that a run reads."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...


class MemoryPressure(Protocol):
    """What the rescue needs of the watch over host memory. See `watch.pressure.Pressure`."""

    room: int
    save_bytes: Callable[[], int]
    steps_between_chances: int

    def is_running_out(self) -> bool:
        """Return whether host memory will soon reach its limit."""


class Run:
    """What every feature of the guard attaches to. An adapter makes one, starts it and closes it.

    Attributes:
        trainer: The adapter's view of the trainer. Gone once the run has ended.
        backend: "tensorflow", "jax" or "torch".
        task: "fit", "evaluate" or "predict".
        fold: The fold under way, from 1; None outside a fold loop.
        rank, world_size: This process's place in a job of several; None outside one.
        job_pid: The process that the user started: this one, or a spawned rank's parent.
        fit_key: The same for each run of one fit, where the rescue knows it.
        epoch: The epoch under way, from 0.
        step: Steps begun in this run; during a fit, training steps only.
        all_steps: The same with a fit's validation steps.
        causes: Explains an OOM.
        clock: Tells the time to all that is paced or has a deadline.
        sampler: Reads the probes, for the logged keys and for the journal.
        pressure: Follows the room in host memory, unless that watch is off.
        recovered_steps: Steps that needed a remedy, by phase.
        has_torn_weights: Set by whoever gives up on a step that has left the weights or the
            optimizer's state half updated or dead, so that they are not saved.
        latest_saves: The path that each of the user's savers has last written.
        overwritten_files: The latest that the script has saved in place, past the disk guard.
        status: "running", then "finished", "stopped", "failed" or "interrupted".
        stopped_for: Why the guard ends the fit early, if it does.
        status_if_abandoned: The status to end with if the framework exits without a hook.
        error: The exception that ends the run, where known. Set only while `cleanup` unwinds.
        cleanup: Unwound when the run ends, however it ends, perhaps on the watcher thread.
        on_start: Called once the adapter has attached all its parts.
        on_tick: Called on the watcher thread, four times a second.
        on_step: Called on the training thread before each step.
        on_epoch_end: Called on the training thread, before the user's callbacks.
        on_error: Called with the exception that ends the run, before `cleanup` unwinds.
        interruption: Set by a listener, and called once after them all. It may raise.
    """

    def __init__(
        self,
        settings: Settings,
        log: EventLog,
        trainer: TrainerView,
        task: Task,
        clock: Clock = time,
        sampler: Sampler | None = None,
    ) -> None:
        from memguard_callbacks.causes import Causes  # Not at the top, to keep the import quick.

        self.settings = settings
        self.log = log
        self.trainer = trainer
        self.backend = trainer.backend
        self.task = task
        self.fold: int | None = None
        self.rank: int | None = None
        self.world_size: int | None = None
        self.job_pid = os.getpid()
        self.fit_key: str | None = None
        self.epoch = 0
        self.step = self.all_steps = 0
        self.clock = clock
        self.sampler = sampler or Sampler(self.backend, settings.host_limit)
        self.causes = Causes(trainer, task, self.sampler, settings.spill_dir)
        self.pressure: MemoryPressure | None = None
        self.has_torn_weights = False
        self.overwritten_files: list[str] = []
        self.latest_saves: dict[Hashable, str] = {}
        self.recovered_steps: dict[str, int] = {}
        self.status = "running"
        self.stopped_for: str | None = None
        self.status_if_abandoned = "failed"
        self.error: BaseException | None = None
        self.cleanup = ExitStack()
        self.on_start: list[Callable[[], None]] = []
        self.on_tick: list[Callable[[], None]] = []
        self.on_step: list[Callable[[], None]] = []
        self.on_epoch_end: list[Callable[[], None]] = []
        self.on_error: list[Callable[[BaseException], None]] = []
        self.interruption: Callable[[], None] | None = None
        self._still_running: Callable[[], bool] | None = None
        self._host_peak = self._recovered_in_epoch = 0
        self._unlogged: Sample | None = None
        self._sample_due = clock.monotonic() + settings.sample_seconds
        self._said: set[Hashable] = set()
        self._untold: dict[str, str] | None = {}  # Features that went off before the start.
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._pid = os.getpid()
        _open_runs.add(self)

    @property
    def is_main_process(self) -> bool:
        return not self.rank

    def take_place(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        if world_size > 1:
            self.log.rank = rank
            self.cleanup.callback(setattr, self.log, "rank", None)

    def start(self, still_running: Callable[[], bool] | None = None) -> None:
        """Notify the `on_start` listeners and start the watcher thread.

        Args:
            still_running: Polled to end the run, for a framework that can exit without a hook.
        """
        self._still_running = still_running
        self._notify(self.on_start)
        with self.feature("sampling within steps"):
            threading.Thread(target=self._watch, name="memguard", daemon=True).start()
        untold, self._untold = self._untold, None
        if untold:
            self._tell_off(untold)

    @contextmanager
    def feature(self, name: str) -> Iterator[None]:
        """Contain a fault in the block, and tell the user that it has cost them a feature.

        Args:
            name: The feature in the user's words, such as "the disk guard" or "time_limit".
        """
        try:
            yield
        except Exception as error:
            self.turn_off(name, error)

    def turn_off(self, name: str, reason: str | Exception) -> None:
        """Tell the user once that a feature is off. Before `start`, all share one event."""
        if isinstance(reason, Exception):
            note_fault(name, reason)
            reason = f"it failed with this {self.trainer.name} ({in_brief(reason)})"
        if self.is_first(("off", name)):
            if self._untold is None:
                self._tell_off({name: reason})
            else:
                self._untold[name] = reason

    def _tell_off(self, reasons: dict[str, str]) -> None:
        message = "".join(f"{name} is off: {reason}. " for name, reason in reasons.items())
        message += "The run goes on."
        quiet = bool(self.rank) or self.log.has_said(message)
        self.log.record("unguarded", message, quiet=quiet, features=list(reasons))

    def is_first(self, key: Hashable) -> bool:
        """Return True once in a run for each key."""
        is_new = key not in self._said
        self._said.add(key)
        return is_new

    def has_been(self, key: Hashable) -> bool:
        """Return whether `is_first` has been asked about this key."""
        return key in self._said

    def record_once(self, key: Hashable, kind: str, message: str, **details: Any) -> None:
        """Record an event, unless this run has recorded one of its kind under the same key."""
        if self.is_first((kind, key)):
            self.log.record(kind, message, **details)

    def sample(self) -> Sample:
        """Take a sample for the logs."""
        with self._lock:
            sample = self.sampler.read()
            if sample.host:
                sample.host_peak = self._host_peak = max(self._host_peak, sample.host.used)
            sample.fold, sample.recovered_steps = self.fold, self._recovered_in_epoch
        return sample

    def begin_step(self, counted: bool = True) -> Sample | None:
        """Count a new step, and return the sample taken since the last was logged, if any."""
        self._notify(self.on_step)
        if self.interruption:
            self._interrupt()
        if self.all_steps >= self.causes.due_step:
            with log_errors("measuring memory"):
                self.causes.follow(self.all_steps, self.step)
        self.all_steps += 1
        self.step += counted
        sample, self._unlogged = self._unlogged, None
        return sample

    def steps_left(self) -> float:
        """Return the steps left in a fit's plan, or infinity where that is unknown."""
        if self.task != "fit":
            return math.inf
        epoch_steps, epochs, steps = self.trainer.planned_length(self.step)
        if math.isinf(epoch_steps):
            return steps - self.step
        left = epoch_steps * (epochs - self.epoch) - self.trainer.steps_done_in_epoch()
        return max(min(left, steps - self.step), 0)

    def earlier_steps(self, phase: str) -> int:
        """Return how many steps of this phase came before the one under way."""
        is_counted = self.task != "fit" or phase == "training"
        return (self.step if is_counted else self.all_steps - self.step) - 1

    def count_recovered(self, phase: str) -> None:
        self.recovered_steps[phase] = self.recovered_steps.get(phase, 0) + 1
        self._recovered_in_epoch += 1

    def end_epoch(self) -> Sample:
        sample = self.sample()
        self._host_peak = self._recovered_in_epoch = 0
        self._notify(self.on_epoch_end)
        self._interrupt()
        return sample

    @interrupts_kept()
    def close(self, error: BaseException | None = None, *, status: str | None = None) -> None:
        with self._lock:
            if self.status != "running":
                return
            self.status = status or _status_after(error)
            self.error = error
            self._closed.set()
            for listener in self.on_error if error is not None else ():
                with log_errors("handling the run's error"):
                    listener(error)  # type: ignore[arg-type]
            with log_errors("ending the run"):
                self.cleanup.close()
            # All of these may hold the user's model.
            self.error = self._still_running = None
            del self.trainer
            self.causes.close()
            self.on_start, self.on_tick, self.on_step, self.on_epoch_end = [], [], [], []
            self.on_error, self.pressure = [], None
            _open_runs.discard(self)
        self._interrupt()

    def close_if_abandoned(self) -> None:
        still_running = self._still_running
        if still_running and not still_running():
            self.close(status=self.status_if_abandoned)

    def _interrupt(self) -> None:
        interruption, self.interruption = self.interruption, None
        if interruption:
            interruption()

    def tick(self) -> None:
        """Do the watcher thread's work once."""
        with log_errors("sampling"):
            self.close_if_abandoned()
            if self.status == "running" and self.clock.monotonic() >= self._sample_due:
                self._sample_due = self.clock.monotonic() + self.settings.sample_seconds
                self._unlogged = self.sample()
        self._notify(self.on_tick)

    def _watch(self) -> None:
        while not self._closed.wait(min(self.settings.sample_seconds, _WATCH_SECONDS)):
            self.tick()

    def _notify(self, listeners: list[Callable[[], None]]) -> None:
        """Call each listener. If one fails, report its object's `feature`, if any, as off."""
        for listener in tuple(listeners):
            try:
                listener()
            except Exception as error:
                name = getattr(getattr(listener, "__self__", None), "feature", None)
                if name and self.status == "running":
                    self.turn_off(name, error)
                else:
                    note_fault("a listener of the run", error)


NewRun: TypeAlias = Callable[[TrainerView, Task], Run]
"""How an adapter gets its run from the guard."""


def close_abandoned_runs() -> None:
    """End the runs whose `fit` has exited unseen, without waiting for their watcher threads."""
    for run in tuple(_open_runs):
        if run._pid == os.getpid():
            run.close_if_abandoned()


def close_runs_at_exit() -> None:
    """End the runs that are still open as Python exits, or they would look killed."""
    close_abandoned_runs()
    for run in tuple(_open_runs):
        if run._pid == os.getpid():
            run.close(status="interrupted")


def _status_after(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    return "failed" if isinstance(error, Exception) else "interrupted"
