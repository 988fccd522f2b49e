"""Undoing what a killed process left in mid-save."""

import os
from contextlib import suppress

from memguard_callbacks.events import EventLog, contained
from memguard_callbacks.storage.files import is_spill_folder, shelter_behind
from memguard_callbacks.storage.shelter import Shelter, shelter_places
from memguard_callbacks.storage.staging import finish_commit
from memguard_callbacks.storage.workspace import Workspace, is_workspace


class Recovery:
    """Restores set-aside files and clears dead processes' workspaces, once for each folder."""

    def __init__(self, log: EventLog, spill_dir: str | None) -> None:
        self._log = log
        self._spill_dir = spill_dir
        self._seen: set[str] = set()
        self._has_searched = False

    def recover(self, *folders: str) -> None:
        """Recover in these folders, and in the places where files are set aside."""
        for folder in folders:
            self._recover_folder(folder)
        if not self._has_searched:
            self._has_searched = True
            for place in shelter_places(self._spill_dir):
                self._recover_folder(place)

    def _recover_folder(self, folder: str) -> None:
        folder = os.path.realpath(folder)
        if folder in self._seen or not os.path.isdir(folder):
            return
        self._seen.add(folder)
        with contained("recovering after a kill"):
            with os.scandir(folder) as listing:
                entries = list(listing)
            # Workspaces first: a half-written file may hold the room that a restored one needs.
            for entry in entries:
                if is_workspace(entry.name):
                    self._recover_workspace(entry.path)
            for entry in entries:
                if entry.is_symlink():
                    if shelter := shelter_behind(entry.path):
                        self._recover_workspace(shelter)
                elif is_spill_folder(entry.name):
                    self._recover_folder(entry.path)
                    with suppress(OSError):
                        os.rmdir(entry.path)

    def _recover_workspace(self, path: str) -> None:
        with contained("recovering after a kill"):
            if os.path.basename(path) in self._seen or not (workspace := Workspace.adopt(path)):
                return
            self._seen.add(os.path.basename(path))
            try:
                shelter = Shelter(workspace)
                if origin := shelter.origin:
                    self._restore(shelter, origin)
                else:
                    finish_commit(workspace)
                    workspace.remove()
            finally:
                workspace.release()

    def _restore(self, shelter: Shelter, origin: str) -> None:
        if not os.path.isdir(origin):
            return  # Perhaps not mounted today. The copy may be the only one, so it stays.
        self._recover_folder(origin)
        try:
            restored = shelter.close(saved=False, after_kill=True)
        except OSError as error:
            report_stranded(self._log, shelter, error)
            return
        for path in restored:
            message = f"restored {path}, which a killed run had set aside."
            self._log.record("restored", message, path=path)


def report_stranded(log: EventLog, shelter: Shelter, error: OSError) -> None:
    log.record(
        "disk_low",
        f"the old checkpoint can't be put back in {shelter.origin} ({error.strerror}). It is in"
        f" {shelter.workspace.path}, which may not persist. Free some space, and the next run"
        " restores it.",
        path=shelter.origin,
    )
