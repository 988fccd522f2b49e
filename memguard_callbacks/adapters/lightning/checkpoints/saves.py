"""Guards `Trainer.save_checkpoint`, and the strategy or plugin that writes for it."""

from __future__ import annotations

import functools
import os
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memguard_callbacks.adapters.lightning.checkpoints import shards, streaming
from memguard_callbacks.adapters.lightning.checkpoints.plans import (
    LAST,
    TOP_K,
    checkpoint_size,
    plans_of,
)
from memguard_callbacks.adapters.lightning.checkpoints.rotation import (
    CallbackSaves,
    Deletions,
    SaveContext,
    State,
    to_be_deleted,
)
from memguard_callbacks.adapters.lightning.checkpoints.streaming import local_spelling
from memguard_callbacks.adapters.lightning.private_names import PRIVATE_NAMES
from memguard_callbacks.aliases import Nest
from memguard_callbacks.events import contained
from memguard_callbacks.patching import Enter, Function, patch
from memguard_callbacks.run import Run
from memguard_callbacks.storage.forecast import SavePlan
from memguard_callbacks.storage.methods import Save
from memguard_callbacks.storage.run_saves import is_writing
from memguard_callbacks.storage.space import DiskFull, Room, disk_full

if TYPE_CHECKING:
    import pytorch_lightning as pl

_STOCK_PLUGINS = ("lightning.fabric.", "lightning_fabric.")

# The guards of failed runs, which stay for the saves that follow the error.
_lingering = ExitStack()


def attach(run: Run, trainer: pl.Trainer) -> None:
    _lingering.close()
    if run.settings.check_disk:
        LightningSaves(run, trainer).attach()


class LightningSaves:
    def __init__(self, run: Run, trainer: pl.Trainer) -> None:
        self._run = run
        self._trainer = trainer
        self._patches = ExitStack()
        self._context = SaveContext(run, trainer)
        self._deletions = Deletions(self._context)
        self._writes = Writes(self._context, self._deletions)
        self._callback_saves = CallbackSaves(self._context, self._deletions)

    def attach(self) -> None:
        run, trainer, context = self._run, self._trainer, self._context
        if run.task == "fit":
            self._recover()
        try:
            self._open_patches(self._patches.enter_context)
        except Exception:
            self._patches.close()  # All or none: a skip that no callback hears of is a lie.
            raise
        with run.feature("streaming saves"):
            streaming.serve(context.io, context.plugins.TorchCheckpointIO, run.settings.spill_dir)
        self._patches.callback(self._callback_saves.finish)
        run.cleanup.callback(self._close)
        is_sharded = shards.splits_the_model(trainer.strategy)
        saves_here = trainer.is_global_zero and not trainer.fast_dev_run and not is_sharded
        if run.task == "fit" and context.callbacks and saves_here:
            context.saves.warnings.follow(self._plans)

    def _open_patches(self, enter: Enter) -> None:
        context = self._context
        enter(patch(context.pl.Trainer, "save_checkpoint", self._writes.save_on_all_ranks))
        enter(patch(type(self._trainer.strategy), "remove_checkpoint", self._deletions.remove))
        if shards.saves_shards(strategy := self._trainer.strategy):
            if not (reason := shards.why_unguarded(strategy)):
                enter(patch(type(strategy), "save_checkpoint", self._writes.write_shards))
            elif self._run.task == "fit" and self._trainer.is_global_zero:
                self._run.turn_off("the disk guard", reason)
        plugin = type(context.io)
        if not plugin.save_checkpoint.__module__.startswith(_STOCK_PLUGINS):
            enter(patch(plugin, "save_checkpoint", self._writes.write_by_own_plugin))
            plugin = context.plugins.TorchCheckpointIO
        enter(patch(plugin, "save_checkpoint", self._writes.write_by_stock_plugin))
        for callback in context.callbacks:
            PRIVATE_NAMES.check("ModelCheckpoint", callback=callback)
        for kind in {type(callback) for callback in context.callbacks}:
            enter(patch(kind, "on_exception", self._save_after_error))
            for method in (TOP_K, LAST):
                enter(patch(kind, method, functools.partial(self._callback_saves.rotate, method)))
        if any(callback.save_last == "link" for callback in context.callbacks):
            enter(
                patch(context.pl.callbacks.ModelCheckpoint, "_link_checkpoint", context.links.link)
            )

    def _recover(self) -> None:
        if self._trainer.is_global_zero:
            with contained("recovering after a kill"):
                folders = (local_spelling(c.dirpath) for c in self._context.callbacks if c.dirpath)
                self._context.saves.writer.recovery.recover(*folders)

    def _plans(self, epoch_steps: float) -> list[SavePlan]:
        self._recover()  # A callback's default folder is unknown when the run opens.
        trainer, context = self._trainer, self._context
        return [p for c in context.callbacks for p in plans_of(trainer, c, context.is_async)]

    def _save_after_error(
        self,
        original: Function,
        callback: pl.callbacks.ModelCheckpoint,
        *args: object,
        **kwargs: object,
    ) -> None:
        try:
            self._callback_saves.rotate(TOP_K, original, callback, *args, **kwargs)
        except BaseException:
            if self._run.status != "running":
                self._patches.close()  # Lightning won't reach its teardown now.
            raise

    def _close(self) -> None:
        if self._run.error is None:
            self._patches.close()
            return

        def tear_down(original: Function, strategy: pl.strategies.Strategy) -> None:
            try:
                original(strategy)
            finally:
                if strategy is self._trainer.strategy:
                    self._patches.close()

        # `save_on_exception` and queued saves come after the guard's own `on_exception`.
        self._patches.enter_context(patch(type(self._trainer.strategy), "teardown", tear_down))
        _lingering.callback(_close_if_alive, weakref.ref(self))


