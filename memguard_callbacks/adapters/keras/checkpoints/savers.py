"""Keeps the scores of Keras's savers true after a skip: its own, Orbax's and KerasTuner's.

Orbax itself keeps the old step until the new one is whole. What is left to do is to go on after a
failure, which a save in the background reports late, and to clear away what it had written.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from memguard_callbacks.adapters.keras.private_names import PRIVATE_NAMES
from memguard_callbacks.events import contained
from memguard_callbacks.patching import Enter, Function, patch
from memguard_callbacks.storage import files
from memguard_callbacks.storage.run_saves import RunSaves
from memguard_callbacks.storage.space import DiskFull, disk_full, is_disk_full, room_at

if TYPE_CHECKING:
    import keras

UNFINISHED_SUFFIX = ".orbax-checkpoint-tmp"


class SkippedScores:
    def __init__(self, saves: RunSaves) -> None:
        self._saves = saves
        self._best: dict[int, tuple[keras.callbacks.Callback, float | None]] = {}

    def note(self, callback: keras.callbacks.Callback, score: float | None) -> None:
        _, best = self._best.get(id(callback), (None, None))
        if _is_better(callback, score, best):
            self._best[id(callback)] = callback, score

    def report(self) -> None:
        """Warn of each callback whose best score was skipped, leaving a worse one on disk."""
        for callback, skipped in self._best.values():
            with contained("reporting unsaved weights"):
                if skipped is not None and _is_better(callback, skipped, callback.best):
                    has_saved = callback.best is not None and math.isfinite(callback.best)
                    saved = float(callback.best) if has_saved else None
                    self._saves.report_best_unsaved(
                        id(callback), callback.monitor, float(skipped), saved
                    )


def _is_better(callback: keras.callbacks.Callback, score: float | None, than: float | None) -> bool:
    return than is None or bool(callback.monitor_op(score, than))


class _Step(NamedTuple):
    number: int
    score: float | None


class OrbaxSaves:
    def __init__(
        self, callback: keras.callbacks.Callback, saves: RunSaves, scores: SkippedScores
    ) -> None:
        self._callback = callback
        self._saves = saves
        self._scores = scores
        self._score_on_disk = callback.best
        self._under_way: _Step | None = None
        self._unfinished: list[str] = []

    def open_patches(self, enter: Enter) -> None:
        if self._callback.is_multihost_enabled():
            reason = "its hosts save together, so one that skipped a save could hang the others"
            self._saves.run.turn_off("the disk guard for OrbaxCheckpoint", reason)
            return
        kind = type(self._callback)
        PRIVATE_NAMES.check("OrbaxCheckpoint", orbax=self._callback)
        enter(patch(kind, "_save_checkpoint", self._save))
        enter(patch(kind, "on_epoch_end", self._end_epoch))
        enter(patch(kind, "on_train_end", self._end_training))

    def _save(
        self,
        original: Function,
        callback: keras.callbacks.Callback,
        step: int,
        *args: object,
        **kwargs: object,
    ) -> None:
        if callback is not self._callback:
            return original(callback, step, *args, **kwargs)
        self._settle()  # Or the earlier save's error would cost this one too.
        self._under_way = _Step(step, callback.best)
        if _meets_a_full_disk(lambda: original(callback, step, *args, **kwargs)):
            self._settle(has_failed=True)

    def _end_epoch(
        self,
        original: Function,
        callback: keras.callbacks.Callback,
        *args: object,
        **kwargs: object,
    ) -> None:
        # The callback is about to compare a score with its best, which may not have been saved.
        if callback is self._callback and not callback.checkpointer.is_saving_in_progress():
            self._settle()
        original(callback, *args, **kwargs)

    def _end_training(
        self,
        original: Function,
        callback: keras.callbacks.Callback,
        *args: object,
        **kwargs: object,
    ) -> None:
        try:
            if callback is self._callback:
                self._settle()
        finally:
            original(callback, *args, **kwargs)

    def _settle(self, has_failed: bool = False) -> None:
        callback, step, self._under_way = self._callback, self._under_way, None
        if step is None:
            return
        has_failed = _meets_a_full_disk(callback.checkpointer.wait) or has_failed
        path = os.path.join(callback.directory, str(step.number))
        if has_failed:
            self._unfinished.append(path + UNFINISHED_SUFFIX)
        # Earlier ones too: Orbax's other threads go on writing after one has failed.
        for folder in self._unfinished:
            files.remove(folder)
        if not has_failed:
            self._score_on_disk = step.score
            self._saves.forget(id(callback))
            return
        callback._async_futures.clear()  # `wait_until_finished` would raise the error again.
        if step.score is not self._score_on_disk:
            self._scores.note(callback, step.score)
        if callback.best is step.score:
            callback.best = self._score_on_disk
        self._saves.note_full(disk_full(path, None, room_at(path)), id(callback))


def _meets_a_full_disk(action: Callable[[], object]) -> bool:
    try:
        action()
    except Exception as error:
        if not is_disk_full(error):
            raise
        return True
    return False


def is_a_tuners_checkpoint(callback: keras.callbacks.Callback) -> bool:
    kind = type(callback)
    return kind.__name__ == "SaveBestEpoch" and kind.__module__.startswith("keras_tuner.")


class TrialSaves:
    """The tuner saves at each improvement, so only its latest save has the trial's score.

    `save_for(callback, save)` returns the error of a save that doesn't fit.
    """

    def __init__(
        self,
        callback: keras.callbacks.Callback,
        saves: RunSaves,
        save_for: Callable[[keras.callbacks.Callback, Callable[[], object]], DiskFull | None],
    ) -> None:
        self._callback = callback
        self._saves = saves
        self._save_for = save_for
        self._skipped: DiskFull | None = None

    def open_patches(self, enter: Enter) -> None:
        PRIVATE_NAMES.check("KerasTuner", tuners_checkpoint=self._callback)
        enter(patch(self._callback, "_save_model", self._save))
        enter(patch(self._callback, "on_train_end", self._fail_if_unsaved))

    def _save(self, original: Function) -> None:
        self._skipped = self._save_for(self._callback, original)
        if self._skipped:
            self._saves.note_full(self._skipped, id(self._callback))

    def _fail_if_unsaved(self, original: Function, *args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        if full := self._skipped:
            reason = "the trial fails, as the tuner could not load the weights that made its score"
            raise DiskFull(full.errno, f"{full.strerror}; {reason}", full.filename)
