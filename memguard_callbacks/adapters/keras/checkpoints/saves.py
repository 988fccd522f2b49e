"""Guards the saves of a Keras run: the model's own here, and the callbacks' in `savers`."""

from __future__ import annotations

import glob
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from memguard_callbacks.adapters.keras.checkpoints import plans, savers
from memguard_callbacks.frameworks.keras import library_of
from memguard_callbacks.patching import Enter, Function, patch
from memguard_callbacks.paths import is_remote
from memguard_callbacks.run import Run
from memguard_callbacks.storage.forecast import SavePlan
from memguard_callbacks.storage.methods import Save
from memguard_callbacks.storage.run_saves import RunSaves
from memguard_callbacks.storage.space import DiskFull
from memguard_callbacks.storage.writer import is_writing

if TYPE_CHECKING:
    import keras


class SaveCall(NamedTuple):
    """A call of `save` or `save_weights`. `write` makes the same call with another path."""

    model: keras.Model
    path: str
    write: Callable[[str], object]
    options: dict[str, Any]

    def would_ask(self, ending: str = "") -> bool:
        """Return whether Keras would ask the user before it overwrites the path, with `ending`."""
        return not self.options.get("overwrite", True) and os.path.exists(self.path + ending)


class KerasSaves:
    """The disk guard of a Keras 3 run. tf-keras overrides what depends on the library."""

    def __init__(
        self, run: Run, model: keras.Model, callbacks: list[keras.callbacks.Callback]
    ) -> None:
        self._run = run
        self._model = model
        self._keras = keras = library_of(model)
        self._saves = RunSaves(run)
        self._thread = threading.get_ident()
        self._checkpoints = [c for c in callbacks if isinstance(c, keras.callbacks.ModelCheckpoint)]
        self._backups = [c for c in callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]
        self._callbacks = callbacks

    def attach(self) -> None:
        """Guard the saves until the run ends."""
        run, is_fit = self._run, self._run.task == "fit"
        if self._saves_with_other_workers():
            if is_fit:
                run.turn_off(
                    "the disk guard",
                    "under MultiWorkerMirroredStrategy the workers save together, so one that"
                    " skipped or repeated a save could hang the others",
                )
            return
        if is_fit:
            self._saves.recover(plans.folders(self._checkpoints, self._backups))
        with ExitStack() as patches:  # All or none: a skip that no callback hears of is a lie.
            self._patch_library(patches.enter_context)
            self._patch_savers(patches.enter_context)
            run.cleanup.callback(self._finish)
            run.cleanup.push(patches.pop_all())
        if is_fit and (self._checkpoints or self._backups):
            self._saves.planner.follow(self._plans)

    def _saves_with_other_workers(self) -> bool:
        """Return whether a save is a collective, as reading a metric's variable can be."""
        strategy = getattr(self._model, "distribute_strategy", None)
        if strategy is None:
            return False
        multi_worker = sys.modules["tensorflow"].distribute.MultiWorkerMirroredStrategy
        return (
            isinstance(strategy, multi_worker)
            and len(strategy.extended.worker_devices) != strategy.num_replicas_in_sync
        )

    def _patch_library(self, enter: Enter) -> None:
        keras = self._keras
        save_model = partial(self._intercept, self._save_model, ("zipped",))
        save_weights = partial(self._intercept, self._save_weights, ("max_shard_size",))
        enter(patch(keras.Model, "save", save_model))
        for module in (keras.saving, keras.models):
            enter(patch(module, "save_model", save_model))
        for owner in (keras.Model, keras.saving):
            enter(patch(owner, "save_weights", save_weights))
        for callback in self._backups:
            savers.guard_backup(enter, self._saves, callback, self._model)

    def _patch_savers(self, enter: Enter) -> None:
        for callback in self._checkpoints:
            savers.guard_checkpoint(enter, self._saves, callback)
        orbax = getattr(self._keras.callbacks, "OrbaxCheckpoint", ())
        for callback in self._callbacks if self._run.task == "fit" else ():
            if isinstance(callback, orbax):
                savers.OrbaxSaves(self._saves, callback).guard(enter)
            elif savers.is_a_tuners_checkpoint(callback):
                savers.guard_trial(enter, self._saves, callback)

    def _plans(self, epoch_steps: float) -> list[SavePlan]:
        model, has_begun = self._model, self._run.step > 0
        return [
            *(plans.checkpoint_plan(model, c, epoch_steps, has_begun) for c in self._checkpoints),
            *(plans.backup_plan(model, c, epoch_steps) for c in self._backups),
        ]

    def _intercept(
        self,
        save: Callable[[SaveCall], bool],
        option_names: tuple[str, ...],
        original: Function,
        model: keras.Model,
        filepath: object,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Hand a call of one of Keras's saving functions to `save`, if it is this run's to guard.

        Args:
            save: Guards the call, or returns False to leave it to Keras, as for Keras's own error.
            option_names: The function's positional parameters after `overwrite`.
            original: The function. The other arguments are its own.
        """

        def write(path: object) -> None:
            return original(model, path, *args, **kwargs)

        is_ours = model is self._model or threading.get_ident() == self._thread
        if is_writing() or not is_ours or not isinstance(filepath, (str, os.PathLike)):
            return write(filepath)
        self._run.close_if_abandoned()
        options = dict(zip(("overwrite", *option_names), args, strict=False), **kwargs)
        call = SaveCall(model, str(filepath), write, options)
        if self._run.status != "running" or call.would_ask() or not save(call):
            write(filepath)

    def _save_model(self, call: SaveCall) -> bool:
        path, form = call.path, ".keras"
        if call.options.get("zipped") not in (None, True):
            if is_remote(path) or path.endswith(".keras"):
                return False
            path = os.path.abspath(path)
        elif path.endswith((".h5", ".hdf5")):
            form = ".h5"
        elif not (path.endswith(".keras") and has_folder(path)):
            return False
        with_optimizer = call.options.get("include_optimizer", True)
        self._write(plans.new_save(call.model, path, call.write, form, with_optimizer))
        return True

    def _save_weights(self, call: SaveCall) -> bool:
        path, is_sharded = call.path, call.options.get("max_shard_size") is not None
        endings = ("weights.h5", "weights.json") if is_sharded else (".weights.h5",)
        if not path.endswith(endings) or not has_folder(path):
            return False
        stem = glob.escape(os.path.splitext(os.path.basename(path))[0])
        shards = (f"{stem}.json", stem.replace(".weights", "") + "_" + "[0-9]" * 5 + ".weights.h5")
        save = plans.new_save(
            call.model,
            path,
            call.write,
            ".weights.h5",
            companions=shards if is_sharded else (),
            stages_in_tmpdir=is_remote(path),
        )
        self._write(save)
        return True

    def _write(self, save: Save) -> bool:
        """Write a save, and return False if it is the user's own and was skipped.

        A callback's save gets the DiskFull, so that its records can be put right.
        """
        callback = savers.saving_callback()
        series = save.form if callback is None else id(callback)
        try:
            self._saves.write(save, series)
        except DiskFull as full:
            if callback is not None:
                raise
            self._saves.skip_or_raise(full, series, is_users_call=True)
            return False
        return True

    def _finish(self) -> None:
        for callback in self._backups:
            if callback.delete_checkpoint and self._run.status == "finished":
                self._saves.forget(id(callback))
        self._saves.finish()


def has_folder(path: str) -> bool:
    return is_remote(path) or os.path.isdir(os.path.dirname(path) or ".")
