"""Real limits, under which the frameworks' own allocators fail. Only for child processes."""

import contextlib
import gc
import os
import resource
import time
from pathlib import Path

import psutil

MIB = 1 << 20
HEADROOM = 768 * MIB
# Ballast is allocated and never touched, so it is quick. 32 rows fail and a few fit.
BALLAST_PER_ROW = 64 * MIB
# Real activations: one for 32 rows is more than the headroom.
WIDE_PER_ROW, WIDE_HEADROOM = 11 * MIB, 320 * MIB
_TENSORFLOW_GPU_MIB = 6144


def prepare_device(stack, device):
    """Call before the framework first uses the device."""
    if device == "gpu" and stack == "tensorflow":
        import tensorflow as tf

        size = tf.config.LogicalDeviceConfiguration(memory_limit=_TENSORFLOW_GPU_MIB)
        with contextlib.suppress(RuntimeError):  # Already done.
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("GPU")[0], [size]
            )


@contextlib.contextmanager
def limited(stack, device="cpu", headroom=HEADROOM):
    """Leave only `headroom` bytes free, on the host or on the GPU."""
    assert os.getpgrp() == os.getpid(), "Memory is only ever limited in a child process."
    wait_for_jax(stack)
    with host_headroom(headroom) if device == "cpu" else _gpu(stack, headroom):
        yield


def wait_for_jax(stack):
    """Wait until JAX has freed its last step's memory, which would count as room afterwards."""
    if stack == "jax":
        import jax

        for array in jax.live_arrays():
            with contextlib.suppress(RuntimeError):  # An earlier step's result, which has failed.
                array.block_until_ready()
        # A step's temporary arrays are one mapping, larger than any other.
        maps = psutil.Process().memory_maps
        assert soon(lambda: max(x.size for x in maps(False) if x.perms == "rw-p") < 300 * MIB)


def reset_resident_peak():
    Path("/proc/self/clear_refs").write_text("5")


def resident_peak():
    """Return this process's most resident bytes since the last reset."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def soon(condition):
    deadline = time.monotonic() + 30
    while not (holds := condition()) and time.monotonic() < deadline:
        gc.collect(0)
        time.sleep(0.01)
    return holds


@contextlib.contextmanager
def host_headroom(headroom):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + headroom
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextlib.contextmanager
def _gpu(stack, headroom):
    if stack == "jax":
        import jax

        stats = jax.devices()[0].memory_stats()
        free = stats["bytes_limit"] - stats["bytes_in_use"] - headroom
        filler = [jax.numpy.zeros(32 * MIB, "uint8") for _ in range(free // (32 * MIB))]
        yield jax.block_until_ready(filler)
    elif stack == "tensorflow":
        import tensorflow as tf

        used = tf.config.experimental.get_memory_info("GPU:0")["current"]
        yield tf.zeros([(_TENSORFLOW_GPU_MIB * MIB - used - headroom) // 4])
    else:
        import torch

        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + headroom) / total
        )
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
