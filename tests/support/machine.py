"""A small machine that really kills, for a test that already runs in a child process.

The program is forked, and `psutil` tells it of a machine that is nearly as small as it is. That is
worked out at each reading, so it is true however busy the real one is. The parent sends SIGKILL
when the program and its workers outgrow it; `die_if_outgrown` does so without waiting for that.
"""

import contextlib
import multiprocessing.util
import os
import pickle
import select
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import psutil

from memguard_callbacks.report.report import Report

MIB = 1 << 20
_total = None


class Ending(NamedTuple):
    status: int
    """As `subprocess` gives it: -9 for a program that was killed."""
    result: object
    seconds: float


def run_program(program, room=None, timeout=90):
    """Call `program` in a new process, which may take `room` MiB more than it starts with.

    An exception in it is its result, with status 1. Fork before the framework starts its threads.
    """
    with tempfile.TemporaryDirectory() as folder:
        result, total = Path(folder, "result"), room and _held(os.getpid()) + room * MIB
        began = time.monotonic()
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            _be(program, total, result)
        status = _watch(child, total, began + timeout)
        outcome = pickle.loads(result.read_bytes()) if result.exists() else None
        return Ending(status, outcome, time.monotonic() - began)


def end_script():
    """Do what Python does as a script ends, which a forked program otherwise skips."""
    multiprocessing.util._run_finalizers(0)


def last_run(folder="memguard_logs"):
    return Report.of_folder(folder).to_dict()["runs"][-1]


def events_of(run, kind):
    return [event for event in run["events"] if event["kind"] == kind]


def die_if_outgrown():
    if _total and _used(os.getpid()) > _total:
        os.kill(os.getpid(), signal.SIGKILL)


def _be(program, total, result):
    global _total
    status, _total, real = 1, total, psutil.virtual_memory()
    try:
        os.setpgrp()
        if total:
            psutil.virtual_memory = lambda: real._replace(
                total=total, available=max(total - _used(os.getpid()), 0)
            )
        result.write_bytes(pickle.dumps(program()))
        status = 0
    except BaseException as error:
        traceback.print_exc()
        result.write_bytes(pickle.dumps(f"{type(error).__name__}: {error}"))
    finally:
        sys.stdout.flush()
        os._exit(status)


def _watch(child, total, deadline):
    ending = os.pidfd_open(child)
    while not select.select([ending], [], [], 0.01 if total else 1)[0]:
        if (total and _used(child) > total) or time.monotonic() > deadline:
            os.killpg(child, signal.SIGKILL)
    os.close(ending)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)  # Its workers.
    status = os.waitpid(child, 0)[1]
    assert time.monotonic() < deadline, "The program hung."
    return os.waitstatus_to_exitcode(status)


def _used(pid):
    workers = []
    with contextlib.suppress(OSError):
        workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return _held(pid) + sum(map(_written, workers))


def _held(pid):
    return _sum_of(f"/proc/{pid}/status", "RssAnon:", "RssShmem:")


def _written(pid):
    return _sum_of(f"/proc/{pid}/smaps_rollup", "Private_Dirty:")


def _sum_of(path, *labels):
    with contextlib.suppress(OSError):
        lines = Path(path).read_text().splitlines()
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(labels))
    return 0
