"""Giving garbage and the C heap's free memory back to the system."""

import ctypes
import gc
import platform

from memguard_callbacks.interrupts import interrupts_deferred


class _HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    )


@interrupts_deferred()
def collect_garbage() -> None:
    # Finalisers that one pass runs can leave more for the next.
    for _ in range(3):
        if not gc.collect():
            break


def trim_heap() -> None:
    """Return the free memory of glibc's heap to the system.

    This misses the free end of each thread's arena. Reaching those takes a thread for every
    possible arena, and what they map would count against `ulimit -d` for good.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def idle_heap() -> int:
    """Return the bytes that glibc's heap has mapped and is not using; 0 before glibc 2.33."""
    read = platform.libc_ver()[0] == "glibc" and getattr(ctypes.CDLL(None), "mallinfo2", None)
    if not read:
        return 0
    read.restype = _HeapFigures
    return read().free
