"""Brings the journals of ranks that Lightning has spawned or forked back to their parent.

Lightning calls no hook in the parent, and returns nothing from a rank that failed. So each rank
leaves its journal, or a link to it, in a temporary folder that the parent reads when asked.
"""

import multiprocessing
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from memguard_callbacks.journal.files import UnreadableJournal, is_alive, load
from memguard_callbacks.journal.history import History


class Address(NamedTuple):
    pid: int
    token: str

    @property
    def folder(self) -> str:
        return os.path.join(tempfile.gettempdir(), f"memguard-ranks-{self.token}")

    def is_parents(self) -> bool:
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self.pid != os.getpid()

    def open(self) -> str:
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        return self.folder

    def link(self, journal: str) -> None:
        os.symlink(journal, os.path.join(self.open(), os.path.basename(journal)))


class Mailbox:
    def __init__(self) -> None:
        self.address = Address(os.getpid(), os.urandom(12).hex())
        weakref.finalize(self, _discard, self.address)

    def collect(self) -> list[History]:
        """Return the runs that have ended since the last call."""
        folder, histories = Path(self.address.folder), []
        if self.address.pid != os.getpid() or not folder.is_dir():
            return []
        for path in sorted(folder.glob("*.jsonl")):
            with suppress(UnreadableJournal, OSError):
                history, _ = load(path.resolve())
                if history.end or not is_alive(history.start, path.stat().st_mtime):
                    history.path = history.path if path.is_symlink() else None
                    path.unlink()
                    histories.append(history)
        with suppress(OSError):  # A rank is still writing.
            folder.rmdir()
        return histories


def _discard(address: Address) -> None:
    # A finalizer can run inside the first call of `gettempdir`, which holds a lock. A process that
    # has started ranks is past that call.
    if address.pid == os.getpid() and tempfile.tempdir is not None:
        shutil.rmtree(address.folder, ignore_errors=True)
