"""A logger's writes, which are not worth a run: one that meets a full disk is left out."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from memguard_callbacks.patching import Around, Function, patch
from memguard_callbacks.run import Run
from memguard_callbacks.storage.space import suppress_disk_full


def skips_log_writes(run: Run) -> bool:
    return run.settings.check_disk and run.settings.on_disk_full == "skip"


def unless_full(run: Run, logger: str, instead: Callable[[], object] = lambda: None) -> Around:
    """Wrap a function that writes a log. `instead` makes its result when the disk is full."""

    def around(original: Function, *args: object, **kwargs: object) -> object:
        with suppress_disk_full():
            return original(*args, **kwargs)
        message = f"free some space: {logger} met a full disk, so its log may lack entries from"
        message += " here on. Training goes on."
        run.record_once(logger, "log_skipped", message, logger=logger)
        return instead()

    return around


def tensorboard_patches(run: Run) -> Iterator[AbstractContextManager[None]]:
    """Yield patches of the event writers themselves, which users' own code writes to as well."""
    skipping = unless_full(run, "TensorBoard")
    if module := sys.modules.get("tensorboard.summary.writer.event_file_writer"):
        for name in ("add_event", "flush", "close"):
            yield patch(module.EventFileWriter, name, skipping)
    if hasattr(tf := sys.modules.get("tensorflow"), "summary") and tf:
        creating = unless_full(run, "TensorBoard", tf.summary.create_noop_writer)
        for summary in (tf.summary, tf.compat.v2.summary):
            yield patch(summary, "write", skipping)
            yield patch(summary, "create_file_writer", creating)
        for writer in tf.summary.SummaryWriter.__subclasses__():
            for name in ("flush", "close"):
                yield patch(writer, name, skipping)
