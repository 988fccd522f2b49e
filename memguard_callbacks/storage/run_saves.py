"""The saves of one run: what happens to one that doesn't fit, and what the user is told."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, SupportsFloat

from memguard_callbacks.events import EventLog, log_errors
from memguard_callbacks.run import Run
from memguard_callbacks.storage.forecast import SavePlanner, advice_for_space
from memguard_callbacks.storage.methods import Save
from memguard_callbacks.storage.predecessor import Predecessors
from memguard_callbacks.storage.space import DiskFull
from memguard_callbacks.storage.writer import Writer

# A callback that saves at every batch would otherwise fill memory with events.
_MAX_EVENTS_IN_A_ROW = 1000


class Monitor(NamedTuple):
    """The metric by which a callback ranks its checkpoints.

    Attributes:
        name: The metric's name.
        is_better: Takes two scores, and tells whether the first is the better.
        best_saved: Returns the best score that is on disk, if any.
    """

    name: str
    is_better: Callable[[float, float], object]
    best_saved: Callable[[], SupportsFloat | None]


def report_skip(log: EventLog, full: DiskFull, sequel: str, quiet: bool = False) -> None:
    message = f"skipped saving {full.filename}: {full.strerror}. {sequel}"
    log.record("save_skipped", message, quiet=quiet, **full.details)


def report_spill(log: EventLog, path: str, folder: str, quiet: bool = False) -> None:
    log.record(
        "save_spilled",
        f"{path} did not fit, so it is a link to a file in {folder}. That folder may not persist"
        " after this session: copy out what you need.",
        quiet=quiet,
        path=path,
        spilled_to=folder,
    )


@dataclass
class _Series:
    skipped_in_a_row: int = 0
    last_skipped: str = ""
    has_spilled: bool = False


class RunSaves:
    """The disk guard of one run, to which its adapter sends all saves.

    A series is any key that stands for one callback's saves. Each series warns of its first skip
    and its first spill, and has a line in the closing report.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.planner = SavePlanner(run)
        self.skips = run.settings.on_disk_full == "skip"
        self._writer = Writer(run.log, run.settings.spill_dir)
        self._series: dict[Hashable, _Series] = {}
        self._best_skipped: dict[Hashable, tuple[float, Monitor]] = {}
        self._predecessors = Predecessors(run.log)

    def recover(self, folders: Iterable[str]) -> None:
        """Finish or clear the saves that killed runs left in these folders."""
        with log_errors("recovering after a kill"):
            self._writer.recovery.recover(*folders)

    def write(self, save: Save, series: Hashable) -> None:
        """Write a save of `series`. Pass a DiskFull that it raises to `skip_or_raise`."""
        written = self._writer.write(save)
        with log_errors("noting a save"):
            state = self._series.setdefault(series, _Series())
            state.skipped_in_a_row, self.run.latest_saves[series] = 0, save.path
            if written.spilled_to:
                report_spill(self.run.log, save.path, written.spilled_to, quiet=state.has_spilled)
                state.has_spilled = True
            self.planner.note_save(series, save.path, written.size)

    def skip_or_raise(self, full: DiskFull, series: Hashable, is_users_call: bool = False) -> None:
        """Record that a save is skipped, or raise its error if `on_disk_full` is "raise".

        Args:
            full: The save's error.
            series: The callback that it belongs to.
            is_users_call: The user's own code asked for it, and will assume that it was written.
        """
        if not self.skips:
            raise full
        if is_users_call:
            self._predecessors.keep(full, self.run.latest_saves.get(series))
            self.run.on_step.append(self._settle)
        state = self._series.setdefault(series, _Series())
        state.skipped_in_a_row += 1
        state.last_skipped = full.filename
        if state.skipped_in_a_row <= _MAX_EVENTS_IN_A_ROW:
            sequel = f"Training goes on. To save again, {advice_for_space(self.run)}."
            report_skip(self.run.log, full, sequel, quiet=state.skipped_in_a_row > 1)

    def note_skipped_score(self, series: Hashable, score: SupportsFloat, monitor: Monitor) -> None:
        """Remember the score of a skipped save, in case none as good is saved by the run's end."""
        with log_errors("noting a skipped score"):
            best = self._best_skipped.get(series)
            if best is None or monitor.is_better(float(score), best[0]):
                self._best_skipped[series] = float(score), monitor

    def forget(self, series: Hashable) -> None:
        """Leave it out of the closing report that the latest saves of `series` were skipped."""
        self._series.pop(series, None)

    def finish(self) -> None:
        """Tidy up at the run's end, and warn of the best and the latest weights not on disk."""
        for series, (score, monitor) in self._best_skipped.items():
            with log_errors("reporting unsaved weights"):
                self._report_if_best(series, score, monitor)
        self._settle()
        with log_errors("freeing spilled files"):
            self._writer.spill.free_unlinked()
        for state in self._series.values():
            if count := state.skipped_in_a_row:
                saves = "save was" if count == 1 else f"{count} saves were"
                self.run.log.record(
                    "not_on_disk",
                    f"the latest weights, which may be the best, are not on disk at"
                    f" {state.last_skipped}: the last {saves} skipped.",
                    path=state.last_skipped,
                )
        self._series.clear()
        self._best_skipped.clear()

    def _report_if_best(self, series: Hashable, skipped: float, monitor: Monitor) -> None:
        instead = "none was saved"
        if (saved := monitor.best_saved()) is not None:
            if not monitor.is_better(skipped, float(saved)):
                return
            instead = f"the best one saved has {float(saved):.6g}"
        self.forget(series)
        self.run.log.record(
            "not_on_disk",
            f"the best weights ({monitor.name} {skipped:.6g}) are not on disk: their checkpoint did"
            f" not fit, and {instead}.",
            monitor=monitor.name,
        )

    def _settle(self) -> None:
        """Put back the checkpoints that the user's code has deleted after a skipped save."""
        with suppress(ValueError):
            self.run.on_step.remove(self._settle)
        self._predecessors.settle()
