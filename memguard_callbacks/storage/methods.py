"""The ways to write a save, from safest to least safe."""

import errno
import glob
import os
import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from memguard_callbacks.events import EventLog
from memguard_callbacks.storage import files
from memguard_callbacks.storage.crash_recovery import report_stranded
from memguard_callbacks.storage.space import can_grow_by, in_blocks, room_at, suppress_disk_full
from memguard_callbacks.storage.staging import (
    Staged,
    memory_can_spare,
    stage_on_scratch_disk,
    temporary_files_in,
)
from memguard_callbacks.storage.workspace import OLD, CannotStage, Workspace


@dataclass(frozen=True)
class Save:
    """A request to write a checkpoint.

    Attributes:
        write: Writes it to the path it is given, which ends in the same name as `path`.
        size: An estimate in bytes. It may be far off, so by itself it refuses no save.
        form: Saves with the same `form` and `size` are expected to be equally large.
        companions: Patterns for the other files in the folder that it writes.
        retires: Files that are to be deleted once it is written, so that their room counts.
        needs_own_path: `write` may keep the path for later, as to write in the background.
        stages_in_tmpdir: A remote save that is written to TMPDIR first.
    """

    path: str
    write: Callable[[str], object]
    size: int | None = None
    form: Hashable = None
    companions: tuple[str, ...] = ()
    retires: tuple[str, ...] = ()
    needs_own_path: bool = False
    stages_in_tmpdir: bool = False

    @property
    def key(self) -> Hashable:
        return self.form, self.size

    def including(self, paths: list[str], target: str) -> "Save":
        """Return this save, now known to write `paths` too, as when `np.save` adds an ending."""
        others = (path for path in paths if not Path(path).is_relative_to(target))
        names = (glob.escape(os.path.relpath(path, os.path.dirname(target))) for path in others)
        return replace(self, companions=(*self.companions, *names))

    def paths_beside(self, target: str) -> list[str]:
        """List the existing files and folders that this save would write over at `target`."""
        folder = os.path.dirname(target)
        patterns = (os.path.join(glob.escape(folder), name) for name in self.companions)
        paths = {target, *(path for pattern in patterns for path in glob.glob(pattern))}
        paths.update(files.tree(target) if files.is_real_folder(target) else ())
        return sorted(filter(os.path.lexists, paths))


