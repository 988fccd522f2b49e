"""Keeps a `ModelCheckpoint`'s records true when its saves are skipped, spilled or still queued.

The callback updates its records, saves, and deletes the file that drops out. An asynchronous
plugin returns before the write, so both the deletion and the truth have to wait for it.
"""

from __future__ import annotations

import functools
import importlib
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from memguard_callbacks.adapters.lightning.checkpoints.last_links import LastLinks
from memguard_callbacks.adapters.lightning.checkpoints.plans import LAST, TOP_K
from memguard_callbacks.adapters.lightning.view import package_of
from memguard_callbacks.aliases import Array
from memguard_callbacks.events import contained
from memguard_callbacks.patching import Function
from memguard_callbacks.run import Run
from memguard_callbacks.storage.files import is_real_file, spilled_file
from memguard_callbacks.storage.run_saves import RunSaves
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


class Rotation:
    """The top-k files, or the last file, of one callback."""

    def __init__(self, callback: pl.callbacks.ModelCheckpoint, method: str) -> None:
        self.callback = callback
        self.series = (id(callback), method)
        self.is_top_k = method == TOP_K
        self.best_skipped: Array | None = None
        self.spared: list[str] = []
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
        self.note_skipped(self.kept().get(path))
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
        self.note_skipped(entry.score)
        kept = self.kept()
        if self._entries.get(entry.path) is not entry or entry.path not in kept:
            return  # A later save has taken its place, and answers for what it replaced.
        del kept[entry.path], self._entries[entry.path]
        if fallback := entry.fallback():
            kept[fallback.path], self._entries[fallback.path] = fallback.score, fallback
        self._keep(kept)

    def has_file_on_own_disk(self) -> bool:
        return any(map(is_real_file, self.kept()))

    def note_skipped(self, score: Array | None) -> None:
        if score is not None and self.is_better(score, self.best_skipped):
            self.best_skipped = score

    def is_better(self, score: Array, than: Array | None) -> bool:
        sign = 1 if self.callback.mode == "max" else -1
        return than is None or sign * float(score) > sign * float(than)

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
    """The save that this thread is in the middle of."""

    rotation: Rotation | None = None
    path: str | None = None
    entry: Entry | None = None
    is_collecting = False
    full: DiskFull | None = None


