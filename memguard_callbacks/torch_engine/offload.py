"""Where tensors wait while their memory is needed: in host memory, or else in a file."""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections import defaultdict
from contextlib import suppress

import torch

from memguard_callbacks.probes.mounts import Mounts
from memguard_callbacks.sizes import MIB
from memguard_callbacks.storage.space import room_at
from memguard_callbacks.storage.staging import memory_can_spare, scratch_folders
from memguard_callbacks.torch_engine.storages import Layout, storage_of

HOST_MEMORY = "host memory"
# The run's checkpoints and logs need the disk too.
_DISK_RESERVE = 256 * MIB
_ON_THE_HOST = ("cpu", "mps")
_PAGE = mmap.ALLOCATIONGRANULARITY


class NoRoom(Exception):
    """Neither host memory nor any disk can take a tensor."""


class OffloadBuffer:
    """The bytes of one storage, off the device. Layouts are those of that storage's tensors."""

    place: str

    def on_host(self, layout: Layout) -> torch.Tensor:
        """Return a CPU tensor over part of the buffer, which keeps the buffer alive.

        Args:
            layout: Which elements of the offloaded storage it is to have.
        """
        raise NotImplementedError

    def write(self, layout: Layout, source: torch.Tensor) -> None:
        """Copy a tensor into the buffer.

        Args:
            layout: The elements of the offloaded storage to write.
            source: Their values, on any device.
        """
        self.on_host(layout).copy_(source)

    def read(self, layout: Layout, destination: torch.Tensor) -> None:
        """Copy part of the buffer into a tensor.

        Args:
            layout: The elements of the offloaded storage to read.
            destination: A tensor of that shape, on any device.
        """
        destination.copy_(self.on_host(layout))


class HostBuffer(OffloadBuffer):
    """Pinned memory. A stream of its own writes to it, beside the step's kernels."""

    place = HOST_MEMORY

    def __init__(self, memory: torch.Tensor, stream: torch.Stream) -> None:
        self._storage, self._stream = storage_of(memory), stream
        self._written: torch.Event | None = None

    def on_host(self, layout: Layout) -> torch.Tensor:
        if self._written:
            self._written.synchronize()
        return layout.on(self._storage)

    def write(self, layout: Layout, source: torch.Tensor) -> None:
        self._stream.wait_stream(torch.accelerator.current_stream(source.device))
        with self._stream:
            layout.on(self._storage).copy_(source, non_blocking=True)
        source.record_stream(self._stream)  # Its memory is not reused until the copy has ended.
        self._written = self._stream.record_event()

    def read(self, layout: Layout, destination: torch.Tensor) -> None:
        if self._written:
            torch.accelerator.current_stream(destination.device).wait_event(self._written)
        destination.copy_(layout.on(self._storage), non_blocking=True)


class _File:
    """A file without a name, which the system removes with its last buffer or with the process."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.handle = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.unused: dict[int, list[int]] = defaultdict(list)
        self._end = 0
        weakref.finalize(self, self.handle.close)

    def reserve(self, size: int) -> int:
        """Reserve `size` bytes of the file and return their offset. Raise OSError if it is full."""
        if self.unused[size]:
            return self.unused[size].pop()
        if room_at(self.folder).free < size + _DISK_RESERVE:
            raise OSError(f"{self.folder} is too full")
        if hasattr(os, "posix_fallocate"):  # A mapped page that finds the disk full would crash.
            os.posix_fallocate(self.handle.fileno(), self._end, size)
        else:
            self.handle.truncate(self._end + size)
        self._end += size
        return self._end - size


class _Mapping(mmap.mmap):
    owner: "FileBuffer"


class FileBuffer(OffloadBuffer):
    """A part of a file. Its pages count against no limit, and the kernel can reclaim them."""

    def __init__(self, file: _File, nbytes: int) -> None:
        size = -(-nbytes // _PAGE) * _PAGE
        self.place, self._file, self._start = file.folder, file, file.reserve(size)
        weakref.finalize(self, file.unused[size].append, self._start).atexit = False

    def on_host(self, layout: Layout) -> torch.Tensor:
        itemsize = layout.dtype.itemsize
        start, skipped = divmod(self._start + layout.offset * itemsize, _PAGE)
        length = skipped + layout.span * itemsize
        mapping = _Mapping(self._file.handle.fileno(), length, offset=start * _PAGE)
        mapping.owner = self
        storage = storage_of(torch.frombuffer(mapping, dtype=torch.uint8))
        return layout._replace(offset=skipped // itemsize).on(storage)

    def write(self, layout: Layout, source: torch.Tensor) -> None:
        is_alike = source.is_cpu and Layout.of(source)[:3] == layout[:3]
        if not (is_alike and layout.is_dense):
            return super().write(layout, source)
        # Several times quicker than a mapping, each of whose new pages is a fault.
        self._file.handle.seek(self._start + layout.offset * layout.dtype.itemsize)
        address = torch._C.TensorBase.data_ptr(source)
        self._file.handle.write((ctypes.c_char * layout.nbytes).from_address(address))
        return self._file.handle.flush()


class Offloader:
    """Allocates offload buffers, in pinned host memory or else in a file.

    Args:
        spill_dir: The folder that the user wants files in, if any.
    """

    def __init__(self, spill_dir: str | None) -> None:
        self._spill_dir = spill_dir
        self._streams: dict[torch.device, torch.Stream] = {}
        self._in_host_memory = 0
        self._file: _File | None = None

    def allocate(self, nbytes: int, device: torch.device) -> OffloadBuffer:
        """Make a buffer for a storage on `device`, or raise `NoRoom`."""
        # Buffers may take a third of what was free: loaders and checkpoints need the rest.
        if device.type not in _ON_THE_HOST and memory_can_spare(self._in_host_memory + nbytes):
            with suppress(RuntimeError, MemoryError):
                memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                return self.adopt(memory, device)
        if self._file:
            with suppress(OSError):
                return FileBuffer(self._file, nbytes)
        mounts = Mounts()
        for folder in (*scratch_folders(self._spill_dir), os.getcwd()):
            if not (mounts.is_in_memory(folder) or mounts.keeps_deleted_files(folder)):
                with suppress(OSError):
                    buffer = FileBuffer(file := _File(folder), nbytes)
                    self._file = file
                    return buffer
        raise NoRoom

    def adopt(self, memory: torch.Tensor, device: torch.device) -> HostBuffer:
        """Wrap a CPU tensor's storage as the offload buffer of a storage on `device`."""
        if device not in self._streams:
            self._streams[device] = torch.Stream(device)
        buffer, nbytes = HostBuffer(memory, self._streams[device]), storage_of(memory).nbytes()
        self._count(nbytes)
        weakref.finalize(buffer, self._count, -nbytes).atexit = False
        return buffer

    def _count(self, nbytes: int) -> None:
        self._in_host_memory += nbytes
