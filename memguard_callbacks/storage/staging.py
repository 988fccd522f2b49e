"""Files that wait in a workspace, on any disk, and then take the place of a folder's files."""

import os
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from memguard_callbacks.events import log_errors
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.probes.host import available
from memguard_callbacks.probes.mounts import Mounts
from memguard_callbacks.storage import files
from memguard_callbacks.storage.placeholders import Placeholders
from memguard_callbacks.storage.space import is_disk_full, room_at
from memguard_callbacks.storage.workspace import NEW, OLD, CannotStage, Workspace

# The records in a workspace. Either of the first two seals it; the first names another folder.
_ORIGIN, _COMPLETE, _DROPPED, _OVERWRITING = "origin", "complete", "dropped", "overwriting"
# A file changed this long after its overwrite began is taken for the user's own later save,
# unless it is an unfinished copy.
_LONGEST_WRITE_SECONDS = 10 * 60
SYSTEM_FOLDERS = ("/var/tmp", "/dev/shm")


class Move(NamedTuple):
    staged: str
    final: str


def _copy_behind_links(moves: Sequence[Move]) -> list[Move]:
    """Copy staged files in place of old ones, and return the moves that can't be made this way.

    Each path links to its staged file until the copy is whole.
    """
    try:
        home = Workspace.for_renames(min((os.path.dirname(final) for _, final in moves), key=len))
    except CannotStage:
        return list(moves)
    try:
        linked = [move for move in moves if _swap_for_link(move, home)]
        return [move for move in moves if move not in linked or not _copy_beside(move, home)]
    finally:
        home.remove()


def _swap_for_link(move: Move, home: Workspace) -> bool:
    link = home / "link"
    try:
        is_old = files.is_real_file(move.final)
        if is_old and not files.has_one_name(move.final):
            return False  # Its room is freed only by an overwrite.
        files.remove(link)
        os.symlink(move.staged, link)
        if not is_old:
            os.replace(link, move.final)
            return True
        with open(move.final, "r+b", buffering=0) as old:
            os.replace(link, move.final)
            old.truncate(0)  # As an overwrite does. A reader that has it open would keep its room.
    except OSError:
        return os.path.islink(move.final)
    return True


def _copy_beside(move: Move, home: Workspace) -> bool:
    copy = os.path.join(home / NEW, os.path.basename(move.final))
    try:
        files.copy_file(move.staged, copy)
        files.flush(copy)
        os.replace(copy, move.final)
    except OSError:
        files.remove(copy)
        return False
    return True


def _copy_over(moves: Sequence[Move]) -> None:
    """Copy staged files onto their paths. If the disk fills, leave links to them and raise."""
    try:
        # Those that shrink go first, and make room for those that grow.
        for staged, final in sorted(moves, key=_growth):
            if os.path.islink(final):
                os.unlink(final)
            files.copy_file(staged, final)
            files.flush(final)
    except OSError as error:
        for staged, final in moves if is_disk_full(error) else ():
            with suppress(OSError):
                files.remove(final)
                os.symlink(staged, final)
        raise


def _growth(move: Move) -> int:
    old = os.path.getsize(move.final) if files.is_real_file(move.final) else 0
    return os.path.getsize(move.staged) - old


