"""Keeps the records of Keras's saving callbacks true when a save is skipped."""

from __future__ import annotations

import glob
import math
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from memguard_callbacks.adapters.keras.checkpoints.plans import new_save
from memguard_callbacks.adapters.keras.private_names import PRIVATE_NAMES
from memguard_callbacks.frameworks.keras import library_of
from memguard_callbacks.patching import Enter, Function, patch, patch_for, replaced
from memguard_callbacks.paths import is_remote
from memguard_callbacks.storage import files
from memguard_callbacks.storage.run_saves import Monitor, RunSaves
from memguard_callbacks.storage.space import DiskFull, disk_full, suppress_disk_full
from memguard_callbacks.storage.writer import is_writing

if TYPE_CHECKING:
    import keras

_BACKUP_PATHS = ("_weights_path", "_training_metadata_path")
_PREVIOUS_BACKUP_PATHS = ("_prev_weights_path", "_prev_training_metadata_path")
_this_thread = threading.local()


def saving_callback() -> keras.callbacks.Callback | None:
    """Return the callback whose save this thread is in. It is told of a skip by an exception."""
    return getattr(_this_thread, "callback", None)


def guard_checkpoint(enter: Enter, saves: RunSaves, callback: keras.callbacks.Callback) -> None:
    """Have a `ModelCheckpoint` go on, after a skip, from the best score that it has on disk."""

    def save(original: Function, *args: Any, **kwargs: Any) -> None:
        if saving_callback() is not None:
            return original(*args, **kwargs)
        best = callback.best
        if full := _try_save(callback, partial(original, *args, **kwargs)):
            score, callback.best = callback.best, best
            if score is not best:
                saves.note_skipped_score(id(callback), score, _monitor_of(callback))
            saves.skip_or_raise(full, id(callback))

    PRIVATE_NAMES.check("ModelCheckpoint", checkpoint=callback)
    enter(patch_for(callback, "_save_model", save))


def guard_backup(
    enter: Enter, saves: RunSaves, callback: keras.callbacks.Callback, model: keras.Model
) -> None:
    """Write a `BackupAndRestore`'s weights and epoch as one save, so that they always agree."""

    def back_up(original: Function, *args: Any, **kwargs: Any) -> None:
        if is_writing():
            return original(*args, **kwargs)
        weights, epoch = (str(getattr(callback, name)) for name in _BACKUP_PATHS)
        previous = [str(getattr(callback, name)) for name in _PREVIOUS_BACKUP_PATHS]

        def write(path: str) -> None:
            if path == weights or os.path.abspath(path) == os.path.realpath(weights):
                return original(*args, **kwargs)
            folder = os.path.dirname(path)
            with ExitStack() as stack:
                for name, file, older in zip(
                    _BACKUP_PATHS, (weights, epoch), previous, strict=True
                ):
                    if callback.double_checkpoint and os.path.exists(file):
                        _duplicate(file, os.path.join(folder, os.path.basename(older)))
                    staged = os.path.join(folder, os.path.basename(file))
                    stack.enter_context(replaced(callback, name, staged))
                stack.enter_context(replaced(callback, "double_checkpoint", False))
                original(*args, **kwargs)

        companions = (epoch, *(previous if callback.double_checkpoint else ()))
        save = new_save(
            model,
            weights,
            write,
            ".weights.h5",
            companions=tuple(glob.escape(os.path.basename(path)) for path in companions),
            stages_in_tmpdir=is_remote(weights),
        )
        try:
            saves.write(save, id(callback))
        except DiskFull as full:
            saves.skip_or_raise(full, id(callback))

    PRIVATE_NAMES.check("BackupAndRestore", backup=callback)
    stock = library_of(model).callbacks.BackupAndRestore
    enter(patch_for(callback, "_save_model", back_up, on=stock))


def is_a_tuners_checkpoint(callback: keras.callbacks.Callback) -> bool:
    kind = type(callback)
    return kind.__name__ == "SaveBestEpoch" and kind.__module__.startswith("keras_tuner.")


