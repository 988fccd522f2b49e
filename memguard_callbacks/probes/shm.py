"""/dev/shm, through which loader workers and ranks pass tensors."""

import shutil
from typing import NamedTuple


class SharedMemory(NamedTuple):
    used: int
    limit: int


def shared_memory() -> SharedMemory | None:
    """Return all processes' use of /dev/shm and its size, or None if it is absent or unsized."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return SharedMemory(usage.used, usage.total) if usage.total else None
