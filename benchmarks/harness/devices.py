"""Starting a stack's device, waiting for it, and reading memory on it and on the host."""

import ctypes
import importlib
import sys

from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.probes.host import own_memory
from tests.support.limits import MIB, prepare_device, reset_resident_peak, resident_peak

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_failed_arrays = {}


def start(setting):
    if setting.stack != "tensorflow":
        sys.modules["tensorflow"] = None  # Keras and TensorBoard would import it, which is slow.
    framework = importlib.import_module(setting.backend)
    prepare_device(setting.stack, setting.device)
    if setting.device == "gpu" and setting.backend == "torch":
        framework.zeros(1, device="cuda")
    if setting.device == "gpu" and not device_memory(setting.backend):
        raise RuntimeError(f"{setting.backend} can't use the GPU. Pass --device cpu.")


def wait_for_steps(setting):
    """A turn must not end with its steps still running in the background."""
    framework = sys.modules[setting.backend]
    if setting.backend == "jax":
        arrays = (a for a in framework.live_arrays() if id(a) not in _failed_arrays)
        framework.block_until_ready([array for array in arrays if not array.is_deleted()])
    elif setting.device == "gpu" and setting.backend == "torch":
        framework.cuda.synchronize()
    elif setting.device == "gpu":
        framework.test.experimental.sync_devices()


def ignore_failed_arrays(setting):
    """The results of a failed JAX step would raise its error again at every later wait."""
    for array in sys.modules["jax"].live_arrays() if setting.backend == "jax" else ():
        try:
            array.block_until_ready()
        except RuntimeError:
            _failed_arrays[id(array)] = array  # Deleting one can abort the process.


def host_memory():
    """Resident bytes, without mapped files or the heap's free pages."""
    ctypes.CDLL(None).malloc_trim(0)
    return own_memory().held


class Peak:
    """How far a torch process's memory rises from now on, on its device."""

    def __init__(self, setting):
        self._cuda = sys.modules["torch"].cuda if setting.device == "gpu" else None
        if self._cuda:
            self._cuda.reset_peak_memory_stats()
            self._before = self._cuda.memory_allocated()
        else:
            host_memory()
            reset_resident_peak()
            self._before = resident_peak()

    def rise(self):
        return (self._cuda.max_memory_allocated() if self._cuda else resident_peak()) - self._before


def keep_heap():
    """Have glibc give back nothing that is freed."""
    _set_malloc_thresholds(mmap=32 * MIB, trim=1024 * MIB)


def map_blocks_above(size=MIB):
    """Have glibc give such blocks back when they are freed, as the guard does under a limit."""
    _set_malloc_thresholds(mmap=size, trim=2 * size)


def _set_malloc_thresholds(mmap, trim):
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, mmap)
    libc.mallopt(_M_TRIM_THRESHOLD, trim)
