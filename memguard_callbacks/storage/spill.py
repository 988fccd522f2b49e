"""Saves that went to `spill_dir`, and the links that stand for them."""

import glob
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from memguard_callbacks.storage.files import SPILL_PREFIX, remove, spilled_file


class Spill:
    """Makes the links to spilled saves, and frees a spilled file once its link is gone."""

    def __init__(self, spill_dir: str | None) -> None:
        self._spill_dir = spill_dir and os.path.abspath(spill_dir)
        self._links: dict[str, str] = {}

    def take(
        self, target: str, write: Callable[[str], list[str]], earlier: list[str]
    ) -> str | None:
        """Have `write` save to a spill folder, link its files beside `target`, and name the folder.

        Files spilled `earlier` for the same target are overwritten where they are.
        """
        folder = os.path.dirname(earlier[0]) if earlier else ""
        if not os.path.isdir(folder):
            if not self._spill_dir:
                return None
            folder = os.path.join(self._spill_dir, SPILL_PREFIX + secrets.token_hex(4))
        home, name = os.path.split(target)
        links: dict[str, str] = {}
        try:
            place = os.path.realpath(folder)
            for file in write(os.path.join(place, name)):
                top = Path(file).relative_to(place).parts[0]  # One link stands for a whole folder.
                links[os.path.join(home, top)] = os.path.join(place, top)
            for link, file in links.items():
                if spilled_file(link) not in (None, file):
                    os.unlink(link)
                if not spilled_file(link):
                    os.symlink(file, link)
        except BaseException:
            for link, file in links.items():
                if file not in earlier:
                    if spilled_file(link) == file:
                        os.unlink(link)
                    free(file)
            with suppress(OSError):
                os.rmdir(folder)
            raise
        self._links.update(links)
        return folder

    def free_unlinked(self) -> None:
        """Free the files whose links have been deleted, as opposed to moved close by."""
        self._links = {link: file for link, file in self._links.items() if os.path.exists(file)}
        gone = {link: file for link, file in self._links.items() if spilled_file(link) != file}
        for parent in {os.path.dirname(os.path.dirname(link)) for link in gone}:
            patterns = (os.path.join(glob.escape(parent), *["*"] * depth) for depth in (1, 2, 3))
            for path in (path for pattern in patterns for path in glob.iglob(pattern)):
                if (file := spilled_file(path)) and file in gone.values():
                    self._links[path] = file
        for link in gone:
            del self._links[link]
        for file in set(gone.values()) - set(self._links.values()):
            free(file)


def free(spilled: str | None) -> None:
    """Delete a spilled file, and its folder once that is empty."""
    if spilled:
        remove(spilled)
        with suppress(OSError):
            os.rmdir(os.path.dirname(spilled))
