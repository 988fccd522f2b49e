"""The ways to write a save to one filesystem."""

import os
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from memguard_callbacks.events import EventLog
from memguard_callbacks.storage import files
from memguard_callbacks.storage.recovery import report_stranded
from memguard_callbacks.storage.save import Save
from memguard_callbacks.storage.shelter import Shelter, memory_can_spare
from memguard_callbacks.storage.space import (
    is_disk_full,
    room_at,
)
from memguard_callbacks.storage.staging import (
    STAGING_INODES,
    CannotStage,
    temporary_files_in,
    write_beside,
)
from memguard_callbacks.storage.workspace import Workspace


class Ways:
    """From safest to least safe. Each returns the files written, or None if the disk was full.

    CannotStage means that the way is closed for another reason.
    """

    def __init__(self, log: EventLog, spill_dir: str | None) -> None:
        self._log = log
        self._spill_dir = spill_dir

    def beside(self, save: Save, target: str) -> list[str] | None:
        # A plain overwrite reuses the old file's pages. Fresh ones are slow in a virtual machine.
        for path in save.paths_beside(target):
            files.drop_cached_pages(path)
        return attempt(lambda: write_beside(target, save.write, os.path.basename(save.path)))

    def by_own_path(self, save: Save, target: str) -> list[str] | None:
        """Rename the old files away, for a writer that has to be given the real path."""
        present = save.paths_beside(target)
        if not all(map(files.is_real_file, present)):
            return self.beside(save, target)  # An earlier save was spilled, so it can be led away.
        shelter = Shelter.by_renaming(present) if present else None
        if present and not shelter:
            raise CannotStage
        return self._write_in_place(save, target, shelter)

    def with_old_aside(
        self, save: Save, target: str, own: list[str], retired: list[str]
    ) -> list[str] | None:
        """Move the old files to another filesystem meanwhile, and write beside their links."""
        folder, old = os.path.dirname(target), own + retired
        can_unlink = os.access(folder, os.W_OK) and all(map(has_one_name, old))
        if not can_unlink or room_at(folder).inodes < STAGING_INODES:
            raise CannotStage
        if not (shelter := Shelter.with_copies(old, self._spill_dir)):
            raise CannotStage
        written = None
        try:
            try:
                shelter.free_their_space()
            except OSError as error:
                raise CannotStage from error
            written = self.beside(save, target)
            for path in retired if written is not None else ():
                Path(path).unlink(missing_ok=True)
                shelter.forget(path)
        finally:
            self._close(shelter, saved=written is not None)
        return written

    def over_the_old(
        self, save: Save, target: str, own: list[str], should_fit: bool
    ) -> list[str] | None:
        """Write just as the framework would. The last resort, since a kill tears the file."""
        with _scratch_in_tmpdir():
            shelter = Shelter.with_copies(own, self._spill_dir) if own else None
            if shelter or not own:
                return self._write_in_place(save, target, shelter)
            held = _read_into_memory(own)
            if not held and not should_fit:
                return None
            written = None
            try:
                written = self._write_in_place(save, target, None)
            finally:
                if written is None:
                    self._write_back(own, held)
            return written

    def _write_in_place(self, save: Save, target: str, shelter: Shelter | None) -> list[str] | None:
        before = save.paths_beside(target)
        is_renamed_by_link = os.path.basename(save.path) != os.path.basename(target)
        path = (
            save.path if is_renamed_by_link and files.destination(save.path) == target else target
        )

        def write() -> list[str]:
            if shelter:
                shelter.expect_overwrite()
            save.write(path)
            return save.paths_beside(target)

        written = None
        try:
            written = attempt(write)
        finally:
            for partial in save.paths_beside(target) if written is None else ():
                if partial not in before:
                    _remove(partial)
            if shelter:
                self._close(shelter, saved=written is not None)
        return written

    def _write_back(self, own: list[str], held: dict[str, bytes]) -> None:
        for path in own:
            with suppress(KeyError, OSError):
                Path(path).write_bytes(held[path])
                continue
            message = f"{path} is damaged: its overwrite failed, and no copy of it could be kept."
            self._log.record("checkpoint_lost", message, path=path)

    def _close(self, shelter: Shelter, saved: bool) -> None:
        try:
            shelter.close(saved=saved)
        except OSError as error:
            report_stranded(self._log, shelter, error)


def attempt(write: Callable[[], list[str]]) -> list[str] | None:
    """The files written, or None if the disk was full."""
    try:
        return write()
    except CannotStage:
        raise
    except Exception as error:
        if not is_disk_full(error):
            raise
        # The frames hold the serialized checkpoint, and perhaps a deleted file's blocks.
        traceback.clear_frames(error.__traceback__)
        return None


def has_one_name(path: str) -> bool:
    return os.stat(path).st_nlink <= 1


def _read_into_memory(paths: list[str]) -> dict[str, bytes]:
    if memory_can_spare(2 * sum(map(os.path.getsize, paths))):  # The save takes as much again.
        with suppress(OSError, MemoryError):
            return {path: Path(path).read_bytes() for path in paths}
    return {}


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)


@contextmanager
def _scratch_in_tmpdir() -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):
            workspace = Workspace.create(tempfile.gettempdir())
            stack.callback(workspace.remove)
            stack.enter_context(temporary_files_in(workspace))
        yield
