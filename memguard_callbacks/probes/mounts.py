"""Which filesystem a path is on, and what is special about its kind."""

import os

import psutil

from memguard_callbacks.events import log_errors

_IN_MEMORY = ("tmpfs", "ramfs")
_COLAB_DRIVE = "fuse.drive"


class Mounts:
    """The mount table as it is now. Where it can't be read, all paths are on one plain mount."""

    def __init__(self) -> None:
        self._kinds: dict[str, str] = {}
        with log_errors("listing the filesystems"):
            self._kinds = {m.mountpoint: m.fstype for m in psutil.disk_partitions(all=True)}

    def point_of(self, path: str) -> str:
        """Return the mount point above `path`, or the path itself if it is a mounted file."""
        while path not in self._kinds and path != os.path.dirname(path):
            path = os.path.dirname(path)
        return path

    def is_in_memory(self, folder: str) -> bool:
        return self._kind_of(folder) in _IN_MEMORY or folder == "/dev/shm"

    def keeps_deleted_files(self, folder: str) -> bool:
        """Return whether `folder` is on Google Drive, whose Trash counts against the quota."""
        return self._kind_of(folder) == _COLAB_DRIVE

    def _kind_of(self, folder: str) -> str | None:
        return self._kinds.get(self.point_of(os.path.realpath(folder)))