class WriteMethods:
    """The ways to write a save. Each returns the files written, or None if the disk was full.

    CannotStage means that the method can't be used for another reason. In each, `target` is the
    save's path with links resolved, and `was_full` says that lack of room ruled out a safer method.
    """

    def __init__(self, log: EventLog, spill_dir: str | None, warned: set[str]) -> None:
        """Set up the methods. `warned` holds the folders whose overwrite has been announced."""
        self._log = log
        self._spill_dir = spill_dir
        self._warned = warned

    def beside(self, save: Save, target: str, begun: list[str]) -> list[str] | None:
        """Write the save in a hidden folder on the same disk, and rename it into place.

        If the writer fails, `begun` gets the final paths of the files that it had started.
        """
        # A plain overwrite reuses the old file's pages. Fresh ones are slow in a virtual machine.
        for path in save.paths_beside(target):
            files.drop_cached_pages(path)
        staged = stage_beside(target)
        with suppress_disk_full():
            with staged.discarded_on_error():
                try:
                    if not _fill(staged, save, target):
                        return []
                except Exception:
                    begun.extend(final for _, final in staged.moves())
                    raise
                if not staged.can_be_renamed():
                    self._prepare_to_copy(staged, target, was_full=False)
                staged.seal()
            return self._commit(staged)
        return None

    def via_scratch_disk(
        self, save: Save, target: str, retired: list[str], size: int, was_full: bool
    ) -> list[str] | None:
        """Write to another filesystem, and copy that over the old files once it is known to fit."""
        folder = os.path.dirname(target)
        # A folder may hold much that is no part of the save.
        for needed in (size, 0) if os.path.isdir(target) else (size,):
            if staged := stage_on_scratch_disk(needed, folder, self._spill_dir):
                break
        else:
            raise CannotStage
        has_files = None
        with suppress_disk_full(), staged.discarded_on_error():
            has_files = _fill(staged, save, target)
        if has_files is None:  # It is the scratch disk that is full.
            raise CannotStage
        if not has_files:
            return []
        staged.dropped += retired
        with suppress_disk_full():
            with staged.discarded_on_error():
                self._prepare_to_copy(staged, target, was_full)
                staged.seal()
            return self._commit(staged)
        return None

    def _prepare_to_copy(self, staged: Staged, target: str, was_full: bool) -> None:
        """Check that the staged files fit in place of the old, and warn of the overwrite.

        Raises OSError if they don't. This is the last point at which the old files can be kept.
        """
        moves = staged.moves()
        replaced = [final for _, final in moves if files.is_real_file(final)]
        dropped = list(filter(files.has_one_name, filter(files.is_real_file, staged.dropped)))
        growth = sum(in_blocks(path) for path, _ in moves) - sum(map(in_blocks, replaced + dropped))
        more_files = sum(not os.path.lexists(final) for _, final in moves) - len(dropped)
        room = room_at(target)
        # A quota shows only to a write.
        fits = growth <= room.at_most and (not was_full or can_grow_by(growth, target))
        if not fits or more_files > room.inodes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if replaced or dropped:
            self._announce_overwrite(target, was_full, staged)

    def _commit(self, staged: Staged) -> list[str]:
        """Put a sealed save in place. If links to its files are all that fits, it still counts."""
        finals = [final for _, final in staged.moves()]
        try:
            with staged.resumed_on_interrupt():
                return staged.commit()
        except OSError as error:
            linked = [files.workspace_behind(final) == staged.workspace.path for final in finals]
            if isinstance(error, PermissionError) and not any(linked):
                staged.discard()
                raise
            report_stranded(self._log, staged, error)
            if not any(linked) or not all(map(os.path.exists, finals)):
                raise
            return finals

    def by_own_path(self, save: Save, target: str) -> list[str] | None:
        """Rename the old files away, for a writer that has to be given the real path."""
        present = [path for path in save.paths_beside(target) if not files.is_real_folder(path)]
        if not present:
            return self._write_in_place(save, target, None)
        folder = os.path.dirname(target)
        old = Staged(Workspace.for_renames(folder), folder, holds_old=True)
        with old.resumed_on_interrupt():
            try:
                os.mkdir(old.workspace / OLD)
                old.seal()
                for path in present:
                    os.rename(path, old.path_for(path))
            except OSError as error:
                old.commit()
                raise CannotStage from error
            return self._write_in_place(save, target, old, was_moved=True)

    def over_the_old(
        self, save: Save, target: str, own: list[str], should_fit: bool, was_full: bool
    ) -> list[str] | None:
        """Overwrite the old files, `own`, keeping a backup on another disk or in memory.

        This is the last resort: a kill tears the file. If there is no room for a backup, only a
        save that `should_fit` is begun.
        """
        with _scratch_in_tmpdir():
            if not own:
                return self._write_in_place(save, target, None)
            if old := self._back_up(own, os.path.dirname(target)):
                self._announce_overwrite(target, was_full, old)
                with old.resumed_on_interrupt():
                    return self._write_in_place(save, target, old)
            held = _read_into_memory(own)
            if not held and not should_fit:
                return None
            self._announce_overwrite(target, was_full, None)
            written = None
            try:
                written = self._write_in_place(save, target, None)
            finally:
                if written is None:
                    self._write_back(own, held)
            return written

    def _back_up(self, own: list[str], folder: str) -> Staged | None:
        size = sum(map(os.path.getsize, own))
        if old := stage_on_scratch_disk(size, folder, self._spill_dir, holds_old=True):
            with suppress(OSError), old.discarded_on_error():
                for path in own:
                    files.copy_file(path, old.path_for(path))
                old.flush()
                old.seal()
                return old
        return None

    def _write_in_place(
        self, save: Save, target: str, old: Staged | None, was_moved: bool = False
    ) -> list[str] | None:
        """Write the save at its real path. After a failure, clear it away and put `old` back."""
        before, path = save.paths_beside(target), target
        is_renamed_by_link = os.path.basename(save.path) != os.path.basename(target)
        if is_renamed_by_link and files.destination(save.path) == target:
            path = save.path
        written = None
        try:
            with suppress_disk_full():
                if old:
                    old.expect_overwrite()
                save.write(path)
                entries = save.paths_beside(target)
                for entry in (*entries, os.path.dirname(target)):
                    files.flush(entry)
                written = [entry for entry in entries if not os.path.isdir(entry)]
        finally:
            for partial in save.paths_beside(target) if written is None else ():
                if partial not in before:
                    files.remove(partial)
            if old:
                self._settle(old, is_saved=written is not None, was_moved=was_moved)
        return written

    def _settle(self, old: Staged, is_saved: bool, was_moved: bool) -> None:
        """Put back the old files after a failure, and those that a success has not replaced."""
        moves = old.moves()
        try:
            if is_saved:
                old.end_overwrite()
                for copy, final in moves:
                    files.copy_permissions(copy, final)
                moves = [move for move in moves if was_moved and not os.path.lexists(move.final)]
            old.commit(moves)
        except OSError as error:
            report_stranded(self._log, old, error)

    def _write_back(self, own: list[str], held: dict[str, bytes]) -> None:
        for path in own if held else ():
            with suppress(OSError):
                os.truncate(path, 0)  # One that has grown may hold the room of another.
        for path in own:
            with suppress(KeyError, OSError):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_bytes(held[path])
                continue
            message = f"{path} is damaged: its overwrite failed, and no copy of it could be kept."
            self._log.record("checkpoint_lost", message, path=path)

    def _announce_overwrite(self, target: str, was_full: bool, kept: Staged | None) -> None:
        """Warn once a folder that a kill could tear an overwrite. `kept` is the backup, if any."""
        if (folder := os.path.dirname(target)) in self._warned:
            return
        self._warned.add(folder)
        fix = "save under a new name each time, if that matters"
        cause = "it can't safely be replaced by a rename there"
        if was_full:
            fix, cause = "free the room of one more checkpoint", "its disk has no room for two"
        sequel = "No other disk has room for a copy."
        if kept:
            sequel = (
                f"The next run restores it from {os.path.dirname(kept.workspace.path)}, unless that"
                " folder is gone, as it is when a Kaggle or Colab session ends."
            )
        self._log.record(
            "unsafe_overwrite",
            f"{fix}: {target} is overwritten where it stands, since {cause}. A kill in those"
            f" moments leaves no whole checkpoint on that disk. {sequel}",
            path=target,
        )


def stage_beside(target: str) -> Staged:
    """Make a workspace beside `target`, or within it if it is a folder, which may be a disk."""
    folder = os.path.dirname(target)
    return Staged(Workspace.for_renames(target if os.path.isdir(target) else folder), folder)


def _fill(staged: Staged, save: Save, target: str) -> bool:
    """Write the save into its workspace. If that makes no file, discard it and return False."""
    staged.write(save.write, target, os.path.basename(save.path), mirror=True)
    staged.flush()
    if not (moves := staged.moves()):
        staged.discard()
    return bool(moves)


def _read_into_memory(paths: list[str]) -> dict[str, bytes]:
    if memory_can_spare(2 * sum(map(os.path.getsize, paths))):  # The save takes as much again.
        with suppress(OSError, MemoryError):
            return {path: Path(path).read_bytes() for path in paths}
    return {}


@contextmanager
def _scratch_in_tmpdir() -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):
            workspace = Workspace.create(tempfile.gettempdir())
            stack.callback(workspace.remove)
            stack.enter_context(temporary_files_in(workspace))
        yield
