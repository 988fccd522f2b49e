"""One save, by the safest method that has room for it."""

import functools
import os
import tempfile
import threading
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from memguard_callbacks.events import EventLog, log_errors
from memguard_callbacks.patching import replaced
from memguard_callbacks.paths import is_remote, nearest_existing
from memguard_callbacks.storage import files
from memguard_callbacks.storage.crash_recovery import CrashRecovery
from memguard_callbacks.storage.methods import Save, WriteMethods
from memguard_callbacks.storage.space import (
    DiskFull,
    Room,
    bytes_on_disk,
    disk_full,
    room_at,
    suppress_disk_full,
)
from memguard_callbacks.storage.spill import Spill, free
from memguard_callbacks.storage.workspace import CannotStage

# Within this of a save's size, the few blocks of a workspace may be what doesn't fit.
_MARGIN_BYTES = 64 << 10
_MARGIN_SHARE = 0.05
# With fewer, they may be what a save lacks, and not bytes.
_AMPLE_INODES = 16
_this_thread = threading.local()


def is_writing() -> bool:
    """Return whether this thread is inside a guarded save, so that a nested call needs no guard."""
    return getattr(_this_thread, "is_writing", False)


class Written(NamedTuple):
    size: int | None
    spilled_to: str | None = None
    is_empty: bool = False
    """The save's function made no file."""


