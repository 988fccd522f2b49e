"""How much room a device has, and which steps might not fit in it. Only those are watched."""

import math
import time
from collections.abc import Hashable, Mapping

import torch

from memguard_callbacks.frameworks.torch import free_memory
from memguard_callbacks.probes.host import available
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.sizes import MIB

MACHINE_MARGIN = 64 * MIB
"""Of the machine's memory, for what Python and the kernels allocate unseen."""
Need = Mapping[torch.device, int]
"""The most bytes that a step's own tensors take at once, on each device."""

_SLACK = 8 * MIB
USABLE_SHARE = 0.6
"""Of the room, for a step's tensors. Workspaces and the allocator's fragments take the rest."""
# Reading the room may take this share of the time.
_READING_SHARE = 1 / 200
# The machine's RAM is dear to read, and its end is also watched for elsewhere.
_SECONDS_BETWEEN_HOST_READINGS = 0.25
_SIZES_PER_DOUBLING = 4


class Room:
    """One device's room. Reading it is too slow for each operator, so it is read when low."""

    def __init__(self, device: torch.device, limit: HostLimit) -> None:
        self._device, self._limit = device, limit
        self._left = -math.inf
        self._on_machine = -math.inf if device.type == "cpu" else math.inf

    def spend(self, nbytes: int) -> None:
        """Subtract an allocation. Frees are not added back, so the estimate is never too high."""
        self._left -= nbytes
        self._on_machine -= nbytes

    def note_freed(self, nbytes: int) -> None:
        """Add an eviction's bytes, which a reading may miss since a heap keeps its small blocks."""
        self._left += nbytes

    def left(self, wanted: float = math.inf) -> float:
        """Return the bytes left, read anew unless they are surely more than `wanted`."""
        if self._left < wanted:
            is_host = self._device.type == "cpu"
            self._left = (
                self._limit.headroom() if is_host else free_memory(self._device, 4 * wanted)
            )
        return min(self._left, self.on_machine(min(wanted, self._left)))

    def on_machine(self, wanted: float) -> float:
        """Return the RAM left before an OOM kill, read anew unless surely more than `wanted`."""
        if self._on_machine < wanted:
            self._on_machine = available() - MACHINE_MARGIN
        return self._on_machine


class Risk:
    """Judges the steps of one phase by their load, which is the number of elements in the batch.

    A step is at risk until one as large has fitted, and for as long as that one's need comes near
    the room that is left.

    Attributes:
        reading_due: Until this time, a step that was not at risk stays so.
    """

    def __init__(self, limit: HostLimit) -> None:
        self._limit = limit
        self._fitted, self._least_short = 0, math.inf
        self._needs: dict[int, Need] = {}
        self._circumstances: Hashable = None
        self._least_headroom = math.inf
        self._rooms: dict[torch.device, float] = {}
        self.reading_due, self._reading_seconds = 0.0, math.inf

    def threatens(self, load: int, circumstances: Hashable) -> bool:
        """Return whether a step is at risk. When `circumstances` change, all steps are again."""
        if circumstances != self._circumstances:
            self._circumstances, self._fitted = circumstances, 0
        headroom = self._limit.headroom()
        if headroom < self._least_headroom - _SLACK:
            self._fitted, self._least_headroom = 0, headroom
        if load > self._fitted:
            return True
        size = _size_class(load)
        need = self._needs.get(size) or self._needs.get(
            min((s for s in self._needs if s > size), default=0), {}
        )
        if time.monotonic() >= self.reading_due:
            self._read_rooms(need)
        for device, nbytes in need.items():
            room = self._rooms.get(device, math.inf)
            if nbytes > USABLE_SHARE * (min(room, headroom) if device.type == "cpu" else room):
                return True
        return False

    def is_short(self, load: int) -> bool:
        """Return whether `load` is at least that of a step that still needs a remedy."""
        return load >= self._least_short

    def note_need(self, load: int, need: Need) -> None:
        """Record a watched step's peak memory, as it would have been with nothing evicted."""
        earlier, self.reading_due = self._needs.get(size := _size_class(load), {}), 0.0
        self._needs[size] = {d: max(need.get(d, 0), earlier.get(d, 0)) for d in {*need, *earlier}}

    def note_fitted(self, load: int) -> None:
        self._fitted = max(self._fitted, load)
        if load >= self._least_short:
            self._least_short = math.inf

    def note_failed(self, load: int) -> None:
        self._least_short = min(self._least_short, load)
        if load <= self._fitted:
            self._fitted = 0

    def _read_rooms(self, need: Need) -> None:
        began = time.monotonic()
        for device, nbytes in need.items():
            enough = nbytes / USABLE_SHARE
            self._rooms[device] = (
                available() if device.type == "cpu" else free_memory(device, enough)
            )
        self._reading_seconds = min(self._reading_seconds, time.monotonic() - began)
        self.reading_due = began + self._reading_seconds / _READING_SHARE
        if all(device.type == "cpu" for device in need):
            self.reading_due += _SECONDS_BETWEEN_HOST_READINGS


def _size_class(load: int) -> int:
    return int(math.log2(load) * _SIZES_PER_DOUBLING)