class Staged:
    """A new save on its way to `folder`, or old files that go back there if a save fails.

    Until it is sealed it counts for nothing. After that, a recovery commits it if this process
    doesn't live to.
    """

    def __init__(self, workspace: Workspace, folder: str, *, holds_old: bool = False) -> None:
        self.workspace = workspace
        self.folder = folder
        self.holds_old = holds_old
        self.dropped: list[str] = []
        """Paths that go when it is committed."""
        self._root = workspace / (OLD if holds_old else NEW)

    @classmethod
    def sealed_in(cls, workspace: Workspace) -> "Staged | None":
        """Read the records of an earlier process's workspace. Return None if it wasn't sealed."""
        origins = _read_paths(workspace / _ORIGIN)
        if not origins and not os.path.exists(workspace / _COMPLETE):
            return None
        folder = os.path.normpath(os.path.join(os.path.dirname(workspace.path), *origins))
        staged = cls(workspace, folder, holds_old=os.path.isdir(workspace / OLD))
        staged.dropped = [os.path.join(folder, name) for name in _read_paths(workspace / _DROPPED)]
        return staged

    def path_for(self, final: str) -> str:
        """Return where the file that belongs at `final` waits."""
        path = os.path.join(self._root, os.path.relpath(final, self.folder))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return path

    def write(
        self, write: Callable[[str], object], target: str, name: str, *, mirror: bool
    ) -> None:
        """Have `write` save `target` here, under `name`. With `mirror`, it sees the old folder."""
        own = self.path_for(target)
        given = os.path.join(self._root, name)
        shown = Placeholders(target, given) if mirror and os.path.isdir(target) else None
        with temporary_files_in(self.workspace):
            write(given)
        if shown:
            self.dropped += shown.withdraw()
        if given != own and os.path.lexists(given):
            os.replace(given, own)

    def moves(self) -> list[Move]:
        return [
            Move(path, self._final(path))
            for path in files.tree(self._root)
            if not files.is_real_folder(path)
        ]

    def can_be_renamed(self) -> bool:
        mounts = Mounts()
        here = mounts.point_of(self.workspace.path)
        return all(mounts.point_of(final) == here for _, final in self.moves())

    def flush(self) -> None:
        for path in (*files.tree(self._root), self._root):
            files.flush(path)

    def seal(self) -> None:
        """Record on disk that the files are whole, and where they belong."""
        if self.dropped:
            names = [os.path.relpath(path, self.folder) for path in self.dropped]
            _write_paths(self.workspace / _DROPPED, names)
        home = os.path.dirname(self.workspace.path)
        if home == self.folder:
            Path(self.workspace / _COMPLETE).touch()
        else:  # Relative where it can be: the disk may be mounted elsewhere next time.
            is_inside = os.path.dirname(home) == self.folder and self.can_be_renamed()
            _write_paths(self.workspace / _ORIGIN, [os.pardir if is_inside else self.folder])
        files.flush(self.workspace.path)
        files.flush(home)

    def expect_overwrite(self) -> None:
        """Record that the final paths are being overwritten, so that a recovery replaces them."""
        Path(self.workspace / _OVERWRITING).touch()

    def end_overwrite(self) -> None:
        files.remove(self.workspace / _OVERWRITING)

    def commit(self, moves: Sequence[Move] | None = None) -> list[str]:
        """Put the files in place, or only `moves`, and return their paths.

        After an error the workspace stays, for a recovery.
        """
        try:
            moves = self.moves() if moves is None else moves
            for staged, final in moves if not self.holds_old else ():
                files.copy_permissions(final, staged)
            for path in sorted(self.dropped, reverse=True):
                files.remove_entry(path)
            folders = [self._final(p) for p in files.tree(self._root) if files.is_real_folder(p)]
            for folder in folders:
                os.makedirs(folder, exist_ok=True)
            left = [move for move in moves if not self._rename(move)]
            if left and (left := _copy_behind_links(left)):
                with suppress(OSError):
                    self.expect_overwrite()
                _copy_over(left)
            for folder in {self.folder, *folders, *(os.path.dirname(final) for _, final in moves)}:
                files.flush(folder)
        except BaseException:
            self.workspace.release()
            raise
        self.discard()
        return [final for _, final in moves]

    def resume(self) -> list[str]:
        """Commit what an interruption left undone, but for files that have been saved since."""
        # A folder goes only if it is empty, and emptying it has made it look new.
        self.dropped = [p for p in self.dropped if files.is_real_folder(p) or self._is_older(p)]
        return self.commit(list(filter(self._is_awaited, self.moves())))

    def discard(self) -> None:
        for record in (_ORIGIN, _COMPLETE):  # First, so that half a set is never committed.
            files.remove(self.workspace / record)
        self.workspace.remove()

    @contextmanager
    def discarded_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.discard()
            raise

    @contextmanager
    def resumed_on_interrupt(self) -> Iterator[None]:
        """Finish the commit if Ctrl-C interrupts the block.

        A notebook's user would load the file before any recovery has run.
        """
        try:
            yield
        except Exception:
            raise
        except BaseException as interrupt:
            traceback.clear_frames(interrupt.__traceback__)  # They may hold a deleted file's room.
            with suppress(OSError):
                self.resume()
            raise

    def _final(self, staged: str) -> str:
        path = os.path.join(self.folder, os.path.relpath(staged, self._root))
        is_replaced = os.path.islink(staged) or path in self.dropped
        return path if is_replaced else files.destination(path)

    def _rename(self, move: Move) -> bool:
        if self.holds_old and files.is_real_file(move.final) and not files.has_one_name(move.final):
            return False  # Its other names were torn with it.
        if os.path.islink(move.staged) and not self.can_be_renamed():
            files.remove(move.final)
            os.symlink(os.readlink(move.staged), move.final)
            return True
        try:
            os.replace(*move)
        except OSError:
            return False
        return True

    def _is_awaited(self, move: Move) -> bool:
        """Return whether the final path still lacks its file, and holds no later save."""
        staged, final = move
        if not os.path.lexists(final) or files.workspace_behind(final) == self.workspace.path:
            return True
        with suppress(OSError):
            began = os.stat(self.workspace / _OVERWRITING).st_mtime
            is_soon_after = os.lstat(final).st_mtime < began + _LONGEST_WRITE_SECONDS
            return is_soon_after or files.is_start_of(final, staged)
        return not self.holds_old and self._is_older(final)

    def _is_older(self, path: str) -> bool:
        """Return whether `path` was last changed before this save was sealed."""
        for record in (_ORIGIN, _COMPLETE):
            with suppress(OSError):
                return os.lstat(path).st_mtime <= os.stat(self.workspace / record).st_mtime
        return False


