"""Lets a Lightning run go on when a logger meets a full disk."""

from __future__ import annotations

import functools
import os
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from memguard_callbacks.frameworks import lineage
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.run import Run
from memguard_callbacks.storage.log_writes import skips_log_writes, tensorboard_patches, unless_full

if TYPE_CHECKING:
    import pytorch_lightning as pl

_WRITING_METHODS = ("log_metrics", "log_hyperparams", "log_graph", "save", "finalize")
_TENSORBOARD = "TensorBoard"

# Loggers are finalized after the guard's last hook. A run that never got there is tidied here.
_lingering = ExitStack()


def attach(run: Run, trainer: pl.Trainer) -> None:
    _lingering.close()
    if skips_log_writes(run) and trainer.loggers and trainer.is_global_zero:
        _Loggers(run, trainer.loggers).attach()


class _Loggers:
    def __init__(self, run: Run, loggers: list[pl.loggers.Logger]) -> None:
        self._run = run
        self._open = weakref.WeakValueDictionary({id(logger): logger for logger in loggers})
        self._names = {id(logger): _name_of(type(logger)) for logger in loggers}
        self._patches = ExitStack()

    def attach(self) -> None:
        enter, loggers = self._patches.enter_context, list(self._open.values())
        self._run.cleanup.callback(_lingering.callback, self._patches.close)
        for kind in {type(logger) for logger in loggers}:
            if "CSVLogger" in lineage(kind):
                enter(patch(kind, "save", self._save_whole_rows))
            for name in _WRITING_METHODS:
                enter(patch(kind, name, self._write))
            enter(patch(kind, "finalize", self._finalize))
        if _TENSORBOARD in self._names.values():
            for writer_patch in tensorboard_patches(self._run):
                enter(writer_patch)

    def _write(
        self, original: Function, logger: pl.loggers.Logger, *args: object, **kwargs: object
    ) -> object:
        write = functools.partial(original, logger, *args, **kwargs)
        if id(logger) not in self._open:
            return write()
        return unless_full(self._run, self._names[id(logger)])(write)

    def _finalize(
        self, original: Function, logger: pl.loggers.Logger, *args: object, **kwargs: object
    ) -> object:
        try:
            return original(logger, *args, **kwargs)
        finally:
            if self._run.status != "running":
                self._open.pop(id(logger), None)
                if not self._open:
                    self._patches.close()

    def _save_whole_rows(self, original: Function, logger: pl.loggers.Logger) -> None:
        """Save a CSV file, and undo a failed save, since its rows stay in the logger."""
        if id(logger) not in self._open:
            return original(logger)
        writer = logger.experiment
        file, columns = Path(writer.metrics_file_path), list(writer.metrics_keys)
        size = file.stat().st_size if file.is_file() else None
        is_rewritten = any(row.keys() - columns for row in writer.metrics)
        contents = file.read_bytes() if size and is_rewritten else None
        try:
            return original(logger)
        except OSError:
            writer.metrics_keys = columns
            with suppress(OSError):
                if contents:
                    file.write_bytes(contents)
                elif size is None:
                    file.unlink()
                else:
                    os.truncate(file, size)
            raise


def _name_of(kind: type) -> str:
    return _TENSORBOARD if "TensorBoardLogger" in lineage(kind) else kind.__name__
