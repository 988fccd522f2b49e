"""Host memory of this process and its workers, against the limit that really applies.

"Held" memory is what the kernel can't reclaim: resident, less the pages of mapped files. A
memory-mapped data set raises the resident size for a whole epoch, and never gets anyone killed.
"""

import functools
import math
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

import psutil

from memguard_callbacks.sizes import MIB

if sys.platform == "linux":
    import resource

Figures: TypeAlias = dict[str, int]
"""Bytes or counts, by keys such as "host_used" and "host_limit"."""

# Listing and measuring workers takes milliseconds, too much to repeat for very short epochs.
_WORKERS_MAX_AGE_SECONDS = 1.0
# Following the workers may take this share of the watcher thread's time.
_WORKERS_SHARE, _RISING_WORKERS_SHARE = 0.02, 0.15
# gVisor has no RssFile.
_STATUS = re.compile(
    rb"\nVmSize:\s*(\d+).*?\nVmRSS:\s*(\d+)(?:.*?\nRssFile:\s*(\d+))?.*?\nVmData:\s*(\d+)",
    re.DOTALL,
)
_PRIVATE_PAGES = (b"Private_Clean", b"Private_Dirty", b"Private_Hugetlb")
# A cgroup's files for its limit and its use, and the statistics of what the kernel frees before it
# kills. v1 doesn't say how much of its slab that is.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", b"total_active_file total_inactive_file"
_V2 = "memory.max", "memory.current", b"active_file inactive_file slab_reclaimable"
# v1 writes "no limit" as a number just under 2**63.
_UNLIMITED = 1 << 62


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


class CgroupMemory(NamedTuple):
    limit: int
    """The smallest among the group and its ancestors."""
    used: int
    """What of that can't be had, in the group or because its neighbours fill an ancestor."""


class ProcessLimits(NamedTuple):
    """The limits that bind this process alone, and not its workers."""

    resident: float
    data: float
    virtual: float


class HostMemory(NamedTuple):
    own: OwnMemory
    workers: WorkersMemory
    limit: int
    """The cgroup's or the machine's."""
    available: int
    """What can still be taken, given everything else under that limit."""
    process_limits: ProcessLimits

    @property
    def used(self) -> int:
        """Return the resident bytes of this process and its workers, as `top` counts them."""
        return self.own.resident + self.workers.private

    def figures(self) -> Figures:
        """Return the held memory, and the room under the tightest limit."""
        own, (resident, data, virtual) = self.own, self.process_limits
        # Some sandboxes report a machine's size, but not what is taken of it.
        shared = min(self.available, self.limit - own.held - self.workers.held)
        room = min(shared, resident - own.resident, data - own.data, virtual - own.virtual)
        figures = {
            "host_used": own.held + self.workers.held,
            "host_workers": self.workers.held,
            "host_limit": int(min(self.limit, *self.process_limits)),
            "host_available": int(max(room, 0)),
        }
        if self.workers.held and room < shared:
            figures.update(workers_limit=self.limit, workers_available=self.available)
        return figures


class Cgroup:
    """This process's memory cgroup (v1, v2 or hybrid). Finding it costs more than reading it."""

    def __init__(self, root: Path = Path("/")) -> None:
        is_v1, self._folders = False, list[str]()
        with suppress(OSError, ValueError):
            is_v1, self._folders = _find_cgroup(root)
        self._limit_file, self._usage_file, self._reclaimable = _V1 if is_v1 else _V2

    def read(self) -> CgroupMemory | None:
        """Return the cgroup's limit and use, or None if neither it nor an ancestor has a limit."""
        limits = {folder: _read_number(f"{folder}/{self._limit_file}") for folder in self._folders}
        if not (limits := {f: limit for f, limit in limits.items() if 0 < limit < _UNLIMITED}):
            return None
        smallest = least_room = min(limits.values())
        for folder, limit in limits.items():
            room = limit - _read_number(f"{folder}/{self._usage_file}")
            if room < least_room:  # The statistics of a large ancestor are slow to read.
                statistics = read_table(f"{folder}/memory.stat")
                room += sum(statistics.get(name, 0) for name in self._reclaimable.split())
                least_room = min(least_room, room)
        return CgroupMemory(smallest, smallest - least_room)


_own_cgroup = functools.cache(Cgroup)


class HostProbe:
    """Reads host memory, and remembers the last measurement of the workers, which is slow."""

    def __init__(self, cgroup: Cgroup | None = None, host_limit: int | None = None) -> None:
        self._cgroup = cgroup
        self._process_limits = ProcessLimits(host_limit or math.inf, *_data_and_virtual_limits())
        self._workers_held = self._workers_private = self._workers_peak = 0
        self._workers_read_at = self._workers_due = -math.inf

    def read(self, quickly: bool = False) -> HostMemory:
        """Read host memory. With `quickly`, reuse the last measurement of the workers."""
        if not quickly and time.monotonic() - self._workers_read_at > _WORKERS_MAX_AGE_SECONDS:
            self._workers_private = sum(map(unshared, descendants()))
            self._workers_read_at = time.monotonic()
        workers = WorkersMemory(self._workers_held, self._workers_private)
        own, (limit, room) = own_memory(), limit_and_available(self._cgroup)
        # A `host_limit` lowers one of them for the length of each step.
        if self._process_limits.resident == math.inf:
            self._process_limits = ProcessLimits(math.inf, *_data_and_virtual_limits())
        return HostMemory(own, workers, limit, room, self._process_limits)

    def set_host_limit(self, limit: int) -> None:
        self._process_limits = self._process_limits._replace(resident=limit)

    def follow_workers(self) -> None:
        """Measure the workers' memory if that is due. This is too slow for the training thread."""
        if time.monotonic() < self._workers_due:
            return
        began = time.thread_time()
        self._workers_held, self._workers_private = _workers_memory()
        is_rising = self._workers_held > self._workers_peak + 4 * MIB
        self._workers_peak = max(self._workers_peak, self._workers_held)
        share = _RISING_WORKERS_SHARE if is_rising else _WORKERS_SHARE
        self._workers_read_at = time.monotonic()
        self._workers_due = self._workers_read_at + (time.thread_time() - began) / share


