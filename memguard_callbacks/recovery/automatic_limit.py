"""The `host_limit` that nobody has set: what the machine or the container really has left.

The kernel limits what is mapped, and kills for what is written to. So that a step which would have
fitted is not refused, the limit follows the room left while the step runs, and is withdrawn if it
ever refuses memory that might never have been written to.
"""

import functools
import mmap
import os
import statistics
import sys
import threading
import time
import weakref
from collections import deque

from memguard_callbacks.diagnosis import explain
from memguard_callbacks.events import contained
from memguard_callbacks.probes import kernel_files
from memguard_callbacks.probes.host import available
from memguard_callbacks.probes.process_memory import mapped_memory
from memguard_callbacks.recovery.reservations import only_reserves, plain_refusal_behind
from memguard_callbacks.sizes import GIB, MIB

if sys.platform == "linux":
    from resource import RLIM_INFINITY, RLIMIT_DATA, getrlimit, setrlimit

# With less room than this, libraries that can't report a failed allocation abort.
LEAST_ROOM = 96 * MIB
_KEPT_FREE = 32 * MIB
_STALE_SECONDS, _MACHINE_SECONDS = 0.02, 0.1
# Threads' stacks and arenas are mapped at up to this rate, and hardly written to.
_FASTEST_MAPPING = 32 * GIB
_LEAST_SECONDS, _MOST_SECONDS = 0.002, 0.25

_limits: weakref.WeakSet["AutomaticLimit"] = weakref.WeakSet()


class AutomaticLimit:
    """One for each run on a CPU.

    Attributes:
        has_refused: A step has really needed more than there was.
        is_withdrawn: It has refused what might have fitted, and does nothing from then on.
        was_in_force: In the latest step. A tighter limit of the user's own takes its place.
        before: While it is imposed, the limit that it has replaced.
    """

    def __init__(self) -> None:
        self.has_refused = self.is_withdrawn = self.was_in_force = False
        self.before: tuple[int, int] | None = None
        self._ceiling = self._held_at_start = 0
        self._stale_at = self._machine_due = 0.0
        self._capacities: deque[int] = deque(maxlen=5)
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._follower = threading.Thread(target=self._follow, name="memguard-limit", daemon=True)
        self._measure(is_start=True)
        _limits.add(self)
        _lift_in_forks()
        self._follower.start()

    def impose(self, before: tuple[int, int]) -> None:
        """In place of the process's present limit, `before`, unless that is tighter."""
        with self._lock:
            if time.monotonic() >= self._stale_at:
                self._measure(is_start=True)
            soft, hard = before
            self.was_in_force = soft == RLIM_INFINITY or self._ceiling < soft
            if self.was_in_force:
                self.before = before
                setrlimit(RLIMIT_DATA, (self._ceiling, hard))

    def lift(self) -> None:
        with self._lock:
            before, self.before = self.before, None
            # If the step has set a limit of its own, that one stays.
            if before and getrlimit(RLIMIT_DATA)[0] == self._ceiling:
                setrlimit(RLIMIT_DATA, before)

    def headroom(self) -> int:
        with self._lock:
            return max(self._room(mapped_memory()[0]), 0)

    def judge(self, error: BaseException, is_refusal: bool) -> None:
        """Call for an error of a step, while its traceback still holds the step's memory."""
        if not self.was_in_force or self.is_withdrawn or self.has_refused:
            return
        if plain := plain_refusal_behind(error):
            error, is_refusal = plain, True
        size = (explain(error).requested_bytes or 0) if is_refusal else 0
        if size and self._is_refused_anyway(size):
            return
        if only_reserves(error, is_refusal) or self._was_stale(size):
            self.is_withdrawn = True
            self.lift()
        else:
            self.has_refused = is_refusal

    def close(self) -> None:
        self._closed.set()
        self._follower.join()

    def _is_refused_anyway(self, size: int) -> bool:
        with self._lock:
            before = self.before
            self.lift()
            try:
                mmap.mmap(-1, size, mmap.MAP_PRIVATE).close()  # Untouched, it takes no memory.
            except (OSError, OverflowError):
                return True
            finally:
                if before:
                    self.impose(getrlimit(RLIMIT_DATA))
        return False

    def _was_stale(self, size: int) -> bool:
        """Whether much had been mapped, and not written to, since the limit was last moved."""
        held, _, data, _ = mapped_memory()
        return self._ceiling - data < size < self._room(held) / 2

    def _follow(self) -> None:
        seconds = _LEAST_SECONDS
        while not self._closed.wait(seconds) and not self.is_withdrawn:
            with contained("following the room left"), self._lock:
                before = self.before
                is_ours = getrlimit(RLIMIT_DATA)[0] == self._ceiling
                if before and not is_ours:
                    continue
                room = self._measure(is_start=before is None)
                seconds = min(max(room / _FASTEST_MAPPING, _LEAST_SECONDS), _MOST_SECONDS)
                if before:
                    if before[0] != RLIM_INFINITY:
                        self._ceiling = min(self._ceiling, before[0])
                    setrlimit(RLIMIT_DATA, (self._ceiling, before[1]))

    def _measure(self, is_start: bool) -> int:
        held, _, data, _ = mapped_memory()
        left = self._room(held)
        if is_start:
            seconds = min(max(left / _FASTEST_MAPPING, _STALE_SECONDS), _MOST_SECONDS)
            self._held_at_start, self._stale_at = held, time.monotonic() + seconds
        least = LEAST_ROOM - (held - self._held_at_start)
        if self.has_refused:  # Each pass of a remedy starts anew, and would fill all that it gets.
            least = min(least, left + _KEPT_FREE // 2)
        room = max(left, least, MIB)
        self._ceiling = data + room
        return room

    def _room(self, held: int) -> int:
        if time.monotonic() >= self._machine_due:
            swap = kernel_files.figure(kernel_files.read("/proc/meminfo"), b"SwapFree:", 0) << 10
            self._capacities.append(available() + swap + held)
            self._machine_due = time.monotonic() + _MACHINE_SECONDS
        # A container's figures lag behind the process's own, so one reading may be far off.
        return statistics.median_high(self._capacities) - held - _KEPT_FREE


@functools.cache
def _lift_in_forks() -> None:
    """Keras may start a loader's workers in the middle of a step."""

    def lift() -> None:
        for limit in list(_limits):
            limit._lock = threading.RLock()  # The thread that may hold it was not forked.
            limit.lift()

    os.register_at_fork(after_in_child=lift)
