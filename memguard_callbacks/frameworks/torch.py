"""torch's devices, tensors and caches."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from memguard_callbacks.frameworks import Buffer, DeviceMemory, loaded

if TYPE_CHECKING:
    import torch

MODULE_TABLES = ("_modules", "_buffers")
"""The user writes `net.head`, and torch keeps it in `net._modules["head"]`."""


def is_started() -> bool:
    return bool(memory())


def memory() -> list[DeviceMemory]:
    """Return the figures of the accelerators, once torch has begun to use one."""
    if accelerator := _accelerator():
        stats = {i: accelerator.memory_stats(i) for i in range(accelerator.device_count())}
        return [_device_memory(index, figures) for index, figures in stats.items() if figures]
    # Every recent Mac has MPS, also one that trains on its CPU.
    if (mps := _mps()) and (used := mps.current_allocated_memory()):
        return [DeviceMemory(0, used, None, mps.recommended_max_memory())]
    return []


def _device_memory(index: int, figures: dict[str, int]) -> DeviceMemory:
    used, peak = figures["allocated_bytes.all.current"], figures["allocated_bytes.all.peak"]
    if not figures["reserved_bytes.all.peak"]:  # Asking for its size would start a context on it.
        return DeviceMemory(index, used, peak)
    (limit, unreserved, _), reserved = _limit(index), figures["reserved_bytes.all.current"]
    foreign = max(limit - reserved - unreserved, 0)
    return DeviceMemory(index, used, peak, limit, reserved - used, foreign)


def free_memory(device: torch.device, at_least: float = math.inf) -> float:
    """Return the bytes that torch can still allocate on an accelerator; infinite if unknown.

    Args:
        at_least: With more than this, a quicker answer that is too low will do.
    """
    if device.type == "mps":
        return _mps().recommended_max_memory() - _mps().current_allocated_memory()
    if not (accelerator := _accelerator()) or accelerator.current_accelerator().type != device.type:
        return math.inf
    limit, unreserved, size = _limit(device.index)
    if unreserved - (size - limit) >= at_least:
        return unreserved - (size - limit)
    figures = accelerator.memory_stats(device.index)
    used = figures["allocated_bytes.all.current"]
    return min(unreserved + figures["reserved_bytes.all.current"], limit) - used


def in_process_group() -> bool:
    distributed = loaded("torch").distributed
    return distributed.is_available() and distributed.is_initialized()


def is_tensor(kind: type) -> bool:
    torch = loaded("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


def buffer(tensor: torch.Tensor) -> Buffer:
    """Describe a tensor's memory without touching it."""
    kind = tensor.device.type
    device = None if kind == "cpu" else tensor.device.index or 0
    if kind in ("meta", "xla"):
        return Buffer(id(tensor), 0 if tensor.is_meta else tensor.nbytes, device)
    if type(tensor).__name__ == "DTensor":
        return buffer(tensor._local_tensor)
    # Past the engine's patch, which would load an evicted tensor and keep it in memory.
    storage = loaded("torch")._C.TensorBase.untyped_storage(tensor)
    if size := storage.nbytes():
        return Buffer(storage.data_ptr(), size, device)
    return Buffer(id(storage), tensor.nbytes, device, is_resident=False)


def graph_of(tensor: torch.Tensor) -> torch.autograd.graph.Node | None:
    """Return a tensor's `grad_fn`, or None if it has none or is not a torch tensor."""
    return loaded("torch").Tensor.grad_fn.__get__(tensor) if is_tensor(type(tensor)) else None


def without_subclass_hooks() -> AbstractContextManager[object]:
    """Return a context in which reading a tensor's properties calls no `__torch_function__`."""
    torch = loaded("torch")
    return torch._C.DisableTorchFunction() if torch else nullcontext()


def is_module(kind: type) -> bool:
    torch = loaded("torch")
    return torch is not None and issubclass(kind, torch.nn.Module)


def compiler_is_loaded() -> bool:
    """Return whether `torch._dynamo` is imported. Importing it only to reset it takes seconds."""
    return loaded("torch._dynamo") is not None


def clear_compiled_code() -> None:
    if compiler_is_loaded():
        loaded("torch").compiler.reset()


def empty_cache() -> None:
    """Release the allocator's unused blocks to the driver, without starting a CUDA context."""
    if device := _accelerator() or _mps():
        device.empty_cache()


def empty_host_cache() -> None:
    """Release the cached pinned host memory, in the releases of torch that can."""
    accelerator = _accelerator()
    # It crashes for a device that has no such cache.
    if accelerator and accelerator.current_accelerator().type in ("cuda", "xpu"):
        getattr(accelerator, "empty_host_cache", lambda: None)()


def _accelerator() -> Any:
    """Return `torch.accelerator`, if it has an allocator that is in use. MPS has its own calls."""
    accelerator = getattr(loaded("torch"), "accelerator", None)
    if accelerator is None or not hasattr(accelerator, "memory_stats"):
        return None
    if (device := accelerator.current_accelerator()) is None or device.type == "mps":
        return None
    return accelerator if loaded("torch")._C._accelerator_isAllocatorInitialized() else None


def _limit(index: int) -> tuple[int, int, int]:
    """Return the bytes that this process may use of a device, those unreserved, and its size."""
    torch = loaded("torch")
    module = torch.get_device_module()
    read = getattr(torch.accelerator, "get_memory_info", None) or module.mem_get_info
    unreserved, size = read(index)
    fraction = getattr(module, "get_per_process_memory_fraction", lambda _: 1)(index)
    return int(size * fraction), unreserved, size


def _mps() -> Any:
    torch = loaded("torch")
    return torch.mps if torch and torch.backends.mps.is_available() else None
