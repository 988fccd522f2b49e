"""Writing files beside their final place, and renaming them into it."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from memguard_callbacks.storage.files import copy_permissions, destination
from memguard_callbacks.storage.seams import seam
from memguard_callbacks.storage.workspace import Workspace

STAGING_INODES = 4
_NEW, _COMPLETE = "new", "complete"


class CannotStage(Exception):
    """The folder won't take a workspace or a rename. Writing straight to the file may work."""


def write_beside(target: str, write: Callable[[str], object], name: str | None = None) -> list[str]:
    """Call `write` with a path in a workspace, and move all it writes there to `target`'s folder.

    The writer sees the file under `name`, by default its own. Returns the files' final paths.
    """
    folder, own_name = os.path.split(target)
    name = name or own_name
    with ExitStack() as stack:
        try:
            workspace = Workspace.create(folder)
            stack.callback(workspace.remove)
            os.mkdir(workspace / _NEW)
        except Exception as error:
            raise CannotStage from error
        staged = Path(workspace / _NEW)
        with temporary_files_in(workspace):
            write(str(staged / name))
        try:
            if name != own_name and (staged / name).exists():
                os.replace(staged / name, staged / own_name)
            if len(_staged_files(workspace)) > 1:
                # From here on a recovery finishes the renames, so the files stay a matching set.
                Path(workspace / _COMPLETE).touch()
            return _commit(workspace)
        except OSError as error:
            raise CannotStage from error
        except BaseException:
            finish_commit(workspace)
            raise


def finish_commit(workspace: Workspace) -> None:
    """Do the renames that an interruption left undone."""
    if os.path.exists(workspace / _COMPLETE):
        _commit(workspace, unless_newer=True)


@contextmanager
def temporary_files_in(workspace: Workspace) -> Iterator[None]:
    """Keep this thread's anonymous temporary files out of TMPDIR.

    Lightning writes a whole checkpoint there first. That needs room on a second filesystem, and a
    kill leaves a file that nobody can tell from a stranger's.
    """
    thread = threading.get_ident()

    def redirect(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or threading.get_ident() != thread:
            return make(*args, **kwargs)
        return make(dir=workspace.path)

    with seam(tempfile, "mkstemp", redirect), seam(tempfile, "mkdtemp", redirect):
        yield


def _staged_files(workspace: Workspace) -> list[Path]:
    return sorted(path for path in Path(workspace / _NEW).rglob("*") if not path.is_dir())


def _commit(workspace: Workspace, unless_newer: bool = False) -> list[str]:
    written = []
    for staged in _staged_files(workspace):
        path = Path(workspace.path).parent / staged.relative_to(workspace / _NEW)
        # The workspace's own target is resolved already; its companions are not.
        final = destination(str(path))
        with suppress(OSError):
            if unless_newer and os.stat(final).st_mtime > staged.stat().st_mtime:
                continue
        path.parent.mkdir(parents=True, exist_ok=True)
        copy_permissions(final, str(staged))
        os.replace(staged, final)
        written.append(final)
    return written
