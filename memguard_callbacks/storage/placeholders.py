"""Showing a writer the folder that it saves over, without letting it touch the files.

Writers of folders list them, delete stale shards, keep a README and move the last save aside. So
the staged folder starts with a copy of each small file and a line of text for each large one.
"""

import os
import secrets
from pathlib import Path

from memguard_callbacks.storage.files import copy_file, tree

_COPIED_BYTES = 256 << 10
# Copies are dated this much back, so that a rewrite shows however coarse the clock is.
_BACKDATED_SECONDS = 2


class Placeholders:
    """Makes the folder `staged` look like the folder `real`, until `withdraw`."""

    def __init__(self, real: str, staged: str) -> None:
        self._real, self._staged = Path(real), Path(staged)
        self._tag = f"memguard placeholder {secrets.token_hex(8)} ".encode()
        self._names = [Path(path).relative_to(real) for path in tree(real)]
        self._copies: dict[Path, tuple[bytes, int]] = {}
        self._staged.mkdir()
        sizes = {}
        for name in self._names:
            if (self._real / name).is_dir():
                (self._staged / name).mkdir()
            elif (self._real / name).is_file():
                sizes[name] = (self._real / name).stat().st_size
        self._names = [name for name in self._names if (self._staged / name).exists()] + [*sizes]
        budget = _COPIED_BYTES
        for name in sorted(sizes, key=lambda name: (len(name.parts), sizes[name])):
            is_copied = sizes[name] <= budget and os.access(self._real / name, os.R_OK)
            budget -= sizes[name] * is_copied
            self._show(name, is_copied)

    def _show(self, name: Path, is_copied: bool) -> None:
        real, staged = self._real / name, self._staged / name
        content = real.read_bytes() if is_copied else self._tag + os.fsencode(name) + b"\0"
        staged.write_bytes(content)
        os.utime(staged, (real.stat().st_atime, real.stat().st_mtime - _BACKDATED_SECONDS))
        if is_copied:
            self._copies[name] = content, staged.stat().st_mtime_ns

    def withdraw(self) -> list[str]:
        """Remove the untouched placeholders, and return the real paths that the writer deleted."""
        deleted = [
            str(self._real / name)
            for name in self._names
            if not (self._staged / name).exists()
            or (self._staged / name).is_dir() != (self._real / name).is_dir()
        ]
        for staged in map(Path, tree(str(self._staged))):
            if staged.is_file() and not staged.is_symlink():
                self._resolve(staged)
        return deleted

    def _resolve(self, staged: Path) -> None:
        name = staged.relative_to(self._staged)
        content, modified = self._copies.get(name, (None, None))
        if modified == staged.stat().st_mtime_ns and content == staged.read_bytes():
            staged.unlink()
            return
        with open(staged, "rb") as file:
            if file.read(len(self._tag)) != self._tag:
                return
            source, _, appended = file.read().partition(b"\0")
        staged.unlink()
        # The writer may have moved it, copied it or added to it.
        if appended or os.fsdecode(source) != str(name):
            copy_file(str(self._real / os.fsdecode(source)), str(staged))
            if appended:
                with open(staged, "ab") as file:
                    file.write(appended)
