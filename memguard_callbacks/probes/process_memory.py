"""Host memory that the kernel can't reclaim: resident, less the pages of mapped files.

A memory-mapped data set raises the resident size for a whole epoch, and never gets anyone killed.
"""

import mmap
import os
import re
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

from memguard_callbacks.probes.kernel_files import figure, read

# gVisor has no RssFile.
_STATUS = re.compile(
    rb"\nVmSize:\s*(\d+).*?\nVmRSS:\s*(\d+)(?:.*?\nRssFile:\s*(\d+))?.*?\nVmData:\s*(\d+)",
    re.DOTALL,
)
_PRIVATE_LABELS = b"Private_Clean:", b"Private_Dirty:", b"Private_Hugetlb:"


class OwnMemory(NamedTuple):
    held: int
    resident: int
    data: int
    """What RLIMIT_DATA counts; 0 where unknown."""
    virtual: int


class WorkersMemory(NamedTuple):
    held: int
    """What this process's descendants hold beyond it."""
    private: int
    """The sum of `unshared`, which counts the pages of mapped files."""


def own_memory() -> OwnMemory:
    """Read this process's memory, from proc if possible: psutil mixes mapped files with shm."""
    try:
        sizes = _STATUS.search(read("/proc/self/status"))
    except FileNotFoundError:
        sizes = None
    if sizes is None:
        info = psutil.Process().memory_info()
        return OwnMemory(info.rss, info.rss, getattr(info, "data", 0), info.vms)
    virtual, resident, of_files, data = (int(size) << 10 for size in sizes.groups(b"0"))
    return OwnMemory(resident - of_files, resident, data, virtual)


def mapped_memory() -> tuple[int, int, int, int]:
    """Read `OwnMemory`'s fields quickly enough for every step. Linux only; `held` omits shm."""
    virtual, resident, shared, _, _, data, _ = map(int, read("/proc/self/statm").split())
    page = mmap.PAGESIZE
    return (resident - shared) * page, resident * page, data * page, virtual * page


def workers_memory() -> WorkersMemory:
    """Measure the memory of this process's descendants.

    This takes milliseconds for each GiB that they and this process hold.
    """
    if not (workers := descendants()):
        return WorkersMemory(0, 0)
    try:
        own_share = _share(read("/proc/self/smaps_rollup"))
    except (FileNotFoundError, KeyError):  # Not Linux, or older than 5.3.
        private = sum(map(unshared, workers))
        return WorkersMemory(private, private)
    shares = written = private = 0
    for worker in workers:
        with suppress(OSError, KeyError):  # It has exited, or isn't ours to read.
            sizes = read(f"/proc/{worker.pid}/smaps_rollup")
            shares += (share := _share(sizes))
            written += min(share, figure(sizes, b"Private_Dirty:", 0) << 10)
            private += sum(figure(sizes, label, 0) for label in _PRIVATE_LABELS) << 10
    # Proportional shares add up to each page once. They fall short where this process was itself
    # forked and shares pages with its own parent; what the workers have written is then the floor.
    return WorkersMemory(max(own_share + shares - own_memory().held, written), private)


def _share(sizes: bytes) -> int:
    return (figure(sizes, b"Pss_Anon:") + figure(sizes, b"Pss_Shmem:")) << 10


def unshared(worker: psutil.Process) -> int:
    """Return the bytes private to a worker. Pages shared since the fork count as the parent's."""
    try:
        return worker.memory_full_info().uss
    except (psutil.Error, OSError):
        return 0


def descendants() -> list[psutil.Process]:
    """List this process's descendants, without the slow scan of /proc if it has no children."""
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return []
    return psutil.Process().children(recursive=True)
