"""`host_limit`: making a step's allocations fail where the kernel would kill the process."""

import math
import mmap
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from memguard_callbacks.events import log_errors, note_fault, tell
from memguard_callbacks.probes.heap import trim_heap
from memguard_callbacks.probes.host import available, own_memory
from memguard_callbacks.recovery.malloc import relax_heap, tighten_heap
from memguard_callbacks.sizes import GIB, MIB, format_size

if sys.platform == "linux":
    from resource import RLIM_INFINITY, RLIMIT_AS, RLIMIT_DATA, getrlimit, setrlimit

    _UNLIMITED = RLIM_INFINITY, RLIM_INFINITY

# With less room than this, libraries that can't report a failed allocation abort.
LEAST_ROOM = 96 * MIB
_TEST_ROOM = 256 * MIB
# With more room than this, a tight heap would slow healthy steps for little gain.
_AMPLE_ROOM, _LOOK_SECONDS = 2 * GIB, 0.1
_NOT_ENFORCED = (
    "host_limit is ignored: this system does not enforce a limit on a process's data (Linux does; "
    "macOS, Windows and the gVisor sandbox do not). A step that runs out of host RAM can't be "
    "retried here, so lower the batch size if the process is killed."
)


class DoesNotFit(MemoryError):
    """Raised in place of a step, or a part of one, that is known to need too much host memory.

    Attributes:
        excess: Its need, as a multiple of the room.
    """

    def __init__(self, size: float, room: float) -> None:
        asked, left = format_size(int(size)), format_size(int(max(room, 0)))
        super().__init__(f"Unable to allocate {asked} for the step: {left} of RAM is left.")
        self.excess = size / max(room, 1)