def guard_trial(enter: Enter, saves: RunSaves, callback: keras.callbacks.Callback) -> None:
    """Fail a KerasTuner trial if its latest save, the only one with its score, was skipped."""
    skipped: DiskFull | None = None

    def save(original: Function) -> None:
        nonlocal skipped
        if skipped := _try_save(callback, original):
            saves.skip_or_raise(skipped, id(callback))

    def fail_if_unsaved(original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if skipped:
            reason = "the trial fails, as the tuner could not load the weights that made its score"
            raise DiskFull(skipped.errno, f"{skipped.strerror}; {reason}", skipped.filename)

    PRIVATE_NAMES.check("KerasTuner", tuners_checkpoint=callback)
    enter(patch(callback, "_save_model", save))
    enter(patch(callback, "on_train_end", fail_if_unsaved))


class _Step(NamedTuple):
    number: int
    score: float | None


class OrbaxSaves:
    """Has an `OrbaxCheckpoint` go on after a failure, which a save in the background reports late.

    Orbax itself keeps the old step until the new one is whole, but leaves what it had written.
    """

    def __init__(self, saves: RunSaves, callback: keras.callbacks.Callback) -> None:
        self._saves = saves
        self._callback = callback
        self._score_on_disk = callback.best
        self._under_way: _Step | None = None
        self._unfinished: list[str] = []

    def guard(self, enter: Enter) -> None:
        callback = self._callback
        if callback.is_multihost_enabled():
            reason = "its hosts save together, so one that skipped a save could hang the others"
            self._saves.run.turn_off("the disk guard for OrbaxCheckpoint", reason)
            return
        PRIVATE_NAMES.check("OrbaxCheckpoint", orbax=callback)
        enter(patch_for(callback, "_save_checkpoint", self._save))
        enter(patch_for(callback, "on_epoch_end", self._end_epoch))
        enter(patch_for(callback, "on_train_end", self._end_training))

    def _save(self, original: Function, step: int, *args: Any, **kwargs: Any) -> None:
        self._settle()  # Or the earlier save's error would cost this one too.
        self._under_way = _Step(step, self._callback.best)
        with suppress_disk_full():
            return original(step, *args, **kwargs)
        self._settle(has_failed=True)

    def _end_epoch(self, original: Function, *args: Any, **kwargs: Any) -> None:
        # The callback is about to compare a score with its best, which may not have been saved.
        if not self._callback.checkpointer.is_saving_in_progress():
            self._settle()
        original(*args, **kwargs)

    def _end_training(self, original: Function, *args: Any, **kwargs: Any) -> None:
        try:
            self._settle()
        finally:
            original(*args, **kwargs)

    def _settle(self, has_failed: bool = False) -> None:
        """Wait for the save under way, if any. If it failed, clear it away and record the skip."""
        callback, step, self._under_way = self._callback, self._under_way, None
        if step is None:
            return
        is_written = False
        with suppress_disk_full():
            callback.checkpointer.wait()
            is_written = not has_failed
        path = os.path.join(callback.directory, str(step.number))
        if not is_written:
            self._unfinished.append(path + ".orbax-checkpoint-tmp")
        # Earlier ones too: Orbax's other threads go on writing after one has failed.
        for folder in self._unfinished:
            files.remove(folder)
        if is_written:
            self._score_on_disk = step.score
            self._saves.forget(id(callback))
            return
        callback._async_futures.clear()  # `wait_until_finished` would raise the error again.
        if step.score is not None and step.score is not self._score_on_disk:
            self._saves.note_skipped_score(id(callback), step.score, _monitor_of(callback))
        if callback.best is step.score:
            callback.best = self._score_on_disk
        self._saves.skip_or_raise(disk_full(path), id(callback))


def _monitor_of(callback: keras.callbacks.Callback) -> Monitor:
    def best_saved() -> float | None:
        return callback.best if callback.best is not None and math.isfinite(callback.best) else None

    # Keras may choose the operator only at the first epoch's end.
    return Monitor(callback.monitor, lambda *scores: callback.monitor_op(*scores), best_saved)


def _try_save(callback: keras.callbacks.Callback, save: Callable[[], object]) -> DiskFull | None:
    """Run a callback's save, and return its error if the disk was full."""
    with replaced(_this_thread, "callback", callback), suppress_disk_full():
        try:
            save()
        except DiskFull as full:
            return full
        return None
    # The callback's own work, such as making a folder, met the full disk.
    return disk_full(callback.filepath)


def _duplicate(file: str, copy: str) -> None:
    try:
        os.link(os.path.realpath(file), copy)
    except OSError:
        shutil.copyfile(file, copy)
