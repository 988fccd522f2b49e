"""The frameworks' own view of their devices. Nothing here imports a framework."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class DeviceMemory:
    index: int
    used: int
    peak: int | None
    """None where the framework keeps none."""
    limit: int | None = None
    idle: int = 0
    """Reserved by the allocator, but not in use."""
    foreign: int = 0
    """The part of the limit that other processes and the driver hold, where that is known."""


class Buffer(NamedTuple):
    """The memory behind a tensor. Tensors that share it give equal buffers."""

    identity: Hashable
    size: int
    device: int | None = None
    """The accelerator's index, or None for host memory."""
    is_resident: bool = True
    """False while it is evicted."""


def loaded(module: str) -> Any:
    """Return a module if the program has already imported it, else None."""
    return sys.modules.get(module)


def lineage(kind: type) -> list[str]:
    """Return the names of a class and its ancestors, to check a type without importing it."""
    return [ancestor.__name__ for ancestor in kind.__mro__]
