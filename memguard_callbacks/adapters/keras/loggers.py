"""Gives Keras's logging callbacks the memory figures, and lets them survive a full disk."""

from __future__ import annotations

import csv
import functools
from typing import TYPE_CHECKING

from memguard_callbacks.aliases import Logs
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.keras import callbacks_of_class
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.probes.sampling import KEY_PREFIX, Sample
from memguard_callbacks.run import Run
from memguard_callbacks.storage.log_writes import skips_log_writes, tensorboard_patches, unless_full

if TYPE_CHECKING:
    import keras


class MemoryLogs:
    def __init__(self, run: Run, callbacks: list[keras.callbacks.Callback]) -> None:
        self._run = run
        self._boards = callbacks_of_class("TensorBoard", callbacks)
        for callback in callbacks_of_class("ProgbarLogger", callbacks):
            run.cleanup.enter_context(patch(callback, "on_epoch_end", _without_memory))
        for callback in callbacks_of_class("CSVLogger", callbacks):
            aligned = functools.partial(_with_aligned_columns, callback)
            run.cleanup.enter_context(patch(callback, "on_epoch_end", aligned))

    def write_within_epoch(self, sample: Sample) -> None:
        """Write a sample to TensorBoard, which unlike `History` takes more than one an epoch."""
        for board in self._boards:
            writer = board._train_writer
            for key, value in sample.logs().items():
                if hasattr(writer, "add_scalar"):  # tensorboardX, where TensorFlow is absent
                    writer.add_scalar(key, value, self._run.step)
                else:
                    summary = getattr(board, "summary", None) or loaded("tensorflow").summary
                    with writer.as_default(), summary.record_if(True):
                        summary.scalar(key, value, step=self._run.step)


def _without_memory(on_epoch_end: Function, epoch: int, logs: Logs | None = None) -> None:
    """Call the progress bar's hook without the memory figures, which would wrap its line."""
    on_epoch_end(epoch, {k: v for k, v in (logs or {}).items() if not k.startswith(KEY_PREFIX)})


def _with_aligned_columns(
    logger: keras.callbacks.CSVLogger, on_epoch_end: Function, epoch: int, logs: Logs | None = None
) -> None:
    """Keep a `CSVLogger`'s columns aligned when it appends to a file with or without the guard.

    Keras sorts each run's keys and never reads the header, so memory figures would land under
    `val_loss`. Here they go last in a new file, and into an old one only where it has them.
    """
    with log_errors("ordering a CSVLogger's columns"):
        if logger.keys is None:
            logger.keys = _columns(sorted(logs or {}), _header(logger))
    on_epoch_end(epoch, logs)


def _header(logger: keras.callbacks.CSVLogger) -> list[str] | None:
    """Return the columns after "epoch" of the file that is appended to, if any."""
    if logger.append_header:
        return None
    try:
        with open(logger.filename, newline="") as file:
            return next(csv.reader(file, delimiter=logger.sep), [])[1:]
    except OSError:
        return []


def _columns(keys: list[str], header: list[str] | None) -> list[str]:
    own = [key for key in keys if KEY_PREFIX not in key]
    if header is not None and set(own) <= set(header):
        return header
    if not any(key.startswith("val_") for key in own):
        own += [f"val_{key}" for key in own]  # As Keras does, for validation in later epochs.
    return own + [key for key in keys if KEY_PREFIX in key and header is None]


def attach(run: Run, callbacks: list[keras.callbacks.Callback]) -> None:
    """Have the run's `CSVLogger` and `TensorBoard` leave out the writes that meet a full disk."""
    if not skips_log_writes(run):
        return
    enter = run.cleanup.enter_context
    for name in ("CSVLogger", "TensorBoard"):
        for callback in callbacks_of_class(name, callbacks):
            for hook in ("on_epoch_end", "on_train_end"):
                enter(patch(callback, hook, unless_full(run, name)))
    # Its other hooks push and pop TensorFlow's default writer, and must run to their end.
    if callbacks_of_class("TensorBoard", callbacks):
        for writer_patch in tensorboard_patches(run):
            enter(writer_patch)