class HostLimit:
    """A context for one step. Between steps there is no limit, so it can't outlive the run,
    fail a checkpoint, or be inherited by data loader workers.

    Args:
        limit: The resident bytes that the user allows the process, or None.

    Attributes:
        ignored: What to tell the user if the limit that they asked for can't work here.
        on_raised: Is told the new limit when `lifted` has added to it.
        unfilled: Bytes that a step's kernels map and don't fill, which the limit must allow for.
        is_set: The user has given a limit, and it works here.
    """

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._before: tuple[int, int] | None = None
        self._depth = self._slack = self.unfilled = 0
        self._heap_is_tight = False
        self._look_due = 0.0
        self._told_exceeded = False
        self.ignored: str | None = None
        self.on_raised: Callable[[int], None] = lambda limit: None
        with log_errors("trying host_limit"):
            if limit is not None and not _is_enforced():
                self._limit, self.ignored = None, _NOT_ENFORCED
        self.is_set = self._limit is not None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > 1 or sys.platform != "linux":
            return
        try:
            before = getrlimit(RLIMIT_DATA)
            if self.is_set or before[0] != RLIM_INFINITY:
                self._impose_within(before)
        except Exception as error:
            note_fault("limiting a step's memory", error)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        if not self._depth and (before := self._before):
            self._before = None
            setrlimit(RLIMIT_DATA, before)

    @contextmanager
    def lifted(self, arrays: Callable[[], int] = int) -> Iterator[None]:
        """Lift `host_limit` for a compiler, which a card's memory would not bind either.

        What the compiler keeps is added to the limit for the rest of the run, as far as the machine
        has room for it.

        Args:
            arrays: Gives the bytes of arrays that the block may add to. Those do count.
        """
        if self._limit is None:
            yield
            return
        (before, self._before), (depth, self._depth) = (self._before, None), (self._depth, 0)
        if before:
            setrlimit(RLIMIT_DATA, before)
        trim_heap()
        resident = own_memory().resident - arrays()
        try:
            yield
        finally:
            self._depth = depth
            with log_errors("limiting a step's memory"):
                trim_heap()
                now = own_memory().resident
                kept = min(now - arrays() - resident, now + available() - self._limit)
                self._limit += int(max(kept, 0))
                if depth:
                    self._impose(self._limit, getrlimit(RLIMIT_DATA))
                self.on_raised(self._limit)

    @contextmanager
    def loosened(self) -> Iterator[None]:
        """Enforce `host_limit` only against gross excess, for work that has been checked to fit.

        A kernel that is refused its scratch space aborts the process.
        """
        if self._before is None or self._limit is None:
            yield
            return
        self._slack = int(max(self.room(), _TEST_ROOM))
        self._impose(self._limit, self._before)
        try:
            yield
        finally:
            self._slack = 0
            self._impose(self._limit, self._before)

    def room(self) -> float:
        """Return the bytes that a step on the CPU can take before a limit or the kernel ends it."""
        if (room := self.headroom()) == math.inf:
            return available() + psutil.swap_memory().free
        return min(max(room, LEAST_ROOM), self.hard_headroom())

    def require(self, size: float, allocate: Callable[[int], object] | None = None) -> None:
        """Fail now if this many bytes won't fit on the host, where running on could be fatal.

        Args:
            allocate: Asks the framework for some bytes. Under a limit, its error is the one raised.
        """
        if size > self.room():
            trim_heap()
        if size <= (room := self.room()):
            return
        if allocate is None or self.headroom() == math.inf:
            raise DoesNotFit(size, room)
        with self:
            allocate(int(size) + self.unfilled * self.is_set)

    def note_refusal(self) -> None:
        """Tighten the heap after a refused allocation, if memory is limited."""
        with log_errors("tightening the heap"):
            if self.headroom() < math.inf:
                self._tighten_heap()

    def close(self) -> None:
        if self._heap_is_tight:
            self._heap_is_tight = False
            relax_heap()

    def is_absent(self) -> bool:
        """Return whether nothing limits the process's memory but the machine."""
        if sys.platform != "linux":
            return True
        return (
            not self.is_set
            and getrlimit(RLIMIT_DATA)[0] == getrlimit(RLIMIT_AS)[0] == RLIM_INFINITY
        )

    def headroom(self) -> float:
        """Return the bytes that are left under any limit: infinite without one."""
        left = self.hard_headroom()
        return left if self._limit is None else min(left, self._limit - own_memory().resident)

    def hard_headroom(self) -> float:
        """Return the bytes that can be mapped before an allocation fails, as things stand."""
        if sys.platform != "linux":
            return math.inf
        limits = getrlimit(RLIMIT_DATA)[0], getrlimit(RLIMIT_AS)[0]
        if limits == _UNLIMITED:
            return math.inf
        pairs = zip(limits, own_memory()[2:], strict=True)
        return min(limit - used for limit, used in pairs if limit != RLIM_INFINITY)

    def _impose_within(self, before: tuple[int, int]) -> None:
        """Prepare a step whose memory is known to be limited, by `before` or by the guard."""
        if not self._heap_is_tight and time.monotonic() >= self._look_due:
            self._look_due = time.monotonic() + _LOOK_SECONDS
            if self.headroom() < _AMPLE_ROOM:
                self._tighten_heap()
        if self._limit is not None:
            resident = self._impose(self._limit, before)
            if resident > self._limit and not self._told_exceeded:
                self._told_exceeded = True
                tell(
                    f"this process holds {format_size(resident)} between steps, "
                    f"more than host_limit ({format_size(self._limit)})."
                )

    def _impose(self, limit: int, before: tuple[int, int]) -> int:
        """Lower the process's limit, and return its resident memory."""
        # The kernel limits mapped data; the user means resident memory. No older reading will do,
        # since a loader may just have mapped a file that is larger than the room.
        _, resident, data, _ = own_memory()
        lowered = data + max(limit - resident, LEAST_ROOM) + self._slack + self.unfilled
        self._before = before
        soft = lowered if before[0] == RLIM_INFINITY else min(lowered, before[0])
        setrlimit(RLIMIT_DATA, (soft, before[1]))
        return resident

    def _tighten_heap(self) -> None:
        if not self._heap_is_tight:
            self._heap_is_tight = True
            tighten_heap()


def _is_enforced() -> bool:
    """Try to map more than a limit allows. gVisor accepts one, and applies it to `brk` alone."""
    if sys.platform != "linux":
        return False
    soft, hard = getrlimit(RLIMIT_DATA)
    lowered = own_memory().data + _TEST_ROOM
    try:
        if soft == RLIM_INFINITY or lowered < soft:
            setrlimit(RLIMIT_DATA, (lowered, hard))
        mmap.mmap(-1, 2 * _TEST_ROOM, mmap.MAP_PRIVATE).close()  # Untouched, it takes no memory.
    except OSError:
        return True
    finally:
        setrlimit(RLIMIT_DATA, (soft, hard))
    return False
