"""The saves of one run: what happens to one that doesn't fit, and what the user is told."""

import threading
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

from memguard_callbacks.events import EventLog, contained
from memguard_callbacks.run import Run
from memguard_callbacks.storage.forecast import DiskWarnings, advice_for_space
from memguard_callbacks.storage.methods import Save, Saved
from memguard_callbacks.storage.predecessor import Predecessors
from memguard_callbacks.storage.space import DiskFull
from memguard_callbacks.storage.writer import Writer

# A callback that saves at every batch would otherwise fill memory with events.
_MAX_EVENTS_IN_A_ROW = 1000


class _Writing(threading.local):
    now = False


_writing = _Writing()


def is_writing() -> bool:
    """Return whether this thread is inside a guarded save, so that a nested call needs no guard."""
    return _writing.now


def write_once(writer: Writer, save: Save) -> Saved:
    before, _writing.now = _writing.now, True
    try:
        return writer.write(save)
    finally:
        _writing.now = before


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
    def __init__(self, run: Run) -> None:
        self.run = run
        self.writer = Writer(run.log, run.settings.spill_dir)
        self.warnings = DiskWarnings(run)
        self._series: dict[Hashable, _Series] = {}
        self._predecessors = Predecessors(run.log)

    @property
    def skips(self) -> bool:
        return self.run.settings.on_disk_full == "skip"

    def write(self, save: Save, series: Hashable) -> Saved:
        """Write a save for the callback `series`. Pass a DiskFull that it raises to `note_full`."""
        saved = write_once(self.writer, save)
        with contained("noting a save"):
            state = self._series.setdefault(series, _Series())
            state.skipped_in_a_row, self.run.latest_saves[series] = 0, save.path
            if saved.spilled_to:
                report_spill(self.run.log, save.path, saved.spilled_to, quiet=state.has_spilled)
                state.has_spilled = True
            self.warnings.note_save(series, save.path, saved.size)
        return saved

    def note_full(self, full: DiskFull, series: Hashable, is_users_call: bool = False) -> None:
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

    def report_best_unsaved(
        self, series: Hashable, monitor: str, best: float, saved: float | None
    ) -> None:
        self._series.pop(series, None)
        instead = "none was saved" if saved is None else f"the best one saved has {saved:.6g}"
        self.run.log.record(
            "not_on_disk",
            f"the best weights ({monitor} {best:.6g}) are not on disk: their checkpoint did not"
            f" fit, and {instead}.",
            monitor=monitor,
        )

    def finish(self) -> None:
        """Tidy up at the run's end, and warn of each callback whose last save was skipped."""
        self._settle()
        with contained("freeing spilled files"):
            self.writer.spill.free_unlinked()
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

    def _settle(self) -> None:
        with suppress(ValueError):
            self.run.on_step.remove(self._settle)
        self._predecessors.settle()

    def forget(self, series: Hashable) -> None:
        """Leave `series` out of the closing report."""
        self._series.pop(series, None)
