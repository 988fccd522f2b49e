"""Device memory as a framework's own allocator counts it.

TensorFlow and JAX take most of a card at the start, so the driver's figure says little there.
"""

from memguard_callbacks.frameworks import DeviceMemory, jax, tensorflow, torch, torch_xla

__all__ = ["DeviceMemory", "device_memory", "device_memory_in_use"]


def device_memory(backend: str) -> list[DeviceMemory]:
    """Return the memory of each accelerator of "tensorflow", "jax" or "torch"; none on a CPU.

    Ask only about a framework that is running a model: asking may initialise its devices.
    """
    if backend == "tensorflow":
        return tensorflow.memory()
    if backend == "jax":
        return jax.memory()
    if backend == "torch":
        return torch.memory() or torch_xla.memory()
    return []


def device_memory_in_use() -> int | None:
    """Return the device bytes that all started frameworks use, or None without figures."""
    frameworks = (tensorflow, jax, torch, torch_xla)
    used = [device.used for f in frameworks if f.is_started() for device in f.memory()]
    return sum(used) if used else None
