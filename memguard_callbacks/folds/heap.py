"""Giving the C heap's free memory back to the system. glibc only; elsewhere it does nothing."""

import ctypes
import os
import platform
import threading
from typing import Any

from memguard_callbacks.sizes import MIB

_ARENAS_PER_CORE = 8
_ARENA_HEAP_MIB = 64
_MOST_THREADS = 256


def trim_heap() -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.restype, libc.free.argtypes = None, [ctypes.c_void_p]
    try:
        _shrink_thread_arenas(libc)
    finally:
        libc.malloc_trim(0)


def _shrink_thread_arenas(libc: Any) -> None:
    """`malloc_trim` skips the free end of each thread's arena, where XLA leaves tens of MiB.

    glibc cuts that end off only when a `free` leaves it large. So a thread in each arena takes
    a heap's worth, untouched, and frees it. `mallopt` would do too, but can't be undone, and
    slows training.
    """
    # New threads first use up the arenas that may still be made, then take turns over all.
    count = 2 * _ARENAS_PER_CORE * (os.cpu_count() or 1)
    if count > _MOST_THREADS:
        return
    visited, all_visited = threading.Semaphore(0), threading.Event()

    def visit() -> None:
        try:
            for block in [libc.malloc(MIB) for _ in range(_ARENA_HEAP_MIB)]:
                libc.free(block)
        finally:
            visited.release()
        all_visited.wait()  # The next thread would inherit this arena.

    threads = []
    try:
        for _ in range(count):
            thread = threading.Thread(target=visit, name="memguard-trim", daemon=True)
            thread.start()
            threads.append(thread)
            visited.acquire()
    finally:
        all_visited.set()
        for thread in threads:
            thread.join()
