"""Small operations on checkpoint files and on the links that the guard puts in their place."""

import errno
import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from memguard_callbacks.sizes import MIB
from memguard_callbacks.storage.workspace import is_workspace

SPILL_PREFIX = "memguard-spill-"
_SPILL_FOLDER = re.compile(SPILL_PREFIX + "[0-9a-f]{8}")
# The answers to a flush that mean that the data is not on disk. Others mean that there is no flush.
_NOT_WRITTEN = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


def is_spill_folder(path: str) -> bool:
    return bool(_SPILL_FOLDER.fullmatch(os.path.basename(path)))


def spilled_file(link: str) -> str | None:
    """Return the file in a spill folder that `link` stands for, if it is such a link."""
    target = _link_target(link)
    return target if is_spill_folder(os.path.dirname(target)) else None


def workspace_behind(link: str) -> str | None:
    """Return the workspace holding the staged file that `link` stands for, if it is such a link."""
    return next(filter(is_workspace, map(str, Path(_link_target(link)).parents)), None)


def is_real_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def has_one_name(path: str) -> bool:
    return os.stat(path).st_nlink <= 1


def is_start_of(part: str, whole: str) -> bool:
    """Return whether `part` is what a copy of `whole` leaves if it is cut short."""
    with open(part, "rb") as first, open(whole, "rb") as second:
        return all(block == second.read(len(block)) for block in iter(lambda: first.read(MIB), b""))


def tree(folder: str) -> list[str]:
    """List a folder's contents at any depth, parents first, without the guard's workspaces."""
    paths: list[str] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not is_workspace(name)]
        paths += (os.path.join(parent, name) for name in folders + names)
    return sorted(paths)


def destination(path: str) -> str:
    """Return where a save to `path` belongs: through the user's links, but in place of the guard's.

    A folder that was spilled stays where it is, since it may hold more than the save.
    """
    for _ in range(40):
        folder, name = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), name)
        is_stand_in = (spilled_file(path) or workspace_behind(path)) and not os.path.isdir(path)
        if not os.path.islink(path) or is_stand_in:
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return path


def flush(path: str) -> None:
    """Wait until a file's bytes, or a folder's names, would outlast a power cut."""
    try:
        if is_real_file(path):  # A bare descriptor that Ctrl-C leaked would keep the file's room.
            with open(path, "r+b" if sys.platform == "win32" else "rb", buffering=0) as file:
                os.fsync(file.fileno())
        elif is_real_folder(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    except OSError as error:
        if error.errno in _NOT_WRITTEN and is_real_file(path):
            raise


def remove_entry(path: str) -> None:
    """Remove a file, a link or an empty folder, if that can be done."""
    with suppress(OSError):
        (os.rmdir if is_real_folder(path) else os.unlink)(path)


def remove(path: str) -> None:
    if is_real_folder(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        remove_entry(path)


def drop_cached_pages(path: str) -> None:
    """Free the memory that caches a file, and leave the file as it is."""
    if hasattr(os, "posix_fadvise") and is_real_file(path):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy_permissions(source: str, target: str) -> None:
    """Give `target` the owner, mode and access list of `source`, and let it keep its times."""
    if os.path.isfile(source) and is_real_file(target):
        status = os.stat(target)
        _copy_metadata(source, target)
        with suppress(OSError):
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def copy_file(source: str, target: str) -> None:
    """Copy a file with its owner and mode, and raise nothing if only those are refused."""
    shutil.copyfile(source, target)
    _copy_metadata(source, target)


def _copy_metadata(source: str, target: str) -> None:
    status = os.stat(source)
    for ids in ((status.st_uid, -1), (-1, status.st_gid)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(target, *ids)
    try:
        shutil.copystat(source, target)
    except OSError:  # It gives up before the mode, and a private file must stay private.
        with suppress(OSError):
            shutil.copymode(source, target)


def _link_target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""
