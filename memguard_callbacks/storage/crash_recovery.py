"""Undoing what a killed process left in mid-save."""

import os
from contextlib import suppress

from memguard_callbacks.events import EventLog, log_errors
from memguard_callbacks.storage.files import is_spill_folder, remove, tree, workspace_behind
from memguard_callbacks.storage.staging import Staged, scratch_folders
from memguard_callbacks.storage.workspace import NEW, Workspace, is_workspace


class CrashRecovery:
    """Commits what dead processes had sealed and clears their workspaces, once for each folder."""

    def __init__(self, log: EventLog, spill_dir: str | None) -> None:
        self._log = log
        self._spill_dir = spill_dir
        self._seen: set[str] = set()
        self._has_searched = False

    def recover(self, *folders: str) -> None:
        """Finish or clear killed processes' saves in these folders and in the scratch folders."""
        for folder in folders:
            self._recover_folder(folder)
        if not self._has_searched:
            self._has_searched = True
            for place in scratch_folders(self._spill_dir):
                self._recover_folder(place)

    def _recover_folder(self, folder: str) -> None:
        folder = os.path.realpath(folder)
        if folder in self._seen or not os.path.isdir(folder):
            return
        self._seen.add(folder)
        with log_errors("recovering after a kill"):
            with os.scandir(folder) as listing:
                entries = list(listing)
            # Workspaces first: a half-written file may hold the room that a restored one needs.
            for entry in entries:
                if is_workspace(entry.name):
                    self._recover_workspace(entry.path)
            for entry in entries:
                if entry.is_symlink():
                    if workspace := workspace_behind(entry.path):
                        self._recover_workspace(workspace)
                elif is_spill_folder(entry.name):
                    self._recover_folder(entry.path)
                    with suppress(OSError):
                        os.rmdir(entry.path)
            # With a workspace left, a run on another machine may be at work behind the links.
            if not any(is_workspace(e.name) and os.path.exists(e.path) for e in entries):
                for path in filter(_is_lost, (e.path for e in entries if e.is_symlink())):
                    self._report_lost(path, "")
                    remove(path)

    def _recover_workspace(self, path: str) -> None:
        with log_errors("recovering after a kill"):
            if os.path.basename(path) in self._seen or not (workspace := Workspace.adopt(path)):
                return
            self._seen.add(os.path.basename(path))
            try:
                if staged := Staged.sealed_in(workspace):
                    self._resume(staged)
                else:
                    self._salvage(workspace)
                    workspace.remove()
            finally:
                workspace.release()

    def _resume(self, staged: Staged) -> None:
        if not os.path.isdir(staged.folder):
            return  # Perhaps not mounted today. The copy may be the only one, so it stays.
        is_news = staged.holds_old or not staged.can_be_renamed()
        for folder in {staged.folder, *(os.path.dirname(final) for _, final in staged.moves())}:
            self._recover_folder(folder)
        try:
            restored = staged.resume()
        except OSError as error:
            report_stranded(self._log, staged, error)
            return
        for count, path in enumerate(restored if is_news else ()):
            message = f"restored {path}, which a killed run had left on another path."
            self._log.record("restored", message, quiet=count > 0, path=path)

    def _salvage(self, workspace: Workspace) -> None:
        """Keep an unfinished file if it is all that is left of its checkpoint."""
        for file in tree(workspace / NEW):
            path = os.path.join(os.path.dirname(workspace.path), os.path.basename(file))
            if _is_lost(path):
                self._report_lost(path, " The file now there is that save as far as it got.")
                os.replace(file, path)

    def _report_lost(self, path: str, sequel: str) -> None:
        self._log.record(
            "checkpoint_lost",
            f"{path} may be lost: a run was killed while overwriting it, and its copy in"
            f" {os.path.dirname(workspace_behind(path) or '')} is gone.{sequel}",
            path=path,
        )


def _is_lost(path: str) -> bool:
    return bool(workspace_behind(path)) and not os.path.exists(path)


def report_stranded(log: EventLog, staged: Staged, error: OSError) -> None:
    log.record(
        "disk_low",
        f"the {'old' if staged.holds_old else 'new'} checkpoint can't be put in {staged.folder}"
        f" ({error.strerror}). It is in {staged.workspace.path}, which may not persist. Free some"
        " space, and the next run restores it.",
        path=staged.folder,
    )