def _close_if_alive(reference: weakref.ref[LightningSaves]) -> None:
    if saves := reference():
        saves._patches.close()


class Writes:
    def __init__(self, context: SaveContext, deletions: Deletions) -> None:
        self._context = context
        self._trainer = context.trainer
        self._saves = context.saves
        self._deletions = deletions
        self._io_calls_stock_plugin = False

    def save_on_all_ranks(
        self,
        original: Function,
        trainer: pl.Trainer,
        filepath: str | Path,
        *args: object,
        **kwargs: object,
    ) -> object:
        call = self._context.current
        if trainer is not self._trainer:
            return original(trainer, filepath, *args, **kwargs)
        call.path = str(filepath)
        if self._context.is_async:
            if call.rotation and not call.entry:
                call.entry = call.rotation.queue(call.path)
                self._context.queued.append((call.rotation, call.entry))
            return original(trainer, filepath, *args, **kwargs)
        # Only one rank writes. It holds its error back until the others are past the barrier.
        call.is_collecting, call.full = True, None
        try:
            result = original(trainer, filepath, *args, **kwargs)
        finally:
            call.is_collecting, full, call.full = False, call.full, None
        if trainer.strategy.reduce_boolean_decision(full is not None, all=False):
            full = full or disk_full(str(filepath), None, Room())
            if call.rotation:
                raise full
            self._context.skip(full, "trainer")
        return result

    def write_shards(
        self,
        original: Function,
        strategy: pl.strategies.Strategy,
        checkpoint: Nest,
        filepath: str | Path,
        *args: object,
        **kwargs: object,
    ) -> None:
        def write(path: str | Path) -> None:
            original(strategy, checkpoint, path, *args, **kwargs)

        if strategy is not self._trainer.strategy or not self._context.current.is_collecting:
            return write(filepath)
        try:
            shards.write_shards(write, local_spelling(filepath), strategy.is_global_zero)
        except DiskFull as full:
            self._context.current.full = full
        else:
            self._saves.forget(
                self._context.current.rotation.series
                if self._context.current.rotation
                else "trainer"
            )

    def write_by_own_plugin(
        self, original: Function, io: pl.plugins.CheckpointIO, *args: Any, **kwargs: Any
    ) -> None:
        if io is not self._context.io or self._io_calls_stock_plugin or is_writing():
            return original(io, *args, **kwargs)
        return self._write(functools.partial(original, io), True, *args, **kwargs)

    def write_by_stock_plugin(
        self, original: Function, io: pl.plugins.CheckpointIO, *args: Any, **kwargs: Any
    ) -> None:
        self._io_calls_stock_plugin |= io is self._context.io
        if io is not self._context.io or is_writing():
            return original(io, *args, **kwargs)
        return self._write(functools.partial(original, io), False, *args, **kwargs)

    def _write(
        self,
        write: Function,
        needs_own_path: bool,
        /,
        checkpoint: Nest,
        path: str | Path,
        *args: object,
        **kwargs: object,
    ) -> None:
        waiting = (
            q
            for q in tuple(self._context.queued)
            if (q[1].path, q[1].state) == (str(path), "queued")
        )
        rotation, entry = next(waiting, (self._context.current.rotation, None))
        series = rotation.series if rotation else "trainer"
        size, local = None, local_spelling(path)
        with contained("estimating a checkpoint's size"):
            size = checkpoint_size(checkpoint)
        save = Save(
            local,
            lambda to: write(checkpoint, path if _is_same(to, local) else to, *args, **kwargs),
            size,
            series,
            retires=to_be_deleted(entry),
            needs_own_path=needs_own_path,
        )
        is_last = not rotation.is_top_k if rotation else self._context.links.is_a_link(local)
        alias = _unlink_alias(local) if is_last else None
        state: State = "skipped"
        try:
            self._saves.write(save, series)
            state = "written"
            self._context.links.note_written(str(path))
        except DiskFull as full:
            if self._context.current.is_collecting:
                self._context.current.full = full
            else:
                self._saves.note_full(full, series)
        finally:
            if alias and not os.path.lexists(local):
                with suppress(OSError):
                    os.symlink(alias, local)
            if rotation and entry:
                entry.state = state
                self._deletions.finish_rotation(rotation, entry)


def _unlink_alias(path: str) -> str | None:
    """Remove a link left by `save_last="link"`: a save through it would destroy its checkpoint."""
    with suppress(OSError):
        alias = os.readlink(path)
        if not os.path.dirname(alias):
            os.unlink(path)
            return alias
    return None


def _is_same(path: str, other: str) -> bool:
    return path == other or path == os.path.join(
        os.path.realpath(os.path.dirname(other)), os.path.basename(other)
    )
