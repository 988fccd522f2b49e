"""Keeps a `ModelCheckpoint`'s records true when its saves are skipped, spilled or still queued.

The callback updates its records, saves, and deletes the file that drops out. An asynchronous
plugin returns before the write, so both the deletion and the truth have to wait for it.
"""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from memguard_callbacks.adapters.lightning.checkpoints.last_links import LastLinks
from memguard_callbacks.adapters.lightning.checkpoints.plans import TOP_K
from memguard_callbacks.aliases import Array
from memguard_callbacks.patching import Function
from memguard_callbacks.storage.files import is_real_file, spilled_file
from memguard_callbacks.storage.run_saves import Monitor, RunSaves
from memguard_callbacks.storage.space import DiskFull
from memguard_callbacks.storage.spill import free

if TYPE_CHECKING:
    import pytorch_lightning as pl

State = Literal["queued", "written", "skipped"]
Scores = dict[str, Array]
"""By path. A score is None where the callback monitors nothing."""
_RECORD_WAIT_SECONDS = 5.0


@dataclass(eq=False)
class Entry:
    """One checkpoint in a callback's records, and the one whose place it took."""

    path: str
    score: Array | None = None
    state: State = "written"
    replaced: Entry | None = None
    is_rotated_out: bool = False
    is_recorded: threading.Event = field(default_factory=threading.Event)

    def fallback(self) -> Entry | None:
        """Return the entry that it replaced, looking past those that were never written."""
        entry = self.replaced
        while entry and entry.state == "skipped":
            entry = entry.replaced
        return entry

    def to_be_deleted(self) -> tuple[str, ...]:
        """Return the file that this queued save rotates out, which Lightning would have deleted."""
        self.is_recorded.wait(_RECORD_WAIT_SECONDS)
        old = self.fallback()
        return (old.path,) if old and old.is_rotated_out and old.path != self.path else ()


class Rotation:
    """The top-k files, or the last file, of one callback."""

    def __init__(
        self, callback: pl.callbacks.ModelCheckpoint, method: str, saves: RunSaves
    ) -> None:
        self.callback = callback
        self.series = (id(callback), method)
        self.is_top_k = method == TOP_K
        self.spared: list[str] = []  # Rotated out, but kept as the last files on their disk.
        self._saves = saves
        self._entries: dict[str, Entry] = {}
        self._before: dict[str, object] = {}
        self._kept_before: Scores = {}

    def kept(self) -> Scores:
        """Return the files that the callback believes it has, with their scores."""
        callback = self.callback
        if self.is_top_k and callback.monitor:
            return dict(callback.best_k_models)
        path = callback.best_model_path if self.is_top_k else callback.last_model_path
        return {path: None} if path else {}

    def begin(self) -> None:
        self._before = {**vars(self.callback), "best_k_models": dict(self.callback.best_k_models)}
        self._kept_before = self.kept()

    def undo(self, path: str) -> None:
        """Return the records to what they were at `begin`, since `path` was not written."""
        self._note_skipped(self.kept().get(path))
        vars(self.callback).update(self._before)

    def queue(self, path: str) -> Entry:
        """Return an entry for the save that the callback has just put in its records."""
        now, before = self.kept(), self._kept_before
        old = path if path in before else next((p for p in before if p not in now), None)
        replaced = (self._entries.pop(old, None) or Entry(old, before[old])) if old else None
        self._entries[path] = Entry(path, now.get(path), "queued", replaced)
        return self._entries[path]

    def strike(self, entry: Entry) -> None:
        """Take a queued save that was skipped out of the records, and put back what it replaced."""
        self._note_skipped(entry.score)
        kept = self.kept()
        if self._entries.get(entry.path) is not entry or entry.path not in kept:
            return  # A later save has taken its place, and answers for what it replaced.
        del kept[entry.path], self._entries[entry.path]
        if fallback := entry.fallback():
            kept[fallback.path], self._entries[fallback.path] = fallback.score, fallback
        self._keep(kept)

    def _note_skipped(self, score: Array | None) -> None:
        callback = self.callback
        if score is not None:
            is_better = operator.gt if callback.mode == "max" else operator.lt
            monitor = Monitor(callback.monitor, is_better, lambda: callback.best_model_score)
            self._saves.note_skipped_score(self.series, score, monitor)

    def _keep(self, kept: Scores) -> None:
        callback = self.callback
        if not self.is_top_k:
            callback.last_model_path = next(iter(kept), "")
            return
        if not callback.monitor:
            callback.best_model_path = next(iter(kept), "")
            return
        ranked = sorted(kept, key=lambda path: float(kept[path]), reverse=callback.mode == "max")
        callback.best_k_models = kept
        callback.best_model_path = ranked[0] if ranked else ""
        callback.best_model_score = kept.get(callback.best_model_path)
        callback.kth_best_model_path = ranked[-1] if ranked else ""
        callback.kth_value = kept.get(callback.kth_best_model_path, callback.kth_value)

    def mend_last_saved(self) -> None:
        """Have `save_last="link"` go on, after a skip, from a checkpoint that was written."""
        callback = self.callback
        if callback._last_checkpoint_saved not in (callback.last_model_path, *self.kept()):
            callback._last_checkpoint_saved = callback.best_model_path
        if callback.save_last == "link" and not callback._last_checkpoint_saved:
            callback.last_model_path = ""


