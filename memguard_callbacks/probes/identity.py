"""Who a process is, in a form from which another can later tell whether it still lives."""

import functools
import os
import platform
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from memguard_callbacks.probes.host import read_table


@functools.cache
def process_table() -> str:
    """Return an id of this boot and PID namespace, within which process ids can be compared."""
    with suppress(OSError):
        if boot := boot_id():
            return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return platform.node()


def boot_id() -> str | None:
    """Return Linux's boot id, which all containers of a machine share, or None elsewhere."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def start_time(pid: int) -> float | None:
    """Return a process's start time, which exposes a reused id, or None if it is gone."""
    try:
        # Ticks since boot, which a change of the clock doesn't move.
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state in (b"Z", b"X") else int(fields[18])
    except (OSError, ValueError):
        pass
    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process.create_time()
    return None


def age(pid: int) -> float:
    """Return the seconds since a living process started."""
    if sys.platform == "linux" and isinstance(ticks := start_time(pid), int):
        # psutil goes by the time of boot, which Linux rounds to a second.
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - psutil.Process(pid).create_time()


def kernel_memory_kills() -> int | None:
    """Return the kernel's count of OOM kills since boot, over all cgroups, or None if unknown."""
    return read_table("/proc/vmstat").get(b"oom_kill")
