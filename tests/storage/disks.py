"""Real, small filesystems for a forked child, mounted in a namespace of its own."""

import ctypes
import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from memguard_callbacks.events import EventLog
from memguard_callbacks.storage import staging
from memguard_callbacks.storage.crash_recovery import CrashRecovery
from tests.support.children import stack_environment
from tests.support.network import bring_up_loopback

MIB = 1 << 20
OLD, NEW = b"o" * MIB, b"n" * MIB
_NEW_USER_AND_MOUNT_NAMESPACES = 0x10000000 | 0x00020000
_NEW_NETWORK_NAMESPACE = 0x40000000
_BIND = 4096
_CANNOT_MOUNT = 77
_libc = ctypes.CDLL(None, use_errno=True)
_is_unshared = False


def _cannot_mount(reason):
    # In CI a skip would hide that none of these tests has run.
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"can't mount a tmpfs here: {reason}")


def _unshare():
    global _is_unshared
    if sys.platform != "linux":
        _cannot_mount("it takes Linux")
    uid, gid = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_USER_AND_MOUNT_NAMESPACES):
        _cannot_mount(f"no user namespaces ({os.strerror(ctypes.get_errno())})")
    try:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
    except OSError as error:
        _cannot_mount(error)
    _is_unshared = True


def _mount(source, path, flags, options):
    if not _is_unshared:
        _unshare()
    if _libc.mount(os.fsencode(source), os.fsencode(path), b"tmpfs", flags, options.encode()):
        _cannot_mount(os.strerror(ctypes.get_errno()))


def mount(name, size, inodes=10_000):
    """Call it before the child starts a thread."""
    path = Path(name).absolute()
    path.mkdir(exist_ok=True)
    _mount("tmpfs", path, 0, f"size={int(size)},nr_inodes={inodes}")
    return path


def bind(source, target):
    _mount(source, target, _BIND, "")


def disk_and_tmpdir(size, inodes=10_000, tmpdir_size=64 * MIB):
    """A small disk, and a TMPDIR that is the only other place where files can be set aside."""
    disk, tmpdir = mount("disk", size, inodes), mount("tmpdir", tmpdir_size)
    tempfile.tempdir = os.environ["TMPDIR"] = str(tmpdir)
    staging.SYSTEM_FOLDERS = ()
    return disk, tmpdir


def fill(disk, leaving=0):
    """Take the disk's free space with a file named "filler"."""
    with open(disk / "filler", "ab", buffering=0) as filler:
        filler.write(bytes(max(shutil.disk_usage(disk).free - int(leaving), 0)))


def unfill(disk):
    (disk / "filler").unlink()


def names(folder):
    """Every file and folder under `folder`, but for the filler and torch's cache."""
    paths = (str(path.relative_to(folder)) for path in Path(folder).rglob("*"))
    return sorted(p for p in paths if p != "filler" and not p.startswith("torchinductor"))


def drop_privileges():
    """Make file permissions apply to this process, which is root in its namespace."""
    header = (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert _libc.capset(header, (ctypes.c_uint32 * 6)()) == 0


def loopback_only():
    """Enter a network namespace, since torch's rendezvous listens on every interface."""
    assert _libc.unshare(_NEW_NETWORK_NAMESPACE) == 0
    bring_up_loopback()


def in_a_fork(function):
    """Run `function` in a new process, and return whether SIGKILL ended it."""
    return was_killed(start_fork(function))


def in_a_new_python(test):
    """Run a test in an interpreter without frameworks, whose hundreds of forks are quick."""

    @functools.wraps(test)
    def start(**kwargs):
        code = (
            f"import sys, {__name__} as disks, {test.__module__} as tests\n"
            f"try: tests.{test.__name__}.__wrapped__(**{kwargs!r})\n"
            f"except disks.pytest.skip.Exception: sys.exit({_CANNOT_MOUNT})"
        )
        options = {"env": stack_environment("loop"), "capture_output": True, "text": True}
        ended = subprocess.run([sys.executable, "-c", code], timeout=300, **options)
        if ended.returncode == _CANNOT_MOUNT:
            _cannot_mount("no user namespaces")
        assert ended.returncode == 0, ended.stderr[-4000:]
        assert "Exception ignored" not in ended.stderr

    return start


def start_fork(function):
    if (pid := os.fork()) == 0:
        status = 1
        try:
            function()
            status = 0
        except pytest.skip.Exception:
            status = _CANNOT_MOUNT
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)
    return pid


def was_killed(pid):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status == _CANNOT_MOUNT:
        _cannot_mount("no user namespaces")
    assert status in (0, -signal.SIGKILL), status
    return status != 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def exhaustive(*values):
    """A case for `parametrize` that repeats another, and that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def of_kind(guard, kind):
    return [event for event in guard.events if event.kind == kind]


def die_before_operation(number):
    """Have SIGKILL end this process at its file operation of that number, from 0."""
    operations = itertools.count()
    watched = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink")
    sys.addaudithook(lambda event, _: event in watched and next(operations) == number and die())


def writing(data):
    return lambda path: Path(path).write_bytes(data)


def recover(*folders):
    log = EventLog(verbose=False)
    CrashRecovery(log, None).recover(*map(str, folders))
    return log.events


def call_it_drive(disk):
    """Have the mount table show `disk` as Colab's shows Google Drive."""
    mounts = psutil.disk_partitions(all=True)
    shown = [m._replace(fstype="fuse.drive") if m.mountpoint == str(disk) else m for m in mounts]
    psutil.disk_partitions = lambda all=False: shown
