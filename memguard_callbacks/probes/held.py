"""Host memory that the kernel can't reclaim: resident, less the pages of mapped files.

A memory-mapped data set raises the resident size for a whole epoch, and never gets anyone killed.
"""

import os
import sys
from typing import NamedTuple

import psutil


class OwnMemory(NamedTuple):
    held: int
    resident: int
    data: int
    """What RLIMIT_DATA counts; 0 where unknown."""
    virtual: int


def own_memory() -> OwnMemory:
    try:
        status = _kilobytes("/proc/self/status", b"Vm", b"RssFile")
        held = status[b"VmRSS"] - status.get(b"RssFile", 0)
        return OwnMemory(held, status[b"VmRSS"], status[b"VmData"], status[b"VmSize"])
    except (FileNotFoundError, KeyError):
        info = psutil.Process().memory_info()
        return OwnMemory(info.rss, info.rss, 0, info.vms)


def workers_memory() -> int:
    """What this process's descendants hold beyond it. Takes milliseconds for each GiB."""
    if not _has_children():
        return 0
    workers = psutil.Process().children(recursive=True)
    try:
        own = _kilobytes("/proc/self/smaps_rollup", b"Pss_")
        own_share = own[b"Pss_Anon"] + own[b"Pss_Shmem"]
    except (FileNotFoundError, KeyError):  # Not Linux, or older than 5.3.
        return sum(map(_unshared, workers))
    shares, privates = zip((0, 0), *map(_share_and_private, workers), strict=True)
    # Proportional shares add up to each page once. They fall short where this process was itself
    # forked and shares pages with its own parent; the workers' private pages are then the floor.
    return max(own_share + sum(shares) - own_memory().held, sum(privates))


def _share_and_private(worker: psutil.Process) -> tuple[int, int]:
    try:
        sizes = _kilobytes(f"/proc/{worker.pid}/smaps_rollup", b"Pss_", b"Private_Dirty")
    except OSError:  # It has exited, or isn't ours to read.
        return 0, 0
    share = sizes.get(b"Pss_Anon", 0) + sizes.get(b"Pss_Shmem", 0)
    return share, min(share, sizes.get(b"Private_Dirty", 0))


def _unshared(worker: psutil.Process) -> int:
    try:
        return worker.memory_full_info().uss
    except (psutil.Error, OSError):
        return 0


def _has_children() -> bool:
    """Listing them reads all of /proc; this is one system call, and reaps nothing."""
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True


def _kilobytes(path: str, *prefixes: bytes) -> dict[bytes, int]:
    with open(path, "rb", buffering=0) as file:
        lines = [line.split() for line in file.read().splitlines() if line.startswith(prefixes)]
    return {name[:-1]: int(size) << 10 for name, size, *_ in lines}
