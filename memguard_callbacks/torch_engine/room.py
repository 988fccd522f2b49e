"""How much more a step can allocate on a device."""

import math

import torch

from memguard_callbacks.frameworks.torch import free_memory
from memguard_callbacks.probes.host import available
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.sizes import MIB

MACHINE_MARGIN = 64 * MIB
"""Of the machine's memory, for what Python and the kernels allocate unseen."""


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
