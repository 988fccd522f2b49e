"""Writes a journal's file, and keeps their number in a folder bounded."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from memguard_callbacks.journal.endings import is_alive
from memguard_callbacks.journal.history import Record
from memguard_callbacks.journal.loading import UnreadableJournal, load_ends

_ENCODER = json.JSONEncoder(separators=(",", ":"), default=str)
# Apart, so that predictions in a loop push out no fit, and healthy runs none that went wrong.
KEPT = {"finished fit": 200, "other finished run": 100, "unfinished run": 200}
_OWN_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}Z-\d+-(fit|evaluate|predict)\.jsonl")

_groups: dict[str, dict[str, str]] = {}
"""By folder and name, for the journals that can't change any more."""


class JournalFile:
    """An open journal. Its methods may raise OSError, and leave the file whole when they do."""

    def __init__(self, path: str, start: Record) -> None:
        self.path = path
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._file = open(path, "x+b", buffering=0)  # noqa: SIM115
        try:
            self.append(start)
        except OSError:
            self._file.close()
            os.unlink(path)
            raise

    def append(self, record: Record) -> None:
        size, line = self._file.tell(), _line(record)
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError:
            self._file.truncate(size)
            self._file.seek(size)
            raise

    def replace(self, records: Iterable[Record]) -> None:
        draft = self.path + ".new"
        try:
            with open(draft, "wb") as file:
                file.writelines(map(_line, records))
            self._file.close()  # Windows replaces no open file.
            os.replace(draft, self.path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
            if self._file.closed:
                self._file = open(self.path, "r+b", buffering=0)  # noqa: SIM115
                self._file.seek(0, os.SEEK_END)

    def close(self, end: Record) -> None:
        with self._file:
            try:
                self.append(end)
            except OSError:
                self._overwrite_last_lines(end)

    def _overwrite_last_lines(self, end: Record) -> None:
        """Write the end over the last samples on a full disk, or the run would look killed."""
        line = _line(end)
        self._file.seek(0)
        content = self._file.read()
        first_line = content.index(b"\n")
        self._file.seek(
            max(content.rfind(b"\n", 0, max(len(content) - len(line), 0)), first_line) + 1
        )
        self._file.write(line)
        self._file.truncate()


def _line(record: Record) -> bytes:
    return _ENCODER.encode(record).encode() + b"\n"


def prune(folder: str) -> None:
    """Delete the oldest journals of each group that has too many."""
    names = sorted(filter(_OWN_NAME.fullmatch, os.listdir(folder)), reverse=True)
    if len(names) <= min(KEPT.values()):
        return
    known, kept, counts = _groups.get(folder, {}), {}, Counter[str]()
    for name in names:
        with suppress(UnreadableJournal, OSError):  # Another process may be pruning too.
            if group := known.get(name) or _group_of(Path(folder, name)):
                counts[group] += 1
                if counts[group] > KEPT[group]:
                    os.unlink(os.path.join(folder, name))
                else:
                    kept[name] = group
    _groups[folder] = kept


def _group_of(path: Path) -> str | None:
    """Return the group that a journal is counted in, or None for a run that is still going."""
    start, end = load_ends(path)
    if end is None:
        return None if is_alive(start, path.stat().st_mtime) else "unfinished run"
    if end.get("status") != "finished":
        return "unfinished run"
    return "finished fit" if start["task"] == "fit" else "other finished run"