def available() -> int:
    """Return the bytes free under the cgroup's or the machine's limit, measuring no process."""
    return limit_and_available()[1]


def limit_and_available(cgroup: Cgroup | None = None) -> tuple[int, int]:
    """Return the tighter of the cgroup's and the machine's limit, and the bytes free under it."""
    machine = psutil.virtual_memory()
    limit, room = machine.total, machine.available
    if group := (cgroup or _own_cgroup()).read():
        return min(limit, group.limit), min(room, max(group.limit - group.used, 0))
    return limit, room


def own_memory() -> OwnMemory:
    """Read this process's memory, from proc if possible: psutil mixes mapped files with shm."""
    if sizes := _STATUS.search(_read("/proc/self/status")):
        virtual, resident, of_files, data = (int(size) << 10 for size in sizes.groups(b"0"))
        return OwnMemory(resident - of_files, resident, data, virtual)
    info = psutil.Process().memory_info()
    return OwnMemory(info.rss, info.rss, getattr(info, "data", 0), info.vms)


def descendants() -> list[psutil.Process]:
    """List this process's descendants, without the slow scan of /proc if it has no children."""
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return []
    return psutil.Process().children(recursive=True)


def unshared(worker: psutil.Process) -> int:
    """Return the bytes private to a worker. Pages shared since the fork count as the parent's."""
    try:
        return worker.memory_full_info().uss
    except (psutil.Error, OSError):
        return 0


def read_table(path: str) -> dict[bytes, int]:
    """Read a kernel file whose lines each have a name and a number. Empty if it can't be read."""
    return {name: int(n) for name, n in re.findall(rb"(?m)^(\w+):? +(\d+)", _read(path))}


def _workers_memory() -> WorkersMemory:
    """Measure this process's descendants, in milliseconds for each GiB that they and it hold."""
    if not (workers := descendants()):
        return WorkersMemory(0, 0)
    if b"Pss_Anon" not in (own := read_table("/proc/self/smaps_rollup")):  # Before Linux 5.3.
        private = sum(map(unshared, workers))
        return WorkersMemory(private, private)
    shares, written, private = _proportional_share(own), 0, 0
    for worker in workers:
        kibibytes = read_table(f"/proc/{worker.pid}/smaps_rollup")
        shares += (share := _proportional_share(kibibytes))
        written += min(share, kibibytes.get(b"Private_Dirty", 0) << 10)
        private += sum(kibibytes.get(name, 0) for name in _PRIVATE_PAGES) << 10
    # Proportional shares add up to each page once. They fall short where this process was itself
    # forked and shares pages with its own parent; what the workers have written is then the floor.
    return WorkersMemory(max(shares - own_memory().held, written), private)


def _proportional_share(kibibytes: dict[bytes, int]) -> int:
    return (kibibytes.get(b"Pss_Anon", 0) + kibibytes.get(b"Pss_Shmem", 0)) << 10


def _data_and_virtual_limits() -> list[float]:
    if sys.platform != "linux":  # Elsewhere they are absent or not enforced.
        return [math.inf, math.inf]
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    return [math.inf if limit == resource.RLIM_INFINITY else limit for limit in limits]


def _find_cgroup(root: Path) -> tuple[bool, list[str]]:
    """Return whether the memory cgroup is v1, and its folder followed by its ancestors'."""
    groups = {}
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), group))
    is_v1 = "memory" in groups
    for line in (root / "proc/self/mountinfo").read_text().splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        if (kind == "cgroup" and "memory" in options.split(",")) if is_v1 else kind == "cgroup2":
            mounted_group, mount_point = mount.split()[3:5]
            own = PurePosixPath(groups.get("memory" if is_v1 else "", "/"))
            # A container may see only its own group, mounted as the top.
            inside = own.is_relative_to(mounted_group)
            below = own.relative_to(mounted_group) if inside else PurePosixPath()
            top = root / mount_point.lstrip("/")
            return is_v1, [str(top / part) for part in (below, *below.parents)]
    return False, []


def _read_number(path: str) -> int:
    """Read a kernel file of one number. Return 0 if it has none, as for v2's limit of "max"."""
    text = _read(path).strip()
    return int(text) if text.isdigit() else 0


def _read(path: str) -> bytes:
    """Read a kernel file, unbuffered since that is quicker. Empty if it can't be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
