"""Keeping large blocks out of glibc's heap while memory is limited.

Holes that a failed step leaves in the heap count against a limit, and are too small for the
retry's largest tensors.
"""

import ctypes
import os
import re
from typing import NamedTuple

from memguard_callbacks.events import log_errors
from memguard_callbacks.sizes import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Setting any of these stops glibc from raising its thresholds.
_FIXING = ("mmap_threshold", "trim_threshold", "top_pad", "mmap_max")
_INITIAL = 128 << 10


class _Thresholds(NamedTuple):
    mmap: int
    trim: int


_TIGHT = _Thresholds(MIB, 2 * MIB)
_FOR_PARTS = _Thresholds(64 << 10, 2 * MIB)
_FULLY_RAISED = _Thresholds(32 * MIB, 64 * MIB)
_in_force: set[_Thresholds] = set()


def tighten_heap() -> None:
    """Map each large block on its own. Tighter thresholds of the user's own stay."""
    _tighten_to(_TIGHT)


def tighten_heap_for_parts() -> None:
    """Tighten a tight heap further. A graph outlives its small tensors, and pins their holes."""
    if _in_force:
        _tighten_to(_FOR_PARTS)


def loosen_heap_after_parts() -> None:
    if _FOR_PARTS in _in_force:
        _in_force.remove(_FOR_PARTS)
        tighten_heap()


def relax_heap() -> None:
    _in_force.clear()
    with log_errors("tuning malloc"):
        _apply(_usual())


def _tighten_to(thresholds: _Thresholds) -> None:
    _in_force.add(thresholds)
    with log_errors("tuning malloc"):
        _apply(_Thresholds(*map(min, thresholds, _usual())))


def _usual() -> _Thresholds:
    """Return what the environment asks for, or else where glibc's own adjustment ends up."""
    given = {name: os.environ.get(f"MALLOC_{name.upper()}_") for name in _FIXING}
    given.update(re.findall(r"glibc\.malloc\.(\w+)=(\w+)", os.environ.get("GLIBC_TUNABLES", "")))
    if not any(given[name] for name in _FIXING):
        return _FULLY_RAISED
    texts = given["mmap_threshold"], given["trim_threshold"]
    return _Thresholds(*(int(text, 0) if text else _INITIAL for text in texts))


def _apply(thresholds: _Thresholds) -> None:
    libc, largest_int = ctypes.CDLL(None), 2**31 - 1
    libc.mallopt(_M_MMAP_THRESHOLD, min(thresholds.mmap, largest_int))
    libc.mallopt(_M_TRIM_THRESHOLD, min(thresholds.trim, largest_int))
