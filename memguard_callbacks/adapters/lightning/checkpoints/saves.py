"""Guards `Trainer.save_checkpoint`, and the strategy or plugin that writes for it."""

from __future__ import annotations

import importlib
import os
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memguard_callbacks.adapters.lightning.checkpoints import plans, shards, streaming
from memguard_callbacks.adapters.lightning.checkpoints.last_links import LastLinks
from memguard_callbacks.adapters.lightning.checkpoints.rotation import (
    Rotation,
    Rotations,
    State,
    series_of,
)
from memguard_callbacks.adapters.lightning.private_names import PRIVATE_NAMES
from memguard_callbacks.adapters.lightning.view import package_of
from memguard_callbacks.aliases import Nest
from memguard_callbacks.events import log_errors
from memguard_callbacks.patching import Enter, Function, patch, patch_for
from memguard_callbacks.run import Run
from memguard_callbacks.storage.forecast import SavePlan, estimated
from memguard_callbacks.storage.methods import Save
from memguard_callbacks.storage.run_saves import RunSaves
from memguard_callbacks.storage.space import DiskFull, Room, disk_full
from memguard_callbacks.storage.writer import is_writing

if TYPE_CHECKING:
    import pytorch_lightning as pl

_STOCK_PLUGINS = ("lightning.fabric.", "lightning_fabric.")

# The patches of failed runs, which stay for the saves that follow the error.
_lingering = ExitStack()


def attach(run: Run, trainer: pl.Trainer) -> None:
    """Guard the trainer's saves until the run ends."""
    _lingering.close()
    if run.settings.check_disk:
        LightningSaves(run, trainer).attach()