class CurrentSave(threading.local):
    """The save that this thread is in the middle of.

    Attributes:
        rotation: That of the callback which asked for it. None if the user did.
        path: Its path, once the trainer has been called.
        entry: Its record, if it has been queued.
        is_collecting: A DiskFull is to be left in `full`, for all ranks to act on together.
    """

    rotation: Rotation | None = None
    path: str | None = None
    entry: Entry | None = None
    is_collecting = False
    full: DiskFull | None = None


class Rotations:
    """Follows a trainer's callbacks through their saves and deletions.

    Attributes:
        current: The save under way on this thread.
        queued: Saves that an asynchronous plugin has taken, until the records are corrected.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        saves: RunSaves,
        links: LastLinks,
        io: pl.plugins.CheckpointIO,
        is_async: bool,
    ) -> None:
        self.current = CurrentSave()
        self.queued: dict[Entry, Rotation] = {}
        self._trainer = trainer
        self._saves = saves
        self._links = links
        self._io = io
        self._is_async = is_async
        self._deleting = threading.Lock()

    def rotate(self, rotation: Rotation, original: Function, *args: Any, **kwargs: Any) -> None:
        """Run the callback's method that saves for `rotation`, and undo its records on a skip."""
        call = self.current
        if rotation is call.rotation:
            return original(*args, **kwargs)
        self.settle(agree=self._saves.run.status == "running")
        rotation.begin()
        outer = call.rotation, call.path, call.entry
        call.rotation, call.path, call.entry = rotation, None, None
        try:
            original(*args, **kwargs)
            if call.path and not call.entry:
                self._release_spared(rotation, call.path)
        except DiskFull as full:
            if self._is_async:  # It is an earlier save's.
                raise
            rotation.undo(call.path or "")
            # As after a save: the step isn't saved twice, and `save_last` gets its turn.
            rotation.callback._last_global_step_saved = self._trainer.global_step
            self.skip_or_raise(full, rotation)
        finally:
            if entry := call.entry:
                entry.is_recorded.set()
                self.delete_rotated_out(rotation, entry)
            call.rotation, call.path, call.entry = outer

    def skip_or_raise(self, full: DiskFull, rotation: Rotation | None) -> None:
        """Report a skipped save on the first rank, or raise its error on this one."""
        if self._trainer.is_global_zero:
            self._saves.skip_or_raise(full, series_of(rotation), is_users_call=rotation is None)
        elif not self._saves.skips:
            raise full

    def remove(self, original: Function, filepath: str | Path) -> None:
        """Delete a checkpoint for the strategy, unless its successor is queued or was spilled."""
        call, path = self.current, str(filepath)
        if not self._trainer.is_global_zero:
            original(filepath)
        elif call.entry and call.entry.replaced and call.entry.replaced.path == path:
            call.entry.replaced.is_rotated_out = True
        else:
            self._rotate_out(call.rotation, filepath, call.path or "", original)

    def delete_rotated_out(self, rotation: Rotation, entry: Entry) -> None:
        """Delete what a queued save replaces, once both the callback and the writer are done."""
        with self._deleting:
            if entry.state != "written" or not entry.is_recorded.is_set():
                return
            for path in entry.to_be_deleted():
                self._rotate_out(rotation, path, entry.path, self._io.remove_checkpoint)
            entry.replaced = None
            self._release_spared(rotation, entry.path)

    def settle(self, agree: bool) -> None:
        """Correct the records for the queued saves that have ended, with `agree` on all ranks."""
        states = [entry.state for entry in self.queued]
        if states and agree and self._trainer.world_size > 1:
            states = self._trainer.strategy.broadcast(states)
        pairs = zip(self.queued, states, strict=True)
        ended = {entry: state for entry, state in pairs if state != "queued"}
        for entry, state in ended.items():
            entry.state = state
        for entry in ended:
            rotation = self.queued.pop(entry)
            if entry.state == "skipped":
                rotation.strike(entry)
                if rotation.is_top_k:
                    rotation.mend_last_saved()

    def _rotate_out(
        self, rotation: Rotation | None, old: str | Path, new: str, remove: Function
    ) -> None:
        """Delete `old` in favour of `new`, unless that would leave only links on its disk."""
        path = str(old)
        loses_a_file = spilled_file(new) and is_real_file(path)
        if rotation and loses_a_file and not any(map(is_real_file, rotation.kept())):
            rotation.spared.append(path)
            reason = "it is the last checkpoint on that disk, as newer ones are spilled"
            self._saves.run.log.record("checkpoint_kept", f"kept {path}: {reason}.", path=path)
        else:
            self._links.before_deleting(path, new)
            _delete(old, remove)

    def _release_spared(self, rotation: Rotation, new: str) -> None:
        while rotation.spared and is_real_file(new):
            _delete(rotation.spared.pop(), self._io.remove_checkpoint)


def series_of(rotation: Rotation | None) -> Hashable:
    """Return the series of a callback's saves, or without a rotation that of the user's own."""
    return rotation.series if rotation else "trainer"


def _delete(path: str | Path, remove: Function) -> None:
    """Delete a checkpoint with `remove`, and the spilled file behind it."""
    spilled = spilled_file(str(path))
    remove(path)
    if spilled and not os.path.lexists(path):
        free(spilled)
