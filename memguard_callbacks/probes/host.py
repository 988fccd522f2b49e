"""Host memory of this process and its workers, against the limit that really applies."""

import functools
import math
import sys
import time
from typing import NamedTuple, TypeAlias

import psutil

from memguard_callbacks.probes.cgroup import Cgroup
from memguard_callbacks.probes.process_memory import (
    OwnMemory,
    WorkersMemory,
    descendants,
    own_memory,
    unshared,
    workers_memory,
)
from memguard_callbacks.sizes import MIB

if sys.platform == "linux":
    import resource

Figures: TypeAlias = dict[str, int]
"""Bytes or counts, by keys such as "host_used" and "host_limit"."""

# Listing and measuring workers takes milliseconds, too much to repeat for very short epochs.
_WORKERS_MAX_AGE_SECONDS = 1.0
# Following the workers may take this share of the watcher thread's time.
_WORKERS_SHARE, _RISING_WORKERS_SHARE = 0.02, 0.15
# Finding the cgroup costs more than reading it.
_own_cgroup = functools.cache(Cgroup)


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
        """Return the unreclaimable memory in use, and the room under the tightest limit."""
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


class HostProbe:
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
        self._workers_held, self._workers_private = workers_memory()
        is_rising = self._workers_held > self._workers_peak + 4 * MIB
        self._workers_peak = max(self._workers_peak, self._workers_held)
        share = _RISING_WORKERS_SHARE if is_rising else _WORKERS_SHARE
        self._workers_read_at = time.monotonic()
        self._workers_due = self._workers_read_at + (time.thread_time() - began) / share


def available() -> int:
    """Return the bytes free under the cgroup's or the machine's limit, measuring no process."""
    return limit_and_available()[1]


def limit_and_available(cgroup: Cgroup | None = None) -> tuple[int, int]:
    machine = psutil.virtual_memory()
    limit, room = machine.total, machine.available
    if group := (cgroup or _own_cgroup()).read():
        return min(limit, group.limit), min(room, max(group.limit - group.used, 0))
    return limit, room


def _data_and_virtual_limits() -> list[float]:
    if sys.platform != "linux":  # Elsewhere they are absent or not enforced.
        return [math.inf, math.inf]
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    return [math.inf if limit == resource.RLIM_INFINITY else limit for limit in limits]
