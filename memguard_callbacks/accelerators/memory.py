"""Device memory as a framework's own allocator counts it.

TensorFlow and JAX take most of a card at the start, so the driver's figure says little there.
Ask only about a framework that is running a model: asking may initialise its devices.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceMemory:
    index: int
    used: int
    peak: int
    limit: int | None = None


def device_memory(backend: str) -> list[DeviceMemory]:
    """Figures for the accelerators of "tensorflow", "jax" or "torch"; none on a CPU."""
    return _READERS[backend]() if backend in _READERS else []


def _tensorflow() -> list[DeviceMemory]:
    config = sys.modules["tensorflow"].config
    devices = [d for d in config.list_logical_devices() if d.device_type in ("GPU", "TPU")]
    figures = [config.experimental.get_memory_info(device.name) for device in devices]
    return [DeviceMemory(i, f["current"], f["peak"]) for i, f in enumerate(figures)]


def _jax() -> list[DeviceMemory]:
    return [
        DeviceMemory(i, f["bytes_in_use"], f.get("peak_bytes_in_use", 0), f.get("bytes_limit"))
        for i, device in enumerate(sys.modules["jax"].local_devices())
        if (f := device.memory_stats())
    ]


def _torch() -> list[DeviceMemory]:
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized():
        return []
    return [
        DeviceMemory(i, f["allocated_bytes.all.current"], f["allocated_bytes.all.peak"])
        for i in range(cuda.device_count())
        if (f := cuda.memory_stats(i))
    ]


_READERS: dict[str, Callable[[], list[DeviceMemory]]] = {
    "tensorflow": _tensorflow,
    "jax": _jax,
    "torch": _torch,
}
