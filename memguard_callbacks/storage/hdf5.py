"""Keeping a failed write from HDF5, which answers one by crashing the process later on."""

from __future__ import annotations

import importlib
import io
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memguard_callbacks.patching import Function, patch

if TYPE_CHECKING:
    import h5py  # type: ignore[import-untyped,import-not-found,unused-ignore]

# HDF5 reads its own records back, and never writes them in larger blocks than this.
_RECORD_BYTES = 1 << 20


def surviving_a_full_disk(write: Callable[[str], object]) -> Callable[[str], None]:
    """Wrap `write`, holding back the errors of the h5py files it makes until they are closed."""

    def guarded(path: str) -> None:
        if "keras" in sys.modules:  # It would import h5py only in mid-save.
            with suppress(ImportError):
                importlib.import_module("h5py")
        library, thread = sys.modules.get("h5py"), threading.get_ident()
        if library is None or "://" in path:
            write(path)
            return
        opened: list[tuple[h5py.File, _ErrorDeferringFile]] = []

        def create(init: Function, file: h5py.File, *args: Any, **kwargs: Any) -> None:
            name = _new_file_beside(path, *args, **kwargs)
            if name is None or threading.get_ident() != thread:
                return init(file, *args, **kwargs)
            opened.append((file, _ErrorDeferringFile(name)))
            init(file, opened[-1][1], "w")

        try:
            with patch(library.File, "__init__", create):
                write(path)
        except Exception:
            if not any(raw.error for _, raw in opened):
                raise
        finally:
            for file, raw in opened:
                with suppress(Exception):
                    file.close()
                raw.close()
        if errors := [raw.error for _, raw in opened if raw.error]:
            raise errors[0]

    return guarded


def _new_file_beside(
    path: str, /, name: object = None, mode: str = "r", *options: object, **named: object
) -> str | None:
    if mode != "w" or options or named or not isinstance(name, (str, os.PathLike)):
        return None
    name, path = os.path.abspath(os.fsdecode(name)), os.path.abspath(path)
    # A shard's name goes into an index, and h5py knows a Python file's name only in ASCII.
    is_companion = (
        Path(name).is_relative_to(os.path.dirname(path)) and os.path.basename(name).isascii()
    )
    return name if name == path or is_companion else None


class _ErrorDeferringFile:
    """A file that remembers its first error and then pretends to work."""

    def __init__(self, name: str) -> None:
        self.error: OSError | None = None
        self._name = name
        self._file = io.FileIO(name, "w+")
        self._position = self._size = 0
        self._unwritten: list[tuple[int, bytes]] = []

    def __repr__(self) -> str:
        return self._name  # h5py takes this for the file's name.

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def write(self, data: bytes | memoryview) -> int:
        view = rest = memoryview(data).cast("B")
        if not self.error:
            try:
                self._file.seek(self._position)
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError as error:
                self.error = error.with_traceback(None)
        if self.error and len(view) <= _RECORD_BYTES:
            self._unwritten.append((self._position, bytes(view)))
        self._position += len(view)
        self._size = max(self._size, self._position)
        return len(view)

    def read(self, size: int) -> bytes:
        start, end = self._position, self._position + size
        self._file.seek(start)
        data = bytearray(self._file.read(size).ljust(size, b"\0"))
        for at, block in self._unwritten:
            low, high = max(at, start), min(at + len(block), end)
            if low < high:
                data[low - start : high - start] = block[low - at : high - at]
        self._position = end
        return bytes(data)

    def truncate(self, size: int) -> None:
        self._size = size
        self._remembering_errors(lambda: self._file.truncate(size))

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._unwritten.clear()
        self._remembering_errors(self._file.close)  # NFS reports a quota only now.

    def _remembering_errors(self, act: Callable[[], object]) -> None:
        try:
            act()
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
