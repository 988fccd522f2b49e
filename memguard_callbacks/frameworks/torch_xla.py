"""torch_xla's devices and pending work. Its runtime can't be started a second time."""

from memguard_callbacks.frameworks import DeviceMemory, loaded


def is_started() -> bool:
    xla = loaded("torch_xla")
    return xla is not None and xla._XLAC._xla_runtime_is_initialized()


def platform() -> str:
    """Return torch_xla's device type, such as "tpu" or "cpu"."""
    return loaded("torch_xla").runtime.device_type().lower()


def memory() -> list[DeviceMemory]:
    if not is_started() or platform() == "cpu":
        return []
    xla = loaded("torch_xla")
    try:
        figures = [xla.core.xla_model.get_memory_info(device) for device in xla.devices()]
    except RuntimeError:  # Not every runtime keeps figures.
        return []
    return [
        DeviceMemory(i, f["bytes_used"], f.get("peak_bytes_used", 0), f.get("bytes_limit"))
        for i, f in enumerate(figures)
    ]


def finish_pending_work() -> None:
    """Compute the lazy tensors still alive, which frees the inputs of their graphs."""
    if is_started():
        xla = loaded("torch_xla")
        # The public `sync` would also move the device's random seed on.
        xla._XLAC._xla_sync_live_tensors("", [], True)
        xla.core.xla_model.wait_device_ops()
