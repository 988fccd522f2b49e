"""Protection for compiled steps, which destroy the model's state when they fail."""

import math
import operator
import shutil
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from memguard_callbacks.aliases import Array
from memguard_callbacks.events import log_errors
from memguard_callbacks.interrupts import interrupts_kept
from memguard_callbacks.probes.host import available
from memguard_callbacks.probes.mounts import Mounts
from memguard_callbacks.recovery.errors import Refusal
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.recovery.risk import Covers, Risk
from memguard_callbacks.sizes import GIB

# A copy that stays is renewed after this many times the time that it took.
_RENEWAL_FACTOR, _LEAST_RENEWAL_SECONDS = 500, 0.5
_STANDING_SHARE = 1 / 20
"""Of the free memory or disk."""

STATE_LOST = (
    "the failed step destroyed the model's state, as compiled steps do, and there was no room for "
    "a copy of it. Reload your last checkpoint, and lower the batch size or free memory."
)


class WeightsLost(Refusal):
    """A refusal after which the weights are half updated or dead, and must not be saved."""


class RollbackCopy:
    """Arrays held off the device for one step: in memory where that can't matter, else on disk."""

    def __init__(self, arrays: Iterable[Array], spool: IO[bytes] | None) -> None:
        self.may_stand = False
        """Whether it is small enough, where it lies, to be kept between steps."""
        self._spool = spool
        self._entries: list[Array] = []
        for array in map(np.asarray, arrays):
            if spool is None or array.dtype == object:
                self._entries.append(array.copy())
            else:
                spool.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                self._entries.append((array.shape, array.dtype))
        if spool:
            spool.flush()

    @classmethod
    @interrupts_kept()
    def take(
        cls,
        arrays: Iterable[Array],
        size: int,
        limit: HostLimit,
        on_device: bool = False,
        to_stand: bool = False,
    ) -> "RollbackCopy | None":
        """Copy arrays of `size` bytes, or return None where there is no room."""
        with log_errors("taking a rollback copy"):
            # Where the step needs the same memory, a copy could be what makes a healthy one fail.
            share = (_STANDING_SHARE if to_stand else 1 / 4) if on_device else 1 / 100
            free: float = available()
            if size <= min(share * free, limit.headroom() / 100):
                copy = cls(arrays, None)
            elif size <= (_STANDING_SHARE if to_stand else 1) * (free := _room_on_disk(size)):
                copy = cls(arrays, tempfile.TemporaryFile())  # noqa: SIM115
            else:
                return None
            copy.may_stand = size <= _STANDING_SHARE * free
            return copy
        return None

    def __iter__(self) -> Iterator[Array]:
        if self._spool:
            self._spool.seek(0)
        for entry in self._entries:
            if self._spool and isinstance(entry, tuple):
                array = np.empty(*entry)
                self._spool.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
                yield array
            else:
                yield entry

    def __del__(self) -> None:
        if self._spool:
            with log_errors("freeing a rollback copy"):
                self._spool.close()


class ToCopy(NamedTuple):
    """A step's state. `layout` is whatever its owner needs to put a copy of it back."""

    arrays: Iterable[Array]
    size: int
    layout: Any


class Backup(NamedTuple):
    """A copy of the state after this many training steps."""

    copy: RollbackCopy
    layout: Any
    steps: int


class Rollback:
    """Holds a copy of the state during each step that is at risk, and keeps it if that fails.

    Attributes:
        last: The latest copy, as a way back from a failure that nothing foretold.

    Args:
        backend: The framework whose devices are read.
        limit: The run's limit on host memory.
        covers: See `Risk`.
        steps: Gives the number of training steps so far. Without it, no copy outlasts its step.
    """

    def __init__(
        self,
        backend: str,
        limit: HostLimit,
        covers: Covers = operator.eq,
        steps: Callable[[], int] | None = None,
    ) -> None:
        self.last: Backup | None = None
        self._risk = Risk[Hashable](limit, covers, backend)
        self._limit = limit
        self._steps = steps
        self._fresh: Backup | None = None
        self._signature: Hashable = None
        self._renewal_due = 0.0 if steps else math.inf

    def is_routine(self, signature: Hashable) -> bool:
        """Tell, in as few calls as can be, that the next step needs no limit and no `protect`."""
        risk, self._fresh, self._signature = self._risk, None, signature
        if self._limit.is_set or self._limit.hard_headroom() < math.inf:
            return False
        is_safe = not risk.threatens(signature) if risk.has_devices else signature in risk.passed
        return is_safe and time.monotonic() < self._renewal_due

    def protect(self, signature: Hashable, state: Callable[[], ToCopy | None]) -> bool:
        """Copy the state if the next step is at risk, and tell so. Then wait, and `note_passed`.

        Args:
            signature: A key for the step's size, such as its batch's shapes.
            state: Gives None if no copy is needed.
        """
        self._fresh, self._signature = None, signature
        if at_risk := self._risk.threatens(signature):
            self._take(state, to_stand=False)
        else:
            self.renew_if_due(state)
        return at_risk

    def renew_if_due(self, state: Callable[[], ToCopy | None]) -> None:
        self._fresh = None
        if time.monotonic() >= self._renewal_due:
            self._take(state, to_stand=True)
            self._fresh = None  # Nobody waits to see whether the next step is the one that fails.

    def _take(self, state: Callable[[], ToCopy | None], to_stand: bool) -> None:
        started, copy = time.monotonic(), None
        if wanted := state():
            on_device = self._risk.has_devices
            copy = RollbackCopy.take(wanted.arrays, wanted.size, self._limit, on_device, to_stand)
            if copy:
                self._fresh = Backup(copy, wanted.layout, self._steps() if self._steps else 0)
        if self._steps and (to_stand or (copy and copy.may_stand)):
            now, self.last = time.monotonic(), self._fresh
            self._renewal_due = now + max(_RENEWAL_FACTOR * (now - started), _LEAST_RENEWAL_SECONDS)

    @interrupts_kept()
    def note_passed(self) -> None:
        self._fresh = None
        self._risk.note_passed(self._signature)

    def hand_over(self) -> Backup | None:
        """Note that the step has failed, and return the copy from just before it, if any."""
        self._risk.note_failed(self._signature)
        fresh, self._fresh = self._fresh, None
        return fresh

    def put_back(self, assign: Callable[[Any, RollbackCopy], None]) -> bool:
        """Undo a failed step by calling `assign(layout, copy)`. Return False if there is no copy.

        Raises:
            Refusal: There was only an older copy, so steps are lost.
        """
        fresh = self.hand_over()
        if backup := fresh or self.last:
            assign(backup.layout, backup.copy)
            if not fresh:
                raise Refusal(self.reason_for_going_back())
        return backup is not None

    def reason_for_going_back(self) -> str:
        """Return the reason to give once `last` has been put in place of a wrecked state."""
        assert self.last
        assert self._steps
        kept, lost = self.last.steps, self._steps() - self.last.steps
        since = f"after training step {kept:,}" if kept else "the start of this run"
        return (
            "save the model now, and lower the batch size or free memory. A step that had fitted "
            "before failed, and destroyed the model's state, as compiled steps do. The guard has "
            f"put back its last copy, from {since}: "
            f"{lost:,} step{' was' if lost == 1 else 's were'} lost."
        )


def _room_on_disk(size: int) -> float:
    """Return the room for a temporary file of this size, which must leave some to spare."""
    folder = tempfile.gettempdir()
    room = shutil.disk_usage(folder).free - min(size, GIB)
    return min(room, available() / 4) if Mounts().is_in_memory(folder) else room
