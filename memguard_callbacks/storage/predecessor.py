"""Keeps the checkpoint before a skipped save, which the user's code may delete next.

Unguarded, the save's error would have come before that deletion.
"""

import glob
import os
import re
from contextlib import suppress

from memguard_callbacks.events import EventLog
from memguard_callbacks.storage import files
from memguard_callbacks.storage.space import DiskFull
from memguard_callbacks.storage.staging import Staged
from memguard_callbacks.storage.workspace import CannotStage, Workspace


class Predecessors:
    """Hard links to the checkpoint before each skipped save, held until `settle`."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._links: dict[str, Staged] = {}
        """By the path of the save that was skipped."""

    def keep(self, full: DiskFull, latest: str | None = None) -> None:
        """Hard-link the checkpoint before a skipped save, or raise `full` if linking fails.

        Args:
            full: The skipped save's error.
            latest: The last path that this saver has written, which may have any name.
        """
        path = os.path.abspath(full.filename)
        earlier = [*_numbered_like(path), *filter(os.path.exists, [latest] if latest else [])]
        if os.path.exists(path) or path in self._links or not earlier:
            return
        newest = os.path.abspath(max(earlier, key=os.path.getmtime))
        folder = os.path.commonpath([os.path.dirname(newest), os.path.dirname(path)])
        # A TensorFlow checkpoint is an index and its data.
        tops = [newest, *glob.glob(glob.escape(newest.removesuffix(".index")) + ".data-*")]
        try:
            links = Staged(Workspace.for_renames(folder), folder, holds_old=True)
            with links.discarded_on_error():
                for file in (file for top in tops for file in files.tree(top) or [top]):
                    if not files.is_real_folder(file):
                        os.link(os.path.realpath(file), links.path_for(file))
                links.seal()
        except (OSError, CannotStage):
            raise full from None
        self._links[path] = links

    def settle(self, waits: bool = False) -> None:
        """Restore each kept checkpoint that was deleted with none like it left, and drop the links.

        Args:
            waits: Keep the links of the checkpoints that have not been deleted.
        """
        for skipped, links in list(self._links.items()):
            gone = [move for move in links.moves() if not os.path.lexists(move.final)]
            if gone and not _numbered_like(skipped):
                with suppress(OSError):
                    path = self._links.pop(skipped).commit(gone)[0]
                    message = f"put {path} back: the save that was to replace it was skipped."
                    self._log.record("checkpoint_kept", message, path=path)
            elif gone or not waits:
                self.release(skipped)

    def release(self, skipped: str) -> None:
        if links := self._links.pop(os.path.abspath(skipped), None):
            links.discard()


def _numbered_like(path: str) -> list[str]:
    """Return the files beside `path` whose names differ from its own only in their numbers."""
    folder, name = os.path.split(path)
    pattern = re.compile(r"[-\d.]+".join(map(re.escape, re.split(r"\d+(?:\.\d+)?", name))))
    paths = glob.glob(os.path.join(glob.escape(folder), "*"))
    return [p for p in paths if pattern.fullmatch(os.path.basename(p)) and os.path.exists(p)]
