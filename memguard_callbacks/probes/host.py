"""Host memory of this process and its workers, against the limit that really applies."""

import math
import time
from dataclasses import dataclass

import psutil

from memguard_callbacks.probes.cgroup import Cgroup

# Listing and measuring workers takes milliseconds, too much to repeat for very short epochs.
_WORKERS_MAX_AGE_SECONDS = 1.0


@dataclass(frozen=True)
class HostMemory:
    process: int
    workers: int
    limit: int
    available: int
    """What can still be taken, given everything else under the same limit."""

    @property
    def used(self) -> int:
        return self.process + self.workers


class HostProbe:
    def __init__(self, cgroup: Cgroup | None = None) -> None:
        self._cgroup = cgroup or Cgroup()
        self._workers = 0
        self._workers_read_at = -math.inf

    def read(self) -> HostMemory:
        machine = psutil.virtual_memory()
        limit, available = machine.total, machine.available
        if group := self._cgroup.read():
            limit = min(limit, group.limit)
            available = min(available, max(group.limit - group.used, 0))
        process = psutil.Process()
        if time.monotonic() - self._workers_read_at > _WORKERS_MAX_AGE_SECONDS:
            self._workers = sum(map(_own_bytes, process.children(recursive=True)))
            self._workers_read_at = time.monotonic()
        return HostMemory(process.memory_info().rss, self._workers, limit, available)


def _own_bytes(worker: psutil.Process) -> int:
    """Pages that a forked worker still shares with its parent are the parent's."""
    try:
        return worker.memory_full_info().uss
    except (psutil.Error, OSError):  # It has exited, or isn't ours to read.
        return 0
