"""/dev/shm, through which loader workers and ranks pass tensors."""

import shutil
from typing import NamedTuple


class SharedMemory(NamedTuple):
    used: int
    limit: int


def shared_memory() -> SharedMemory | None:
    """The whole filesystem, whoever uses it. None where there is none, or it has no size."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return SharedMemory(usage.used, usage.total) if usage.total else None