@contextmanager
def temporary_files_in(workspace: Workspace) -> Iterator[None]:
    """Keep this thread's anonymous temporary files out of TMPDIR.

    fsspec writes a whole checkpoint there first. That needs room on a second filesystem, and a
    kill leaves a file that nobody can tell from a stranger's.
    """

    def redirect(make: Function, *args: object, **kwargs: object) -> object:
        if args or kwargs:
            return make(*args, **kwargs)
        return make(dir=workspace.path)

    with (
        patch(tempfile, "mkstemp", redirect, this_thread=True),
        patch(tempfile, "mkdtemp", redirect, this_thread=True),
    ):
        yield


def _write_paths(record: str, paths: list[str]) -> None:
    Path(record).write_bytes(b"".join(os.fsencode(path) + b"\0" for path in paths))
    files.flush(record)


def _read_paths(record: str) -> list[str]:
    """Return the paths in a record. The last one counts only if it was written to its end."""
    with suppress(OSError):
        return list(map(os.fsdecode, Path(record).read_bytes().split(b"\0")[:-1]))
    return []


def scratch_folders(spill_dir: str | None) -> Iterator[str]:
    """Return the folders in which a save can be staged on another filesystem, best first."""
    places = [spill_dir] if spill_dir else []
    with suppress(OSError):
        places.append(tempfile.gettempdir())
    return filter(os.path.isdir, dict.fromkeys(map(os.path.realpath, (*places, *SYSTEM_FOLDERS))))


def stage_on_scratch_disk(
    size: int, folder: str, spill_dir: str | None, *, holds_old: bool = False
) -> Staged | None:
    """Make a workspace in the first place with room for `size` bytes that belong in `folder`."""
    if spill_dir:
        with suppress(OSError):
            os.makedirs(spill_dir, exist_ok=True)
    device, mounts = room_at(folder).device, Mounts()
    for place in scratch_folders(spill_dir):
        room = room_at(place)
        # The other copy needs room too, and so do a data loader's workers in /dev/shm.
        is_shared = room.device == device or place == "/dev/shm"
        if room.free < size * (2 if is_shared else 1) or mounts.keeps_deleted_files(place):
            continue
        if not mounts.is_in_memory(place) or memory_can_spare(size):
            with suppress(OSError):
                return Staged(Workspace.create(place), folder, holds_old=holds_old)
    return None


def memory_can_spare(size: int) -> bool:
    with log_errors("reading free memory"):
        return available() > 2 * size
    return False