class LightningSaves:
    """Wraps each layer of a save: the callback, the trainer, and the strategy or the plugin."""

    def __init__(self, run: Run, trainer: pl.Trainer) -> None:
        self._run = run
        self._trainer = trainer
        self._saves = RunSaves(run)
        self._patches = ExitStack()
        self._pl = package_of(trainer)
        self._plugins = importlib.import_module(self._pl.__name__ + ".plugins.io")
        kind = self._pl.callbacks.ModelCheckpoint
        self._callbacks = [c for c in trainer.callbacks if isinstance(c, kind)]
        # The plugin that writes, under those that wrap it.
        self._io, self._is_async = trainer.strategy.checkpoint_io, False
        if trainer.strategy.checkpoint_io is not self._io:  # XLA's makes one whenever it is asked.
            trainer.strategy.checkpoint_io = self._io
        while inner := getattr(self._io, "checkpoint_io", None):
            self._is_async |= isinstance(self._io, self._plugins.AsyncCheckpointIO)
            self._io = inner
        self._io_calls_stock_plugin = False
        self._links = LastLinks(trainer, self._callbacks, self._saves, self._is_async)
        self._rotations = Rotations(trainer, self._saves, self._links, self._io, self._is_async)

    def attach(self) -> None:
        run, trainer = self._run, self._trainer
        if run.task == "fit":
            self._recover()
        with ExitStack() as patches:  # All or none: a skip that no callback hears of is a lie.
            self._patch_writers(patches.enter_context)
            self._patch_callbacks(patches.enter_context)
            self._patches = patches.pop_all()
        with run.feature("streaming saves"):
            streaming.serve(self._io, self._plugins.TorchCheckpointIO, run.settings.spill_dir)
        self._patches.callback(self._finish)
        run.cleanup.callback(self._close)
        is_sharded = shards.splits_the_model(trainer.strategy)
        saves_here = trainer.is_global_zero and not trainer.fast_dev_run and not is_sharded
        if run.task == "fit" and self._callbacks and saves_here:
            self._saves.planner.follow(self._plans)

    def _patch_writers(self, enter: Enter) -> None:
        trainer, strategy, io = self._trainer, self._trainer.strategy, self._io
        enter(patch_for(trainer, "save_checkpoint", self._save_on_all_ranks, on=self._pl.Trainer))
        enter(patch_for(strategy, "remove_checkpoint", self._rotations.remove))
        if shards.saves_shards(strategy):
            if not (reason := shards.why_unguarded(strategy)):
                enter(patch_for(strategy, "save_checkpoint", self._write_shards))
            elif self._run.task == "fit" and trainer.is_global_zero:
                self._run.turn_off("the disk guard", reason)
        stock = type(io)
        if not stock.save_checkpoint.__module__.startswith(_STOCK_PLUGINS):
            enter(patch_for(io, "save_checkpoint", partial(self._write, False)))
            stock = self._plugins.TorchCheckpointIO
        enter(patch_for(io, "save_checkpoint", partial(self._write, True), on=stock))

    def _patch_callbacks(self, enter: Enter) -> None:
        for callback in self._callbacks:
            PRIVATE_NAMES.check("ModelCheckpoint", callback=callback)
            top_k, last = (Rotation(callback, m, self._saves) for m in (plans.TOP_K, plans.LAST))
            enter(patch_for(callback, plans.TOP_K, partial(self._rotations.rotate, top_k)))
            enter(patch_for(callback, plans.LAST, partial(self._rotations.rotate, last)))
            enter(patch_for(callback, "on_exception", partial(self._save_after_error, top_k)))
        if any(callback.save_last == "link" for callback in self._callbacks):
            enter(patch(self._pl.callbacks.ModelCheckpoint, "_link_checkpoint", self._links.link))

    def _recover(self) -> None:
        if self._trainer.is_global_zero:
            folders = (streaming.local_spelling(c.dirpath) for c in self._callbacks if c.dirpath)
            self._saves.recover(folders)

    def _plans(self, epoch_steps: float) -> list[SavePlan]:
        self._recover()  # A callback's default folder is unknown when the run opens.
        return [
            plan
            for callback in self._callbacks
            for plan in plans.plans_of(self._trainer, callback, self._is_async, epoch_steps)
        ]

    def _save_after_error(self, top_k: Rotation, /, *args: Any, **kwargs: Any) -> None:
        try:
            self._rotations.rotate(top_k, *args, **kwargs)
        except BaseException:
            if self._run.status != "running":
                self._patches.close()  # Lightning won't reach its teardown now.
            raise

    def _close(self) -> None:
        if self._run.error is None:
            self._patches.close()
            return

        def tear_down(original: Function) -> None:
            try:
                original()
            finally:
                self._patches.close()

        # `save_on_exception` and queued saves come after the guard's own `on_exception`.
        self._patches.enter_context(patch_for(self._trainer.strategy, "teardown", tear_down))
        _lingering.callback(self._patches.close)

    def _finish(self) -> None:
        with log_errors("reporting unsaved weights"):
            self._rotations.settle(agree=self._run.status == "finished")
            if self._trainer.is_global_zero:
                for callback in self._callbacks:
                    if callback.monitor:  # Its best weights matter, and not its latest.
                        self._saves.forget((id(callback), plans.TOP_K))
                self._saves.finish()

    def _save_on_all_ranks(
        self, original: Function, filepath: str | Path, *args: Any, **kwargs: Any
    ) -> object:
        """Run `trainer.save_checkpoint`, so that all ranks hear if the save did not fit."""
        call = self._rotations.current
        call.path = str(filepath)
        if self._is_async:
            if call.rotation and not call.entry:
                call.entry = call.rotation.queue(call.path)
                self._rotations.queued[call.entry] = call.rotation
            return original(filepath, *args, **kwargs)
        # Only one rank writes. It holds its error back until the others are past the barrier.
        call.is_collecting, call.full = True, None
        try:
            result = original(filepath, *args, **kwargs)
        finally:
            call.is_collecting, full, call.full = False, call.full, None
        if self._trainer.strategy.reduce_boolean_decision(full is not None, all=False):
            full = full or disk_full(str(filepath), room=Room())
            if call.rotation:
                raise full
            self._rotations.skip_or_raise(full, None)
        return result

    def _write_shards(
        self, original: Function, checkpoint: Nest, filepath: str | Path, *args: Any, **kwargs: Any
    ) -> None:
        def write(path: str | Path) -> None:
            original(checkpoint, path, *args, **kwargs)

        call = self._rotations.current
        if not call.is_collecting:
            return write(filepath)
        try:
            path = streaming.local_spelling(filepath)
            shards.write_shards(write, path, self._trainer.strategy.is_global_zero)
        except DiskFull as full:
            call.full = full
        else:
            self._saves.forget(series_of(call.rotation))

    def _write(self, is_stock: bool, original: Function, /, *args: Any, **kwargs: Any) -> None:
        """Run a plugin's save. The user's own is guarded until it is seen to call Lightning's."""
        self._io_calls_stock_plugin |= is_stock
        if is_writing() or (self._io_calls_stock_plugin and not is_stock):
            return original(*args, **kwargs)
        return self._write_file(original, not is_stock, *args, **kwargs)

    def _write_file(
        self,
        write: Function,
        needs_own_path: bool,
        /,
        checkpoint: Nest,
        path: str | Path,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Write one checkpoint, perhaps on the thread of an asynchronous plugin."""
        call, queued = self._rotations.current, self._rotations.queued.copy()
        entry = next((e for e in queued if (e.path, e.state) == (str(path), "queued")), None)
        rotation = queued[entry] if entry else call.rotation
        series, local = series_of(rotation), streaming.local_spelling(path)
        save = Save(
            local,
            lambda to: write(checkpoint, path if _is_same(to, local) else to, *args, **kwargs),
            estimated(lambda: plans.checkpoint_size(checkpoint)),
            series,
            retires=entry.to_be_deleted() if entry else (),
            needs_own_path=needs_own_path,
        )
        is_last = not rotation.is_top_k if rotation else self._links.is_a_link(local)
        alias = _unlink_alias(local) if is_last else None
        state: State = "skipped"
        try:
            self._saves.write(save, series)
            state = "written"
            self._links.note_written(str(path))
        except DiskFull as full:
            if call.is_collecting:
                call.full = full
            else:
                self._saves.skip_or_raise(full, series)
        finally:
            if alias and not os.path.lexists(local):
                with suppress(OSError):
                    os.symlink(alias, local)
            if rotation and entry:
                entry.state = state
                self._rotations.delete_rotated_out(rotation, entry)


def _unlink_alias(path: str) -> str | None:
    """Remove a link left by `save_last="link"`: a save through it would destroy its checkpoint."""
    with suppress(OSError):
        alias = os.readlink(path)
        if not os.path.dirname(alias):
            os.unlink(path)
            return alias
    return None


def _is_same(path: str, other: str) -> bool:
    """Return whether `path` is `other`, perhaps with the links in its folder resolved."""
    folder, name = os.path.split(other)
    return path in (other, os.path.join(os.path.realpath(folder), name))
