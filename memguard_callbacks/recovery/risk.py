"""Which steps might run out of memory. Only those pay for a watch, a dry run or a rollback copy."""

import math
import operator
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from memguard_callbacks.events import note_fault
from memguard_callbacks.frameworks.memory import DeviceMemory, device_memory
from memguard_callbacks.frameworks.torch import free_memory
from memguard_callbacks.probes.host import available
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.sizes import MIB

if TYPE_CHECKING:
    import torch

Size = TypeVar("Size", bound=Hashable)
"""What a step's need for memory goes by: its batch's shapes, or its number of elements."""
Covers: TypeAlias = Callable[[Any, Any], bool]
"""Tells whether a step of the first size needs at least the memory of one of the second."""
Need: TypeAlias = Mapping["torch.device", int]
"""The most bytes that a step's own tensors take at once, on each device."""

USABLE_SHARE = 0.6
"""Of the room, for a step's tensors. Workspaces and the allocator's fragments take the rest."""
_HOST_SLACK, _DEVICE_SLACK = MIB, 16 * MIB
# Reading the room may take this share of the time.
_READING_SHARE = 1 / 200
# The machine's RAM is dear to read, and its end is also watched for elsewhere.
_SECONDS_BETWEEN_HOST_READINGS = 0.25
_SIZES_PER_DOUBLING = 4


class Risk(Generic[Size]):
    """Judges the steps of one phase, on any framework.

    A step is at risk until one that covers it has passed with as little memory to spare.

    Args:
        limit: The run's limit on host memory.
        covers: By default, a step covers only those of its own size.
        backend: The framework whose devices are to be read before each step, if any.

    Attributes:
        passed: For each size, the least headroom and the most device memory in use before a step.
    """

    def __init__(self, limit: HostLimit, covers: Covers = operator.eq, backend: str = "") -> None:
        self.has_devices = bool(backend)
        self.passed: dict[Size, tuple[float, int]] = {}
        self._limit, self._covers, self._backend = limit, covers, backend
        self._now = math.inf, 0
        self._circumstances: Hashable = None
        self._failed: list[Size] = []

    def threatens(self, size: Size, circumstances: Hashable = None) -> bool:
        """Return whether the next step is at risk. When `circumstances` change, all are again."""
        if circumstances != self._circumstances:
            self._circumstances, self.passed = circumstances, {}
        try:
            devices = device_memory(self._backend) if self.has_devices else []
            self.has_devices = bool(devices)
            self._now = self._limit.headroom(), sum(device.used for device in devices)
            for before in self._passed_before(size):
                if not self._is_tighter_than(*before, devices):
                    return self._is_near_the_room(size)
        except Exception as error:
            note_fault("judging a step's risk", error)
            return not any(self._passed_before(size))
        return True

    def is_short(self, size: Size) -> bool:
        """Return whether a step covers one that has failed, and has not passed since."""
        return any(self._covers(size, failed) for failed in self._failed)

    def note_passed(self, size: Size) -> None:
        """Note that a step at risk has finished without a remedy."""
        headroom, used = self.passed.get(size, self._now)
        self.passed = {k: before for k, before in self.passed.items() if not self._covers(size, k)}
        self.passed[size] = min(headroom, self._now[0]), max(used, self._now[1])
        self._failed = [failed for failed in self._failed if not self._covers(size, failed)]

    def note_failed(self, size: Size) -> None:
        """Note that a step has run out of memory, whether or not a remedy has served it."""
        self.passed = {k: before for k, before in self.passed.items() if not self._covers(k, size)}
        if not self.is_short(size):
            self._failed.append(size)

    def _passed_before(self, size: Size) -> Iterator[tuple[float, int]]:
        """Yield the entries of `passed` that cover a size. Its own comes first, with no search."""
        if size in self.passed:
            yield self.passed[size]
        yield from (before for other, before in self.passed.items() if self._covers(other, size))

    def _is_tighter_than(self, headroom: float, used: int, devices: list[DeviceMemory]) -> bool:
        if self._now[0] < headroom - _HOST_SLACK:
            return True
        growth = self._now[1] - used
        return growth > _DEVICE_SLACK and any(
            d.limit is None or d.peak is None or d.peak + 2 * growth > 0.8 * d.limit
            for d in devices
        )

    def _is_near_the_room(self, size: Size) -> bool:
        return False


class MeasuredRisk(Risk[int]):
    """Also holds a step at risk for as long as its measured need comes near the room.

    Attributes:
        reading_due: Until this time, a step that was not near the room stays so.
    """

    def __init__(self, limit: HostLimit) -> None:
        super().__init__(limit, operator.ge)
        self.reading_due, self._reading_seconds = 0.0, math.inf
        self._needs: dict[int, Need] = {}
        self._rooms: dict[torch.device, float] = {}

    def note_need(self, numel: int, need: Need) -> None:
        """Record a watched step's peak memory, as it would have been with nothing evicted."""
        earlier, self.reading_due = self._needs.get(size := _size_class(numel), {}), 0.0
        self._needs[size] = {d: max(need.get(d, 0), earlier.get(d, 0)) for d in {*need, *earlier}}

    def _is_near_the_room(self, numel: int) -> bool:
        size = _size_class(numel)
        need = self._needs.get(min((s for s in self._needs if s >= size), default=-1), {})
        if time.monotonic() >= self.reading_due:
            self._read_rooms(need)
        for device, nbytes in need.items():
            room = self._rooms.get(device, math.inf)
            if nbytes > USABLE_SHARE * (min(room, self._now[0]) if device.type == "cpu" else room):
                return True
        return False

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


def _size_class(numel: int) -> int:
    return int(math.log2(numel) * _SIZES_PER_DOUBLING)
