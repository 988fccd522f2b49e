"""Reads journal files, which may be torn, damaged, foreign or from a later release."""

import json
import os
import re
from pathlib import Path
from typing import Any

from memguard_callbacks.journal.history import FORMAT, VERSION, History, Record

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


class UnreadableJournal(Exception):
    """The message says why, for people."""


def load_folder(folder: str | os.PathLike[str]) -> tuple[list[History], list[str]]:
    """Return the runs in a folder or one file, oldest first, and a note on each faulty file."""
    place = Path(folder)
    names = (
        [""] if place.is_file() else sorted(n for n in os.listdir(place) if n.endswith(".jsonl"))
    )
    histories, notes = [], []
    for path in (place / name for name in names):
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
