"""Where tensors wait while their memory is needed: host memory with room to spare, or a file."""

import ctypes
import os
import tempfile
import weakref
from contextlib import suppress
from typing import IO

import torch

from memguard_callbacks.probes.mounts import Mounts
from memguard_callbacks.sizes import MIB
from memguard_callbacks.storage.space import room_at
from memguard_callbacks.storage.staging import memory_can_spare, scratch_folders

# Going through the host in parts takes little of its memory.
_CHUNK = 16 * MIB
# The run's checkpoints and logs need the disk too.
_DISK_RESERVE = 256 * MIB


class NoRoom(Exception):
    pass


class _File:
    """It has no name, so the system removes it with its last parcel, or with the process."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.handle: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, _close, self.handle)


def _close(handle: IO[bytes]) -> None:
    with suppress(OSError):  # The disk had no room for its buffer.
        handle.close()


class Parcel:
    """The bytes of one storage."""

    def __init__(self, storage: torch.UntypedStorage, file: _File | None) -> None:
        self.size, self.device = storage.nbytes(), storage.device
        self._file = file
        if file is None:
            self._on_host = _as_bytes(storage).to("cpu", copy=True)
            return
        self._offset = file.handle.seek(0, os.SEEK_END)
        for chunk in _as_bytes(storage).split(_CHUNK):
            on_host = chunk.cpu()
            file.handle.write(_buffer(on_host))
        file.handle.flush()

    def copy_to(self, storage: torch.UntypedStorage) -> None:
        if self._file is None:
            _as_bytes(storage).copy_(self._on_host)
            return
        self._file.handle.seek(self._offset)
        for chunk in _as_bytes(storage).split(_CHUNK):
            on_host = chunk if chunk.is_cpu else torch.empty_like(chunk, device="cpu")
            self._file.handle.readinto(_buffer(on_host))  # type: ignore[attr-defined]
            if on_host is not chunk:
                chunk.copy_(on_host)


class Vault:
    """One for each step.

    Attributes:
        place: "host memory" or a folder, once something is stored.
        stored: Bytes.
    """

    def __init__(self, spill_dir: str | None) -> None:
        self.place: str | None = None
        self.stored = 0
        self._spill_dir = spill_dir
        self._file: _File | None = None
        self._failed_folders: set[str] = set()

    def store(self, storage: torch.UntypedStorage) -> Parcel:
        size = storage.nbytes()
        parcel = self._in_host_memory(storage) or self._in_file(storage)
        self.stored += size
        return parcel

    def close(self) -> None:
        self._file = None

    def _in_host_memory(self, storage: torch.UntypedStorage) -> Parcel | None:
        # What is stored may take a third of what was free: loaders and checkpoints need the rest.
        if is_on_accelerator(storage) and memory_can_spare(self.stored + storage.nbytes()):
            with suppress(RuntimeError, MemoryError):
                parcel = Parcel(storage, None)
                self.place = self.place or "host memory"
                return parcel
        return None

    def _in_file(self, storage: torch.UntypedStorage) -> Parcel:
        if self._file and room_at(self._file.folder).free < storage.nbytes() + _DISK_RESERVE:
            self._file = None
        while folder := self._file.folder if self._file else self._folder_for(storage.nbytes()):
            try:
                self._file = self._file or _File(folder)
                parcel = Parcel(storage, self._file)
            except OSError:
                self._file = None
                self._failed_folders.add(folder)
            else:
                self.place = folder
                return parcel
        raise NoRoom

    def _folder_for(self, size: int) -> str | None:
        mounts = Mounts()
        for folder in (*scratch_folders(self._spill_dir), os.getcwd()):
            is_unfit = mounts.is_in_memory(folder) or mounts.keeps_deleted_files(folder)
            has_room = room_at(folder).free >= size + _DISK_RESERVE
            if has_room and not is_unfit and folder not in self._failed_folders:
                return folder
        return None


def is_on_accelerator(storage: torch.UntypedStorage) -> bool:
    return storage.device.type not in ("cpu", "mps")


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _buffer(chunk: torch.Tensor) -> memoryview:
    """`numpy()` would forbid resizing the storage from then on."""
    return memoryview((ctypes.c_char * len(chunk)).from_address(chunk.data_ptr()))
