"""Tells a new run of a killed one in its folder, which had no chance to speak for itself."""

import heapq
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from memguard_callbacks.events import EventLog
from memguard_callbacks.journal.files import UnreadableJournal, is_alive, load, load_ends
from memguard_callbacks.report.summary import RunSummary

_NEWEST = 64


@dataclass
class _Folder:
    settled: set[str] = field(default_factory=set)
    """Journals that have ended, or whose kill has been mentioned."""
    due: float = 0.0


_folders: dict[str, _Folder] = {}


def mention_killed(folder: str, log: EventLog) -> list[str]:
    """Record one event for the kills that no run has mentioned yet, and return their files."""
    known = _folders.setdefault(folder, _Folder())
    if time.monotonic() < known.due or not os.path.isdir(folder):
        return []
    began = time.thread_time()
    names = heapq.nlargest(_NEWEST, (n for n in os.listdir(folder) if n.endswith(".jsonl")))
    # Predictions in a loop fill a folder with thousands of files.
    known.due = time.monotonic() + 100 * (time.thread_time() - began)
    known.settled &= set(names)
    killed = []
    for name in names:
        if name not in known.settled:
            with suppress(UnreadableJournal, OSError):
                path = Path(folder, name)
                start, end = load_ends(path)
                known.settled.update(start.get("mentioned") or ())
                if end:
                    known.settled.add(name)
                elif not is_alive(start, path.stat().st_mtime):
                    known.settled.add(name)
                    killed.append(RunSummary(load(path)[0]))
    killed = [run for run in killed if run.status == "killed"]  # It may have ended meanwhile.
    files = [os.path.basename(run.history.path or "") for run in killed]
    if killed:
        # Of several ranks, the one that was short of memory explains the others.
        run = max(killed, key=lambda run: run.kill_cause == "memory_limit")
        others = f" So were {len(killed) - 1} more." if len(killed) > 1 else ""
        log.record(
            "killed_predecessor",
            f"The {run.history.start['task']} begun here at {run.started} was killed.{others}"
            f" {' '.join(run.story)} See `python -m memguard_callbacks report {folder}`.",
            files=files,
            memory_growing=run.memory_growing,
            kill_cause=run.kill_cause,
        )
    return files
