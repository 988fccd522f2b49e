"""Small operations on checkpoint files and on the links that the guard puts in their place."""

import os
import re
import shutil
from contextlib import suppress

from memguard_callbacks.storage.workspace import is_workspace

SPILL_PREFIX = "memguard-spill-"
_SPILL_FOLDER = re.compile(SPILL_PREFIX + "[0-9a-f]{8}")


def is_spill_folder(path: str) -> bool:
    return bool(_SPILL_FOLDER.fullmatch(os.path.basename(path)))


def spilled_file(link: str) -> str | None:
    """The file in a spill folder that `link` stands for, if it is such a link."""
    target = _link_target(link)
    return target if is_spill_folder(os.path.dirname(target)) else None


def shelter_behind(link: str) -> str | None:
    """The workspace holding the set-aside file that `link` stands for, if it is such a link."""
    workspace = os.path.dirname(os.path.dirname(_link_target(link)))
    return workspace if is_workspace(workspace) else None


def is_real_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def destination(path: str) -> str:
    """Where a save to `path` belongs: through the user's links, but in place of the guard's."""
    for _ in range(40):
        folder, name = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), name)
        if not os.path.islink(path) or spilled_file(path) or shelter_behind(path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return path


def drop_cached_pages(path: str) -> None:
    """Free the memory that caches a file, and leave the file as it is."""
    if hasattr(os, "posix_fadvise") and is_real_file(path):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy_permissions(source: str, target: str) -> None:
    """Give `target` the owner, mode and access list of `source`, as far as we are allowed to."""
    if hasattr(os, "chown"):
        for owner in ("user", "group"):
            with suppress(OSError):
                status = os.stat(source)
                ids = (status.st_uid, -1) if owner == "user" else (-1, status.st_gid)
                os.chown(target, *ids)
    if hasattr(os, "listxattr"):
        with suppress(OSError):
            for name in os.listxattr(source):
                with suppress(OSError):
                    os.setxattr(target, name, os.getxattr(source, name))
    with suppress(OSError):
        shutil.copymode(source, target)


def copy_file(source: str, target: str) -> None:
    """Copy a file with its permissions and times."""
    shutil.copyfile(source, target)
    copy_permissions(source, target)
    with suppress(OSError):
        status = os.stat(source)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _link_target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""
