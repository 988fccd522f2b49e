"""NVIDIA cards as the driver sees them. Reading creates no CUDA context."""

import os
from dataclasses import dataclass
from types import ModuleType

from memguard_callbacks.events import log_errors


@dataclass(frozen=True)
class GpuMemory:
    index: int
    """The number the frameworks use, which counts visible cards only."""
    used: int
    total: int


class GpuProbe:
    def __init__(self) -> None:
        self._handles: list[object] = []
        self._opened_by: int | None = None

    def read(self) -> list[GpuMemory]:
        """Return the memory of each visible GPU that answers; an empty list without a driver."""
        import pynvml

        # NVML must be initialised again after a fork.
        if self._opened_by != os.getpid():
            self._opened_by, self._handles = os.getpid(), []
            with log_errors("opening NVML"):
                pynvml.nvmlInit()
                self._handles = _visible_handles(pynvml)
        cards = []
        for index, handle in enumerate(self._handles):
            with log_errors("reading a GPU"):  # Unified-memory devices answer NotSupported.
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                cards.append(GpuMemory(index, memory.used, memory.total))
        return cards


def _visible_handles(pynvml: ModuleType) -> list[object]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        # NVML counts the cards that this process may not open; CUDA gives them no number.
        with log_errors("opening a GPU"):
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return handles
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        matches = _named(entry, handles, pynvml)
        if len(matches) != 1:  # CUDA stops at the first entry that names no card.
            break
        chosen += matches
    return chosen


def _named(entry: str, handles: list[object], pynvml: ModuleType) -> list[object]:
    if entry.isdecimal():
        return handles[int(entry) : int(entry) + 1]
    matches = []
    if entry.startswith("MIG-"):
        with log_errors("opening a MIG slice"):
            matches.append(pynvml.nvmlDeviceGetHandleByUUID(entry))
    elif entry.startswith("GPU-"):  # CUDA accepts any unique prefix of a UUID.
        for handle in handles:
            with log_errors("reading a GPU's UUID"):
                if pynvml.nvmlDeviceGetUUID(handle).startswith(entry):
                    matches.append(handle)
    return matches