class Writer:
    """Writes saves, and learns their real sizes."""

    def __init__(
        self, log: EventLog, spill_dir: str | None, warned: set[str] | None = None
    ) -> None:
        self.recovery = CrashRecovery(log, spill_dir)
        self.spill = Spill(spill_dir)
        self._methods = WriteMethods(log, spill_dir, set() if warned is None else warned)
        self._spill_dir = spill_dir
        self._sizes: dict[Hashable, int] = {}
        # The room below which a save is known not to fit, so that it isn't even begun.
        self._floors: dict[Hashable, float] = {}

    def trust_size(self, save: Save) -> None:
        """Take the save's size for a fact, so that it isn't begun with less room than that."""
        self._floors[save.key] = save.size or 0

    def write(self, save: Save) -> Written:
        """Write the save, or raise DiskFull with the old files as they were."""
        with replaced(_this_thread, "is_writing", True):
            if is_remote(save.path) or _is_special(save.path):
                _write_untouched(save)
                return Written(None)
            return self._write_or_spill(save)

    def _write_or_spill(self, save: Save) -> Written:
        target = files.destination(save.path)
        with log_errors("tidying before a save"):
            self.recovery.recover(os.path.dirname(target), target)
            self.spill.free_unlinked()
        had_folder = os.path.isdir(os.path.dirname(target))
        spilled = {path: files.spilled_file(path) for path in save.paths_beside(target)}
        try:
            written = self._write_to(save, target)
        except DiskFull as full:
            try:
                folder = self._write_to_spill(save, target, spilled, full)
            except DiskFull:
                if not had_folder:
                    with suppress(OSError):
                        os.rmdir(os.path.dirname(target))
                raise
            return Written(self._expected_size(save), folder)
        for path in written:
            free(spilled.get(path))
        return Written(self._expected_size(save), is_empty=not written)

    def _expected_size(self, save: Save) -> int | None:
        return self._sizes.get(save.key, save.size)

    def _write_to_spill(
        self, save: Save, target: str, spilled: dict[str, str | None], full: DiskFull
    ) -> str:
        earlier = [file for file in spilled.values() if file]
        remark = "not spilled, since a link would displace the checkpoint there"
        if len(earlier) == len(spilled):
            try:
                write = functools.partial(self._write_to, replace(save, needs_own_path=False))
                if folder := self.spill.take(target, write, earlier):
                    return folder
            except DiskFull:
                remark = "spill_dir is full too"
            except OSError as error:
                remark = f"spilling it failed: {error.strerror}"
        if self._spill_dir:
            raise disk_full(save.path, self._expected_size(save), room_at(target), remark) from None
        raise full

    def _write_to(self, save: Save, target: str) -> list[str]:
        """Write on `target`'s filesystem: beside the old files if that fits, else over them."""
        folder = os.path.dirname(target)
        if not _make_folder(folder):
            raise disk_full(save.path, self._expected_size(save), room_at(folder))
        room = room_at(target)
        written, can_stage, was_full = None, True, True
        if room.at_most >= self._floors.get(save.key, 0):
            try:
                # A writer whose earlier save was spilled has shown that it can be led away.
                if save.needs_own_path and not any(map(os.path.islink, save.paths_beside(target))):
                    written = self._methods.by_own_path(save, target)
                else:
                    begun: list[str] = []
                    written = self._methods.beside(save, target, begun)
                    save = save.including(begun, target)
            except CannotStage as refusal:
                can_stage, was_full = False, refusal.is_full
        if written is None:
            written, room = self._write_in_old_room(save, target, can_stage, was_full), Room()
        with log_errors("measuring a save"):
            if not save.needs_own_path:  # Otherwise it may still be growing.
                self._learn(save, written, room)
        return written

    def _learn(self, save: Save, written: list[str], room_before: Room) -> None:
        written = list(filter(files.has_one_name, written))
        if size := sum(map(os.path.getsize, written)):
            self._sizes[save.key] = size
            used = sum(map(bytes_on_disk, written))
            # A filesystem that has just taken more than it had free is no guide.
            is_reliable = used <= room_before.at_most
            self._floors[save.key] = 0.9 * min(used, save.size or 0) if is_reliable else 0

    def _write_in_old_room(
        self, save: Save, target: str, can_stage: bool, was_full: bool
    ) -> list[str]:
        """Write a save in the room of the files that it replaces or retires, or raise DiskFull."""
        folder = os.path.dirname(target)
        present = save.paths_beside(target)
        own = list(filter(files.is_real_file, present))
        retired = [
            path
            for path in map(files.destination, save.retires)
            if os.path.dirname(path) == folder and path not in own and files.is_real_file(path)
        ]
        room, size = room_at(target), self._expected_size(save)
        available = room.at_most + sum(map(bytes_on_disk, own + retired))
        likely = size or sum(map(os.path.getsize, own))
        has_inodes = room.inodes >= _AMPLE_INODES
        if available >= self._floors.get(save.key, 0):
            is_close = abs(available - likely) < _MARGIN_BYTES + _MARGIN_SHARE * likely
            tries_in_place = not can_stage or is_close or not has_inodes
            written = None
            if save.needs_own_path:
                tries_in_place |= bool(own)
            elif own or retired or not can_stage:
                try:
                    written = self._methods.via_scratch_disk(
                        save, target, retired, likely, was_full
                    )
                    tries_in_place = False  # Its answer rests on the real size.
                except CannotStage:
                    tries_in_place = True
            has_stand_in = any(files.spilled_file(p) or files.workspace_behind(p) for p in present)
            if tries_in_place and not has_stand_in:
                should_fit = available >= (size or 0) * (1 - _MARGIN_SHARE / 5)
                written = self._methods.over_the_old(save, target, own, should_fit, was_full)
            if written is not None:
                return written
            if size and available < size and has_inodes:
                self._floors[save.key] = available + 1
        raise disk_full(save.path, size, room)


def _make_folder(folder: str) -> bool:
    """Make a folder so that it outlasts a power cut. Return False if the disk is full."""
    with suppress_disk_full():
        existing = nearest_existing(folder)
        os.makedirs(folder, exist_ok=True)
        for parent in Path(folder).parents:
            if parent.is_relative_to(existing):
                files.flush(str(parent))
        return True
    return False


def _write_untouched(save: Save) -> None:
    """Write a save as its framework would, and turn a full disk into DiskFull."""
    room, remark = Room(), ""
    if save.stages_in_tmpdir:
        # Trying is not safe here: the half-written file would be uploaded over the old one.
        room = room_at(tempfile.gettempdir())
        remark = f"in {tempfile.gettempdir()}, where it is staged"
    if room.at_most >= (save.size or 0) * (1 - _MARGIN_SHARE) and room.inodes >= 2:
        with suppress_disk_full():
            save.write(save.path)
            return
    raise disk_full(save.path, save.size, room, remark)


def _is_special(path: str) -> bool:
    """Return whether this is a device, a pipe or a protected file, which no rename may replace."""
    is_ordinary = os.path.isdir(path) or (os.path.isfile(path) and os.access(path, os.W_OK))
    return os.path.exists(path) and not is_ordinary
