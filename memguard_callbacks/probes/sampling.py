"""One reading of every probe, which gives the logged keys and the journal's figures."""

import errno
import functools
import os
import re
import shutil
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks.memory import DeviceMemory, device_memory
from memguard_callbacks.probes.gpu import GpuMemory, GpuProbe
from memguard_callbacks.probes.host import Figures, HostMemory, HostProbe
from memguard_callbacks.sizes import GIB, MIB, format_size

KEY_PREFIX = "memguard/"

# Shared by all runs: finding the cards costs more than reading them.
_gpus = GpuProbe()

# Each kind of gauge, with the resource that it measures and its label.
_KINDS = {
    "host": ("host_memory", "Host memory"),
    "device": ("device_memory", "Memory of device {}"),
    "gpu": ("device_memory", "GPU {}, all processes"),
    "shm": ("shared_memory", "/dev/shm"),
    "files": ("open_files", "Open files"),
}
_USED = re.compile(rf"({'|'.join(_KINDS)})(\d*)_used")


class Usage(NamedTuple):
    used: int
    limit: int


@dataclass
class Sample:
    """One reading of all probes, in bytes. What could not be read is None or empty."""

    host: HostMemory | None = None
    host_peak: int | None = None
    """The most host memory logged in this epoch."""
    gpus: list[GpuMemory] = field(default_factory=list)
    devices: list[DeviceMemory] = field(default_factory=list)
    shm: Usage | None = None
    files: Usage | None = None
    disk_free: int | None = None
    fold: int | None = None
    recovered_steps: int | None = None
    """So far in this epoch."""

    def logs(self) -> dict[str, float]:
        sizes = {"host_peak": self.host_peak, "disk_free": self.disk_free}
        if host := self.host:
            sizes.update(
                host_used=host.used,
                host_workers=host.workers.private,
                host_available=host.available,
                host_limit=host.limit,
            )
        for gpu in self.gpus:
            sizes[f"gpu{gpu.index}_used"] = gpu.used
            sizes[f"gpu{gpu.index}_total"] = gpu.total
        for device in self.devices:
            sizes[f"device{device.index}_used"] = device.used
            sizes[f"device{device.index}_peak"] = device.peak
            sizes[f"device{device.index}_limit"] = device.limit
        logs = {
            f"{KEY_PREFIX}{name}_gib": size / GIB
            for name, size in sorted(sizes.items())
            if size is not None
        }
        counts = {"fold_number": self.fold, "recovered_steps": self.recovered_steps}
        return logs | {KEY_PREFIX + name: float(n) for name, n in counts.items() if n is not None}

    def figures(self) -> Figures:
        """Return each resource's use and limit, under the journal's keys."""
        figures = self.host.figures() if self.host else {}
        for gpu in self.gpus:
            figures[f"gpu{gpu.index}_limit"] = gpu.total
            figures[f"gpu{gpu.index}_used"] = gpu.used
        for device in self.devices:
            figures[f"device{device.index}_used"] = device.used
            if device.peak is not None:
                figures[f"device{device.index}_peak"] = device.peak
            if limit := device.limit or figures.get(f"gpu{device.index}_limit"):
                figures[f"device{device.index}_limit"] = limit
        if self.shm:
            figures["shm_used"], figures["shm_limit"] = self.shm
        if self.files:
            figures["files_used"], figures["files_limit"] = self.files
        if self.disk_free is not None:
            figures["disk_free"] = self.disk_free
        return figures


class Sampler:
    """Reads each probe on its own, so that one that fails costs only its own keys."""

    def __init__(self, backend: str, host_limit: int | None = None) -> None:
        self.host = HostProbe(host_limit=host_limit)
        self._backend = backend

    def read(self, quickly: bool = False) -> Sample:
        """Read every probe. `quickly`, for use between steps, doesn't measure the workers anew."""
        sample = Sample()
        with log_errors("reading host memory"):
            sample.host = self.host.read(quickly)
        with log_errors("reading the GPUs"):
            sample.gpus = _gpus.read()
        with log_errors("reading the framework's memory figures"):
            sample.devices = device_memory(self._backend)
        with log_errors("reading /dev/shm and the descriptors"):
            sample.shm, sample.files = shared_memory(), open_files()
        with log_errors("reading free disk space"):
            sample.disk_free = shutil.disk_usage(".").free
        return sample


def open_files() -> Usage | None:
    """Return the open descriptors and their limit, or None on Windows or without a limit."""
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    try:
        return Usage(len(os.listdir("/dev/fd")) - 1, limit)  # The listing takes one itself.
    except OSError as error:
        return Usage(limit, limit) if error.errno == errno.EMFILE else None


def shared_memory() -> Usage | None:
    """Return all processes' use of /dev/shm and its size, or None if it is absent or unsized."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return Usage(usage.used, usage.total) if usage.total else None


@dataclass(frozen=True)
class Gauge:
    """A resource that samples measure. Gauge "x" has the figures "x_used" and "x_limit"."""

    kind: str
    index: str = ""

    @property
    def name(self) -> str:
        return self.kind + self.index

    @property
    def resource(self) -> str:
        return _KINDS[self.kind][0]

    @property
    def label(self) -> str:
        return _KINDS[self.kind][1].format(self.index)

    def limit(self, sample: Figures) -> int | None:
        return sample.get(f"{self.name}_limit")

    def room(self, sample: Figures) -> int | None:
        if (available := sample.get(f"{self.name}_available")) is not None:
            return available
        limit = self.limit(sample)
        return None if limit is None else max(limit - sample.get(f"{self.name}_used", 0), 0)

    def least_growth(self, sample: Figures) -> float:
        """Return the smallest growth of this resource that is not noise."""
        usual = 32 if self.kind == "files" else 32 * MIB
        return min(usual, (self.limit(sample) or 8 * usual) / 8)

    def show(self, amount: float) -> str:
        if self.kind != "files":
            return format_size(amount)
        return f"{amount:,.0f}" if amount >= 10 else f"{amount:.2g}"


HOST = Gauge("host")


def gauges_in(figures: Figures) -> list[Gauge]:
    """List the resources whose use these figures give."""
    return list(_gauges_among(tuple(figures)))


@functools.lru_cache(maxsize=16)
def _gauges_among(keys: tuple[str, ...]) -> tuple[Gauge, ...]:
    return tuple(Gauge(*match.groups()) for key in keys if (match := _USED.fullmatch(key)))