class SaveContext:
    def __init__(self, run: Run, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        self.saves = RunSaves(run)
        self.pl = package_of(trainer)
        self.plugins = importlib.import_module(self.pl.__name__ + ".plugins.io")
        kind = self.pl.callbacks.ModelCheckpoint
        self.callbacks = [c for c in trainer.callbacks if isinstance(c, kind)]
        # The plugin that writes, under those that wrap it.
        self.io, self.is_async = trainer.strategy.checkpoint_io, False
        if trainer.strategy.checkpoint_io is not self.io:  # XLA's makes one whenever it is asked.
            trainer.strategy.checkpoint_io = self.io
        while inner := getattr(self.io, "checkpoint_io", None):
            self.is_async |= isinstance(self.io, self.plugins.AsyncCheckpointIO)
            self.io = inner
        self.links = LastLinks(trainer, self.callbacks, self.saves, self.is_async)
        self.current = CurrentSave()
        # Saves that an asynchronous plugin has taken, until the callbacks' records are corrected.
        self.queued: list[tuple[Rotation, Entry]] = []

    def skip(self, full: DiskFull, series: Hashable) -> None:
        if self.trainer.is_global_zero:
            self.saves.note_full(full, series, is_users_call=series == "trainer")
        elif not self.saves.skips:
            raise full


class Deletions:
    def __init__(self, context: SaveContext) -> None:
        self._context = context
        self._trainer = context.trainer
        self._saves = context.saves
        self._deleting = threading.Lock()

    def remove(
        self, original: Function, strategy: pl.strategies.Strategy, filepath: str | Path
    ) -> None:
        call, path = self._context.current, str(filepath)
        if strategy is not self._trainer.strategy or not self._trainer.is_global_zero:
            original(strategy, filepath)
        elif call.entry and call.entry.replaced and call.entry.replaced.path == path:
            call.entry.replaced.is_rotated_out = True
        elif not (call.rotation and self._spares(call.rotation, path, call.path or "")):
            self._context.links.before_deleting(path, call.path or "")
            _delete(filepath, functools.partial(original, strategy))

    def finish_rotation(self, rotation: Rotation, entry: Entry) -> None:
        """Delete the file that is rotated out, once both the callback and the writer are done."""
        with self._deleting:
            if entry.state != "written" or not entry.is_recorded.is_set():
                return
            for path in to_be_deleted(entry):
                if not self._spares(rotation, path, entry.path):
                    self._context.links.before_deleting(path, entry.path)
                    _delete(path, self._context.io.remove_checkpoint)
            entry.replaced = None
            self.release_spared(rotation, entry.path)

    def _spares(self, rotation: Rotation, old: str, new: str) -> bool:
        if not (spilled_file(new) and is_real_file(old)) or rotation.has_file_on_own_disk():
            return False
        rotation.spared.append(old)
        message = f"kept {old}: it is the last checkpoint on that disk, as newer ones are spilled."
        self._saves.run.log.record("checkpoint_kept", message, path=old)
        return True

    def release_spared(self, rotation: Rotation, new: str) -> None:
        while rotation.spared and is_real_file(new):
            _delete(rotation.spared.pop(), self._context.io.remove_checkpoint)


def _delete(path: str | Path, remove: Callable[[str | Path], None]) -> None:
    spilled = spilled_file(str(path))
    remove(path)
    if spilled and not os.path.lexists(path):
        free(spilled)


def to_be_deleted(entry: Entry | None) -> tuple[str, ...]:
    """Return the file that a queued save rotates out, which Lightning itself would have deleted by
    now.
    """
    if entry is None:
        return ()
    entry.is_recorded.wait(_RECORD_WAIT_SECONDS)
    old = entry.fallback()
    return (old.path,) if old and old.is_rotated_out and old.path != entry.path else ()


class CallbackSaves:
    def __init__(self, context: SaveContext, deletions: Deletions) -> None:
        self._context = context
        self._trainer = context.trainer
        self._saves = context.saves
        self._deletions = deletions
        self._rotations = {
            (id(c), m): Rotation(c, m) for c in context.callbacks for m in (TOP_K, LAST)
        }

    def rotate(
        self,
        method: str,
        original: Function,
        callback: pl.callbacks.ModelCheckpoint,
        *args: object,
        **kwargs: object,
    ) -> None:
        rotation, call = self._rotations.get((id(callback), method)), self._context.current
        if rotation is None or rotation is call.rotation:
            return original(callback, *args, **kwargs)
        self._settle(agree=self._saves.run.status == "running")
        rotation.begin()
        outer = call.rotation, call.path, call.entry
        call.rotation, call.path, call.entry = rotation, None, None
        try:
            original(callback, *args, **kwargs)
            if call.path and not call.entry:
                self._deletions.release_spared(rotation, call.path)
        except DiskFull as full:
            if self._context.is_async:  # It is an earlier save's.
                raise
            rotation.undo(call.path or "")
            # As after a save: the step isn't saved twice, and `save_last` gets its turn.
            callback._last_global_step_saved = self._trainer.global_step
            self._context.skip(full, rotation.series)
        finally:
            if entry := call.entry:
                entry.is_recorded.set()
                self._deletions.finish_rotation(rotation, entry)
            call.rotation, call.path, call.entry = outer

    def finish(self) -> None:
        with contained("reporting unsaved weights"):
            self._settle(agree=self._saves.run.status == "finished")
            if not self._trainer.is_global_zero:
                return
            for rotation in self._rotations.values():
                callback, skipped = rotation.callback, rotation.best_skipped
                if skipped is not None and rotation.is_better(skipped, callback.best_model_score):
                    saved = callback.best_model_score
                    self._saves.report_best_unsaved(
                        rotation.series,
                        callback.monitor,
                        float(skipped),
                        None if saved is None else float(saved),
                    )
                elif rotation.is_top_k and callback.monitor:
                    self._saves.forget(rotation.series)
            self._saves.finish()

    def _settle(self, agree: bool) -> None:
        """Correct the callbacks' records for the queued saves that have ended."""
        if not self._context.queued:
            return
        states = [entry.state for _, entry in self._context.queued]
        if agree and self._trainer.world_size > 1:
            states = self._trainer.strategy.broadcast(states)
        ended = [
            (q, state)
            for q, state in zip(self._context.queued, states, strict=True)
            if state != "queued"
        ]
        for (_, entry), state in ended:
            entry.state = state
        for (rotation, entry), state in ended:
            self._context.queued.remove((rotation, entry))
            if state == "skipped":
                rotation.strike(entry)
                if rotation.is_top_k:
                    rotation.mend_last_saved()
