"""How much a filesystem can still take, and the error for when it is not enough."""

import errno
import math
import os
import shutil
import tempfile
import traceback
from dataclasses import dataclass
from types import TracebackType

from memguard_callbacks.diagnosis import explain
from memguard_callbacks.events import log_errors
from memguard_callbacks.paths import nearest_existing
from memguard_callbacks.sizes import MIB, format_size

_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Room:
    """What is free. A figure that the filesystem doesn't give is infinite: the write will tell."""

    free: float = math.inf
    inodes: float = math.inf
    device: int | None = None
    reserved: int = 0

    @property
    def at_most(self) -> float:
        """Return the free bytes, including the blocks reserved for root if this is root."""
        return self.free + self.reserved


def room_at(path: str) -> Room:
    """Return the room on the filesystem that holds `path`, or will once its folders are made."""
    with log_errors("reading free space"):
        path = nearest_existing(path)
        device = os.stat(path).st_dev
        if not hasattr(os, "statvfs"):
            return Room(shutil.disk_usage(path).free, device=device)
        stats = os.statvfs(path)
        return Room(
            stats.f_bavail * stats.f_frsize if stats.f_blocks else math.inf,
            stats.f_favail if stats.f_files and stats.f_favail >= 0 else math.inf,  # CephFS: -1
            device,
            max(stats.f_bfree - stats.f_bavail, 0) * stats.f_frsize if os.geteuid() == 0 else 0,
        )
    return Room()


def bytes_on_disk(path: str) -> int:
    """Return a file's size, or less where the filesystem compresses it."""
    status = os.stat(path)
    return min(status.st_size, getattr(status, "st_blocks", 0) * 512 or status.st_size)


def in_blocks(path: str) -> int:
    """Return a file's size, rounded up as most filesystems do."""
    return math.ceil(os.lstat(path).st_size / _BLOCK_BYTES) * _BLOCK_BYTES


def can_grow_by(size: int, target: str) -> bool:
    """Return whether the disk that holds `target` takes `size` more bytes, by writing them."""
    if size <= 0:
        return True
    folder = target if os.path.isdir(target) else os.path.dirname(target)
    try:
        probe = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    except OSError:  # An overwrite needs no new file.
        return True
    try:
        with probe:
            for start in range(0, size, MIB):
                probe.write(bytes(min(MIB, size - start)))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        return not is_disk_full(error)
    return True


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True  # `explain` calls this shared memory if the checkpoint is in /dev/shm.
    with log_errors("classifying an error"):
        found = explain(error)
        return found.resource == "disk" and found.cause != "io_error"  # The disk may be faulty.
    return False


class suppress_disk_full:
    """Leaves its block early if the disk is full. The code after the block can deal with that."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not (isinstance(error, Exception) and is_disk_full(error)):
            return False
        # The frames hold the serialized checkpoint, and perhaps a deleted file's blocks.
        traceback.clear_frames(trace)
        return True


class DiskFull(OSError):
    """A save that did not fit. `details` has its path, and the bytes needed and free."""

    details: dict[str, str | int | None]


def disk_full(
    path: str, needed: int | None = None, room: Room | None = None, remark: str = ""
) -> DiskFull:
    """Make the error for a save of `needed` bytes. The `room` is by default what `path` has now."""
    room = room or room_at(path)
    free = int(room.free) if math.isfinite(room.free) else None
    figures = [f"needs {format_size(needed)}"] if needed else []
    if free is not None:
        figures.append(f"{format_size(free)} free")
    if room.inodes < 2:
        figures.append("out of inodes")
    elif needed and room.free > 1.1 * needed:
        figures.append("yet it did not fit: there is a quota, or it needs more than was estimated")
    if remark:
        figures.append(remark)
    reason = os.strerror(errno.ENOSPC) + (f" ({', '.join(figures)})" if figures else "")
    error = DiskFull(errno.ENOSPC, reason, path)
    error.details = {"path": path, "needed_bytes": needed, "free_bytes": free}
    return error
