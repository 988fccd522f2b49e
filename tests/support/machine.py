"""A small machine that really kills, for a test that already runs in a child process.

The program is forked, and sees a small `/proc/meminfo` in a mount namespace of its own. Its parent
keeps that file true, and sends SIGKILL when the program and its workers outgrow it.
"""

import contextlib
import ctypes
import multiprocessing.util
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from memguard_callbacks.report.report import Report

MIB = 1 << 20
_NEW_USERS, _NEW_MOUNTS, _BIND = 0x10000000, 0x20000, 0x1000
_NO_NAMESPACE = 77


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
        meminfo, result = Path(folder, "meminfo"), Path(folder, "result")
        total = _held(os.getpid()) + (room or 0) * MIB
        meminfo.write_bytes(_meminfo(total, (room or 0) * MIB))
        began = time.monotonic()
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            _be(program, meminfo if room else None, result)
        with meminfo.open("r+b", buffering=0) as file:
            status = _watch(child, total if room else None, file, began + timeout)
        if status == _NO_NAMESPACE:
            pytest.skip("needs a mount namespace")
        outcome = pickle.loads(result.read_bytes()) if result.exists() else None
        return Ending(status, outcome, time.monotonic() - began)


def end_script():
    """Do what Python does as a script ends, which a forked program otherwise skips."""
    multiprocessing.util._run_finalizers(0)


def last_run(folder="memguard_logs"):
    return Report.of_folder(folder).to_dict()["runs"][-1]


def events_of(run, kind):
    return [event for event in run["events"] if event["kind"] == kind]


def _be(program, meminfo, result):
    status = 1
    try:
        os.setpgrp()
        if meminfo and not _mount_over_meminfo(meminfo):
            os._exit(_NO_NAMESPACE)
        result.write_bytes(pickle.dumps(program()))
        status = 0
    except BaseException as error:
        traceback.print_exc()
        result.write_bytes(pickle.dumps(f"{type(error).__name__}: {error}"))
    finally:
        sys.stdout.flush()
        os._exit(status)


def _mount_over_meminfo(file):
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    if libc.unshare(_NEW_USERS | _NEW_MOUNTS):
        return False
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    return libc.mount(bytes(file), b"/proc/meminfo", None, _BIND, None) == 0


def _watch(child, total, meminfo, deadline):
    workers, listed_at = [], 0
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if total and time.monotonic() > listed_at + 0.1:
            with contextlib.suppress(psutil.Error):
                workers, listed_at = psutil.Process(child).children(True), time.monotonic()
        used = total and _held(child) + sum(_written(worker.pid) for worker in workers)
        if total:
            os.pwrite(meminfo.fileno(), _meminfo(total, max(total - used, 0)), 0)
        if (total and used > total) or time.monotonic() > deadline:
            os.killpg(child, signal.SIGKILL)
        time.sleep(0.004)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)  # Its workers.
    assert time.monotonic() < deadline, "The program hung."
    return os.waitstatus_to_exitcode(ended[1])


def _meminfo(total, free):
    sizes = dict.fromkeys(("Buffers", "Cached", "Active", "Inactive", "Shmem", "SReclaimable"), 0)
    sizes.update(MemTotal=total, MemFree=free, MemAvailable=free, SwapTotal=0, SwapFree=0)
    return "".join(f"{name}: {size >> 10:12} kB\n" for name, size in sizes.items()).encode()


def _held(pid):
    return _sum_of(f"/proc/{pid}/status", "RssAnon:", "RssShmem:")


def _written(pid):
    return _sum_of(f"/proc/{pid}/smaps_rollup", "Private_Dirty:")


def _sum_of(path, *labels):
    with contextlib.suppress(OSError):
        lines = Path(path).read_text().splitlines()
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(labels))
    return 0
