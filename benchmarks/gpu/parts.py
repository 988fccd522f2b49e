"""A part is a process with a time budget. It reports as it goes, so an overrun loses no result."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_REPORTS = "MEMGUARD_PART_REPORTS"


@dataclass(frozen=True)
class Part:
    reports: list[dict]
    seconds: float
    budget: float
    ending: str | None
    """The outcome of all that it has not reported, if it ended badly."""


def report(**fields):
    """In the part's own process."""
    with open(os.environ[_REPORTS], "a") as file:
        file.write(json.dumps(fields) + "\n")


def run_part(command, budget, environment):
    with tempfile.TemporaryDirectory(prefix="memguard-bench-") as folder:
        reports, began = Path(folder, "reports.jsonl"), time.monotonic()
        reports.touch()
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**environment, _REPORTS: str(reports)},
            stdout=2,  # The standard output is for the tables.
            start_new_session=True,
        )
        try:
            status = process.wait(budget)
            ending = f"failed: its process ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            ending = f"over budget: stopped after {budget:.0f} s"
        finally:
            _kill_session(process.pid)
            process.wait()
        whole_lines = reports.read_text().split("\n")[:-1]
    return Part(list(map(json.loads, whole_lines)), time.monotonic() - began, budget, ending)


def _kill_session(leader):
    """The tests' children have process groups of their own, and would go on holding the GPU."""
    for process in psutil.process_iter():
        with suppress(ProcessLookupError, PermissionError, psutil.NoSuchProcess):
            if os.getsid(process.pid) == leader:
                process.kill()
