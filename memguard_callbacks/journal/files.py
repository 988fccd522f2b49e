"""Writes, reads and prunes journal files, and tells whether one's process still lives.

A file that is read may be torn, damaged, foreign or from a later release.
"""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from memguard_callbacks.journal.history import FORMAT, VERSION, History, Record
from memguard_callbacks.probes.identity import process_table, start_time

_ENCODER = json.JSONEncoder(separators=(",", ":"), default=str)
# Apart, so that predictions in a loop push out no fit, and healthy runs none that went wrong.
KEPT = {"finished fit": 200, "other finished run": 100, "unfinished run": 200}
_OWN_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}Z-\d+-(fit|evaluate|predict)\.jsonl")

_groups: dict[str, dict[str, str]] = {}
"""By folder and name, for the journals that can't change any more."""

_LONGEST_LINE = 1 << 20
_NUMBER = (int, float)
_REQUIRED: dict[str, dict[str, Any]] = {
    "start": {"pid": int, "host": str, "framework": str, "backend": str, "task": str},
    "sample": {"step": int, "epoch": int},
    "event": {"kind": str, "message": str, "details": dict, "step": int, "epoch": int},
    "dropped": {"peaks": dict, "events": dict},
    "end": {"status": str, "step": int, "epoch": int},
}
_FIGURE = re.compile(r".*_(used|limit|peak|workers|available|free)")

_SILENCE_SECONDS = 120
_SILENT_SAMPLES = 6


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
        cut = content.rfind(b"\n", 0, max(len(content) - len(line), 0))
        self._file.seek(max(cut, content.index(b"\n")) + 1)  # The start record stays.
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


class UnreadableJournal(Exception):
    """The message says why, for people."""


def load_folder(folder: str | os.PathLike[str]) -> tuple[list[History], list[str]]:
    """Return the runs in a folder or one file, oldest first, and a note on each faulty file."""
    place = Path(folder)
    paths = [place] if place.is_file() else [p for p in place.iterdir() if p.suffix == ".jsonl"]
    histories, notes = [], []
    for path in sorted(paths):
        try:
            history, damaged = load(path)
        except (UnreadableJournal, OSError) as error:
            notes.append(f"{path.name} was left out: {getattr(error, 'strerror', error)}.")
            continue
        histories.append(history)
        if damaged:
            notes.append(f"{path.name} has {damaged} torn or damaged line(s), which were skipped.")
    return sorted(histories, key=lambda history: history.start["time"]), notes


def load(path: Path) -> tuple[History, int]:
    """Return a run, and how many of its lines could not be read."""
    with path.open("rb") as file:
        history = History(_start(file.readline(_LONGEST_LINE)))
        history.path = str(path)
        damaged = 0
        while line := file.readline(_LONGEST_LINE):
            if _is_sound(record := _parse(line)):
                history.add(record)
            elif line.strip():
                damaged += 1
    return history, damaged


def load_ends(path: Path) -> tuple[Record, Record | None]:
    """Return a run's start record, and its end if it has one, without reading what lies between."""
    with path.open("rb") as file:
        start = _start(file.readline(_LONGEST_LINE))
        file.seek(max(file.seek(0, os.SEEK_END) - 16384, 0))
        last = _parse(file.read().rstrip().rpartition(b"\n")[2])
        return start, last if last.get("type") == "end" else None


def _start(line: bytes) -> Record:
    start = _parse(line)
    if start.get("format") != FORMAT:
        raise UnreadableJournal("it is not a MemGuard journal" if line else "it is empty")
    version = start.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UnreadableJournal(
            f"it has the newer format version {version}, and this release reads up to {VERSION};"
            " upgrade memguard-callbacks"
        )
    if start.get("type") != "start" or not _is_sound(start):
        raise UnreadableJournal("its first line is damaged")
    return start


def _parse(line: bytes) -> Record:
    try:
        record = json.loads(line, parse_constant=lambda name: None)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _is_sound(record: Record) -> bool:
    kind = record.get("type")
    if not isinstance(kind, str):
        return False
    if kind not in _REQUIRED:  # A later release may add types without a new version.
        return True
    if not all(isinstance(record.get(key), wanted) for key, wanted in _REQUIRED[kind].items()):
        return False
    splits = record.get("split_steps", {})
    if not isinstance(splits, dict) or not isinstance(record.get("error") or {}, dict):
        return False
    numbers = [*splits.values()]
    if kind == "sample":
        numbers += [value for key, value in record.items() if _FIGURE.fullmatch(key)]
    if kind == "dropped":
        numbers += [*record["peaks"].values(), *record["events"].values()]
    moment = record.get("time")
    is_a_date = isinstance(moment, _NUMBER) and 0 <= moment < 1e11
    return is_a_date and all(isinstance(n, _NUMBER) and 0 <= n < 1 << 64 for n in numbers)


def can_see_process(start: Record) -> bool:
    return start.get("process_table") == process_table()


def is_alive(start: Record, last_heard: float) -> bool:
    """Return whether a run's process lives. One that can't be seen is judged by its silence."""
    if can_see_process(start):
        began = start_time(start["pid"])
        return began is not None and began == start.get("process_start")
    interval = start.get("sample_seconds")
    patience = _SILENT_SAMPLES * interval if isinstance(interval, (int, float)) else 0
    return time.time() - last_heard < max(patience, _SILENCE_SECONDS)
