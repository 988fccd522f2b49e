"""JAX's devices, arrays and caches."""

from memguard_callbacks.aliases import Array
from memguard_callbacks.frameworks import Buffer, DeviceMemory, loaded


def is_started() -> bool:
    bridge = loaded("jax._src.xla_bridge")
    return bridge is not None and bridge.backends_are_initialized()


def memory() -> list[DeviceMemory]:
    return [
        DeviceMemory(i, f["bytes_in_use"], f.get("peak_bytes_in_use", 0), f.get("bytes_limit"))
        for i, device in enumerate(loaded("jax").local_devices())
        if (f := device.memory_stats())
    ]


def is_tensor(kind: type) -> bool:
    jax = loaded("jax")
    return jax is not None and issubclass(kind, jax.Array)


def buffer(array: Array) -> Buffer:
    if array.is_deleted():
        return Buffer(id(array), 0)
    is_on_host = next(iter(array.devices())).platform == "cpu"
    return Buffer(id(array), array.nbytes, None if is_on_host else 0)


def compiled_programs() -> int:
    return len(loaded("jax").local_devices()[0].client.live_executables()) if is_started() else 0


def clear_caches() -> None:
    if jax := loaded("jax"):
        jax.clear_caches()
