"""Keeping old checkpoint files safe while their space or their name is needed."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from memguard_callbacks.events import contained
from memguard_callbacks.probes.host import available
from memguard_callbacks.storage.files import (
    copy_file,
    copy_permissions,
    is_real_file,
    shelter_behind,
)
from memguard_callbacks.storage.space import room_at
from memguard_callbacks.storage.staging import CannotStage, write_beside
from memguard_callbacks.storage.workspace import Workspace

SYSTEM_PLACES = ("/var/tmp", "/dev/shm")
_OLD, _ORIGIN, _OVERWRITING = "old", "origin", "overwriting"
# A file changed this long after its overwrite began is taken for the user's own later save.
_LONGEST_WRITE_SECONDS = 10 * 60


def shelter_places(spill_dir: str | None) -> Iterator[str]:
    """Folders that may be on another filesystem, best first."""
    places = [spill_dir] if spill_dir else []
    with suppress(OSError):
        places.append(tempfile.gettempdir())
    return filter(os.path.isdir, dict.fromkeys(map(os.path.abspath, (*places, *SYSTEM_PLACES))))


def memory_can_spare(size: int) -> bool:
    with contained("reading free memory"):
        return available() > 2 * size
    return False


class Shelter:
    """Old files of one folder, held in a workspace that records where they came from."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    @classmethod
    def with_copies(cls, files: Sequence[str], spill_dir: str | None) -> "Shelter | None":
        """Copy the files to the first place with room for them, if there is one."""
        size, home = sum(map(os.path.getsize, files)), room_at(files[0]).device
        if spill_dir:
            with suppress(OSError):
                os.makedirs(spill_dir, exist_ok=True)
        for place in shelter_places(spill_dir):
            room, in_memory = room_at(place), _is_in_memory(place)
            # The new file needs room too, and so do a data loader's workers in /dev/shm.
            is_shared = room.device == home or place == "/dev/shm"
            if room.free < size * (2 if is_shared else 1):
                continue
            if in_memory and not memory_can_spare(size):
                continue
            with suppress(OSError):
                return cls._fill(place, files, move=False)
        return None

    @classmethod
    def by_renaming(cls, files: Sequence[str]) -> "Shelter | None":
        """Move the files out of the way within their own folder, which takes no time."""
        with suppress(OSError):
            return cls._fill(os.path.dirname(files[0]), files, move=True)
        return None

    @classmethod
    def _fill(cls, place: str, files: Sequence[str], move: bool) -> "Shelter":
        shelter = cls(Workspace.create(place))
        try:
            os.mkdir(shelter.workspace / _OLD)
            if move:
                shelter._record_origin(files[0])
            for file in files:
                (os.rename if move else copy_file)(file, shelter._copy_of(file))
            if not move:  # Last, so that a half-made copy is never restored.
                shelter._record_origin(files[0])
        except BaseException:
            shelter.close(saved=False)
            raise
        return shelter

    @property
    def origin(self) -> str | None:
        with suppress(OSError):
            folder, end, _ = Path(self.workspace / _ORIGIN).read_bytes().partition(b"\0")
            return os.fsdecode(folder) if end else None
        return None

    def free_their_space(self) -> None:
        """Put links to the copies in place of the files, so that their paths load throughout."""
        for file, copy in self._files():
            try:
                _swap_for_link(file, copy)
            except OSError:  # No room for the link before the file has gone, or no links at all.
                os.unlink(file)
                with suppress(OSError):
                    os.symlink(copy, file)

    def expect_overwrite(self) -> None:
        """Note that the files at the old paths will be torn until the save has ended."""
        Path(self.workspace / _OVERWRITING).touch()

    def forget(self, file: str) -> None:
        with suppress(OSError):
            os.unlink(self._copy_of(file))

    def close(self, *, saved: bool, after_kill: bool = False) -> list[str]:
        """Put back each file that no whole new one has replaced, and return their paths.

        Raises OSError, and stays for a later recovery, if one can't be put back.
        """
        try:
            if saved:
                Path(self.workspace / _OVERWRITING).unlink(missing_ok=True)
            wanted = []
            for file, copy in self._files():
                is_stand_in = shelter_behind(file) == self.workspace.path
                if is_stand_in or not os.path.lexists(file) or self._is_torn(file, after_kill):
                    wanted.append((file, copy))
                    continue
                if saved:
                    copy_permissions(copy, file)
                self.forget(file)
            self._copy_back([(file, copy) for file, copy in wanted if not _swap_back(file, copy)])
        except BaseException:
            self.workspace.release()
            raise
        Path(self.workspace / _ORIGIN).unlink(missing_ok=True)
        self.workspace.remove()
        return [file for file, _ in wanted]

    def _copy_back(self, files: list[tuple[str, str]]) -> None:
        """Restore files that have room only where they stand, or else link to their copies."""
        if not files:
            return
        with suppress(OSError):
            self.expect_overwrite()
        for file, _ in files:
            if os.path.islink(file):
                os.unlink(file)
        try:
            for file, copy in files:
                copy_file(copy, file)
        except OSError:
            for file, _ in files:
                with suppress(OSError):
                    os.unlink(file)
            for file, copy in files:
                with suppress(OSError):
                    os.symlink(copy, file)
            if all(os.path.islink(file) for file, _ in files):
                Path(self.workspace / _OVERWRITING).unlink(missing_ok=True)
            raise

    def _is_torn(self, file: str, after_kill: bool) -> bool:
        marker = self.workspace / _OVERWRITING
        if not os.path.exists(marker):
            return False
        age = os.lstat(file).st_mtime - os.stat(marker).st_mtime
        return not after_kill or age < _LONGEST_WRITE_SECONDS

    def _record_origin(self, file: str) -> None:
        Path(self.workspace / _ORIGIN).write_bytes(os.fsencode(os.path.dirname(file)) + b"\0")

    def _copy_of(self, file: str) -> str:
        return os.path.join(self.workspace / _OLD, os.path.basename(file))

    def _files(self) -> list[tuple[str, str]]:
        origin = self.origin
        names = sorted(os.listdir(self.workspace / _OLD)) if origin else []
        return [(os.path.join(origin or "", name), self._copy_of(name)) for name in names]


def _swap_for_link(file: str, copy: str) -> None:
    workspace = Workspace.create(os.path.dirname(file))
    try:
        os.symlink(copy, workspace / "link")
        os.replace(workspace / "link", file)
    finally:
        workspace.remove()


def _swap_back(file: str, copy: str) -> bool:
    """Restore a file in one step, if that can be done."""
    if is_real_file(file) and os.stat(file).st_nlink > 1:
        return False  # Its other names were torn with it.
    with suppress(OSError):
        os.replace(copy, file)
        return True
    if not is_real_file(file):
        with suppress(CannotStage, OSError):
            write_beside(file, lambda staged: copy_file(copy, staged))
            return True
    return False


def _is_in_memory(place: str) -> bool:
    with contained("listing the filesystems"):
        device = os.stat(place).st_dev
        mounts = (m for m in psutil.disk_partitions(all=True) if m.fstype in ("tmpfs", "ramfs"))
        return any(room_at(mount.mountpoint).device == device for mount in mounts)
    return place == "/dev/shm"
