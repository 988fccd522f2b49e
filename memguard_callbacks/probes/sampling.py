"""One reading of every probe, from which both the logged keys and the journal's figures come."""

import shutil
from dataclasses import dataclass, field

from memguard_callbacks.events import contained
from memguard_callbacks.frameworks.memory import DeviceMemory, device_memory
from memguard_callbacks.probes.descriptors import OpenFiles, open_files
from memguard_callbacks.probes.gpu import GpuMemory, GpuProbe
from memguard_callbacks.probes.host import Figures, HostMemory, HostProbe
from memguard_callbacks.probes.shm import SharedMemory, shared_memory
from memguard_callbacks.sizes import GIB

KEY_PREFIX = "memguard/"

# Shared by all runs: finding the cards costs more than reading them.
_gpus = GpuProbe()


@dataclass
class Sample:
    """One reading of all probes, in bytes. What could not be read is None or empty."""

    host: HostMemory | None = None
    host_peak: int | None = None
    """The most host memory logged in this epoch."""
    gpus: list[GpuMemory] = field(default_factory=list)
    devices: list[DeviceMemory] = field(default_factory=list)
    shm: SharedMemory | None = None
    files: OpenFiles | None = None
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
        with contained("reading host memory"):
            sample.host = self.host.read(quickly)
        with contained("reading the GPUs"):
            sample.gpus = _gpus.read()
        with contained("reading the framework's memory figures"):
            sample.devices = device_memory(self._backend)
        with contained("reading /dev/shm and the descriptors"):
            sample.shm, sample.files = shared_memory(), open_files()
        with contained("reading free disk space"):
            sample.disk_free = shutil.disk_usage(".").free
        return sample
