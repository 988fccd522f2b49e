"""Telling the values that another process can use from those that belong to this one."""

import itertools
import math
import pickle
import re
import time
import zlib
from collections import deque
from collections.abc import Set
from contextlib import suppress
from typing import Any

from memguard_callbacks.frameworks import Buffer, loaded
from memguard_callbacks.probes.objects import container_kind, some_entries
from memguard_callbacks.probes.tensors import buffers_of
from memguard_callbacks.rescue.identity import SCALARS, digest, is_table
from memguard_callbacks.sizes import MIB

KEPT_BYTES = 32 * MIB
"""The plain data in one attribute that is always small enough to copy and to read whole."""
_MOST_LEVELS, _ITEMS_SAMPLED, _CONTAINER_BYTES = 8, 32, 100
_OF_CONTAINERS = ("builtins", "collections")
_TENSORS = ("Tensor", "EagerTensor", "ArrayImpl")
_OF_KEYS = ("device", "dtype", "Size")
_MONTH_SECONDS, _IMPORTED = 30 * 86400, time.monotonic()
_TIMER = re.compile("time|start|beg[aiu]n|clock|tic|t0")


def plain_size(value: Any, shared: Set[Buffer], depth: int = 0) -> float:
    """Return about how many bytes of plain data this is, or infinity for anything else.

    Args:
        value: Any object.
        shared: The model's memory. A tensor that shares it must go on doing so, and is not plain.
        depth: How many containers it is in.
    """
    if isinstance(value, SCALARS):
        return 8
    if is_array(value):
        if shared and type(value).__name__ in _TENSORS and buffers_of([value]) & shared:
            return math.inf
        with suppress(RuntimeError, TypeError):  # It is sparse or nested, or has no shape.
            return getattr(value, "nbytes", None) or 4 * math.prod(value.shape)
    if (
        _package_of(value) not in _OF_CONTAINERS
        or depth > _MOST_LEVELS
        or not container_kind(value)
    ):
        return math.inf
    if getattr(value, "default_factory", None) not in (None, list, dict, int, float):
        return math.inf  # A lambda can't be pickled.
    keys = itertools.islice(value, _ITEMS_SAMPLED) if isinstance(value, dict) else ()
    if not all(
        isinstance(key, (*SCALARS, tuple)) or type(key).__name__ in _OF_KEYS for key in keys
    ):
        return math.inf  # Another process has other objects.
    sample = some_entries(value, _ITEMS_SAMPLED)
    sizes = [plain_size(item, shared, depth + 1) for item in sample]
    return _CONTAINER_BYTES + sum(sizes) * len(value) / max(len(sample), 1)


def checksum(value: object) -> object:
    """Return what changes with any part of some plain data, or with a sample of a large table."""
    if not isinstance(value, SCALARS) and plain_size(value, frozenset()) <= KEPT_BYTES:
        with suppress(Exception):  # What can't be pickled is known by the sample.
            return _Checksum(value).total
    return digest(value)


def is_array(value: object) -> bool:
    """Return whether this is a tensor, a NumPy array or a data frame."""
    is_a_table = _package_of(value) in ("numpy", "pandas") and is_table(value)
    return is_a_table or type(value).__name__ in _TENSORS


def is_a_time(name: str, value: object) -> bool:
    """Return whether an attribute is a timer's, which must start anew in each process."""
    if not isinstance(value, float):
        return False
    # The monotonic clock's readings may be as small as any other number.
    is_recent = _IMPORTED <= value <= time.monotonic() and bool(_TIMER.search(name))
    return is_recent or abs(value - time.time()) < _MONTH_SECONDS


def filled(own: Any, saved: Any) -> Any:
    """Return `own` with the contents of `saved`, or else `saved` if it can't take them."""
    if type(own) is not type(saved):
        return saved
    if isinstance(own, (list, deque, dict, set)):
        own.clear()
        (own.update if isinstance(own, (dict, set)) else own.extend)(saved)
        return own
    if is_array(own) and _package_of(own) in ("numpy", "torch") and own.shape == saved.shape:
        with suppress(RuntimeError, TypeError, ValueError):  # It can't be written to.
            own[...] = saved
            return own
    return saved


class _Checksum(pickle.Pickler):
    """Sums a value's pickle as it is written, and keeps none of it."""

    def __init__(self, value: object) -> None:
        super().__init__(self, protocol=5)
        self.total = 0
        self.dump(value)
        self.clear_memo()  # It is in a cycle with itself, and would keep the value until the GC.

    def write(self, data: bytes) -> None:
        self.total = zlib.crc32(data, self.total)

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ != "Tensor":
            return NotImplemented
        # torch would pickle all the storage that a view is part of.
        values = value.detach().cpu().contiguous().reshape(-1).view(loaded("torch").uint8)
        return tuple, ((tuple(value.shape), values.numpy()),)


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]
