"""Keeps `save_last="link"` pointing at a whole checkpoint at every moment.

Lightning deletes the file that is rotated out, then the link, and only then makes the new link,
perhaps to a file that an asynchronous plugin has yet to write. Where there are no links it
copies the file, which is a save like any other.
"""

from __future__ import annotations

import functools
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from memguard_callbacks.adapters.lightning.checkpoints.plans import LAST
from memguard_callbacks.patching import Function
from memguard_callbacks.paths import is_remote
from memguard_callbacks.storage.files import is_real_folder, remove_entry
from memguard_callbacks.storage.methods import Save
from memguard_callbacks.storage.run_saves import RunSaves
from memguard_callbacks.storage.space import DiskFull

if TYPE_CHECKING:
    import pytorch_lightning as pl


class LastLinks:
    def __init__(
        self,
        trainer: pl.Trainer,
        callbacks: list[pl.callbacks.ModelCheckpoint],
        saves: RunSaves,
        is_async: bool,
    ) -> None:
        self._trainer = trainer
        self._callbacks = [callback for callback in callbacks if callback.save_last == "link"]
        self._saves = saves
        self._is_async = is_async
        self._links_once_written: dict[str, str] = {}
        self._lock = threading.Lock()

    def link(
        self, original: Function, trainer: pl.Trainer, filepath: str | Path, linkpath: str | Path
    ) -> None:
        """Link or copy the last checkpoint, in place of the callback's own method."""
        file, link = str(filepath), str(linkpath)
        is_ours = trainer is self._trainer and trainer.is_global_zero and not is_remote(link)
        if not is_ours or os.path.abspath(link) == os.path.abspath(file) or is_real_folder(link):
            original(trainer, filepath, linkpath)
            return
        with self._lock:
            if self._is_async:  # A file that is there may be about to be replaced.
                self._links_once_written[file] = link
            if not self._is_async or os.path.exists(file):
                self._link_or_copy(link, file)
        trainer.strategy.barrier()

    def is_a_link(self, path: str) -> bool:
        """Return whether a callback keeps `path` as its link."""
        links = (callback.last_model_path for callback in self._callbacks)
        return os.path.abspath(path) in map(os.path.abspath, links)

    def note_written(self, file: str) -> None:
        """Make the link that has waited for a queued save, if there is one."""
        with self._lock:
            if link := self._links_once_written.get(file):  # Another save to it may be queued.
                self._link_or_copy(link, file)

    def before_deleting(self, old: str, new: str) -> None:
        """Turn the links to a checkpoint that is about to be deleted to the one that follows it."""
        with self._lock:
            self._links_once_written.pop(old, None)
            for link in (callback.last_model_path for callback in self._callbacks):
                if _points_at(link, old) and os.path.exists(new):
                    _point(link, new)

    def _link_or_copy(self, link: str, file: str) -> None:
        if _points_at(link, file) or _point(link, file):
            return
        if os.path.islink(link):  # There is no room for two links, and a copy would go through it.
            os.unlink(link)
            with suppress(OSError):
                return os.symlink(_relative(file, link), link)
        owners = (c for c in self._callbacks if c.last_model_path == link)
        series = id(next(owners, None)), LAST
        copy = Save(link, functools.partial(shutil.copy, file), os.path.getsize(file), series)
        try:
            self._saves.write(copy, series)
        except DiskFull as full:
            # Raised, it has the callback's records undone, which only this rank would hear of.
            if not self._is_async and self._trainer.world_size == 1:
                raise
            self._saves.skip_or_raise(full, series)


def _points_at(link: str, file: str) -> bool:
    return os.path.islink(link) and os.readlink(link) == _relative(file, link)


def _point(link: str, file: str) -> bool:
    """Make or change the link in one step. Return False where the filesystem won't have it."""
    folder, name = os.path.split(link)
    fresh = os.path.join(folder, f".{name}.memguard")
    remove_entry(fresh)  # A kill may have left it.
    try:
        os.symlink(_relative(file, link), fresh)
        os.replace(fresh, link)
    except OSError:
        return False
    finally:
        remove_entry(fresh)
    return True


def _relative(file: str, link: str) -> str:
    return os.path.relpath(file, os.path.dirname(link))
