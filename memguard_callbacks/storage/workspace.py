"""The guard's hidden temporary folders, and whether the process that made one is gone."""

import errno
import hashlib
import os
import re
import secrets
import shutil
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from memguard_callbacks.probes.identity import boot_id, start_time
from memguard_callbacks.probes.mounts import Mounts

# A workspace holds its files in one of these folders.
NEW, OLD = "new", "old"

_NAME = re.compile(
    r"\.memguard-(?P<host>[0-9a-f]{6})(?P<boot>[0-9a-f]{6})-(?P<pid>\d+)-(?P<born>\d+)-[0-9a-f]{8}"
)
# Another machine's locks may not show here, so its folders must also have been left alone.
_FOREIGN_IDLE_SECONDS = 15 * 60
_in_use: set[str] = set()
# Remembered, since a bucket that can't rename may not delete a workspace either.
_without_renames: set[str] = set()


class CannotStage(Exception):
    """The folder won't take a workspace or a rename. Writing straight to the file may work."""

    def __init__(self, *, is_full: bool = False) -> None:
        self.is_full = is_full


class Workspace:
    """A folder that is locked while a process works in it. The lock dies with the process."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock: int | None = None

    @classmethod
    def create(cls, parent: str) -> "Workspace":
        pid = os.getpid()
        name = f".memguard-{_host()}{_boot()}-{pid}-{_born(pid) or 0}-{secrets.token_hex(4)}"
        workspace = cls(os.path.join(parent, name))
        _in_use.add(name)
        try:
            os.mkdir(workspace.path, 0o700)
            workspace._take_lock(os.O_CREAT)
        except BaseException:
            workspace.remove()
            raise
        return workspace

    @classmethod
    def for_renames(cls, parent: str) -> "Workspace":
        """Make a workspace whose files can be renamed into `parent`, or raise CannotStage."""
        if parent in _without_renames or Mounts().keeps_deleted_files(parent):
            raise CannotStage
        try:
            with ExitStack() as on_failure:
                workspace = cls.create(parent)
                on_failure.callback(workspace.remove)
                os.mkdir(workspace / NEW)
                Path(workspace / "probe").touch()
                os.replace(workspace / "probe", workspace / "renamed")
                os.unlink(workspace / "renamed")
                on_failure.pop_all()
        except Exception as error:
            code = getattr(error, "errno", None)
            if code in (errno.ENOSYS, errno.ENOTSUP):
                _without_renames.add(parent)
            raise CannotStage(is_full=code in (errno.ENOSPC, errno.EDQUOT)) from error
        return workspace

    @classmethod
    def adopt(cls, path: str) -> "Workspace | None":
        """Take over this user's workspace at `path`, if its maker is done with it or dead."""
        maker = _NAME.fullmatch(os.path.basename(path))
        if not maker or os.path.islink(path) or not os.path.isdir(path):
            return None
        if _is_alive(maker) or not _is_this_users(path):
            return None
        workspace = cls(path)
        if maker["host"] != _host() and maker["boot"] != _boot() and not workspace._is_idle():
            return None
        try:
            locked_by_another = not workspace._take_lock()
        except FileNotFoundError:
            locked_by_another = False
        if locked_by_another:
            workspace.release()
            return None
        return workspace

    def __truediv__(self, name: str) -> str:
        return os.path.join(self.path, name)

    def release(self) -> None:
        """Unlock the workspace, and leave its contents for a later recovery."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
        _in_use.discard(os.path.basename(self.path))

    def remove(self) -> None:
        self.release()  # First, since NFS and Windows can't remove a folder with an open file.
        shutil.rmtree(self.path, ignore_errors=True)

    def _take_lock(self, flags: int = 0) -> bool:
        self._lock = os.open(self / "lock", os.O_RDWR | flags, 0o600)
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # Without locks, the process id in the name has to do.
                return not isinstance(error, BlockingIOError)
        return True

    def _is_idle(self) -> bool:
        paths = (Path(self.path), *Path(self.path).rglob("*"))
        return time.time() - max(p.lstat().st_mtime for p in paths) > _FOREIGN_IDLE_SECONDS


def is_workspace(path: str) -> bool:
    return bool(_NAME.fullmatch(os.path.basename(path)))


def _is_this_users(path: str) -> bool:
    """Return whether this user made a workspace. A stranger's could name any file to overwrite."""
    owner = os.stat(path).st_uid
    if not hasattr(os, "geteuid") or owner == os.geteuid():
        return True
    # NFS, SMB and FUSE mounts may show another owner for all that this user makes.
    with suppress(OSError), tempfile.TemporaryFile(dir=os.path.dirname(path)) as file:
        return os.fstat(file.fileno()).st_uid == owner
    return False


def _is_alive(maker: re.Match[str]) -> bool:
    if maker[0] in _in_use:
        return True
    pid = int(maker["pid"])
    is_from_here = (maker["host"], maker["boot"]) == (_host(), _boot())
    return is_from_here and pid != os.getpid() and _born(pid) == int(maker["born"])


def _born(pid: int) -> int | None:
    started = start_time(pid)
    return None if started is None else int(started)


def _host() -> str:
    return _digest(socket.gethostname())


def _boot() -> str:
    """Return a digest of the boot id, which a machine's containers share as they share locks."""
    return _digest(boot_id() or socket.gethostname())


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:6]
