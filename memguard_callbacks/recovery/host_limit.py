"""`host_limit`: making a step's allocations fail where the kernel would kill the process."""

import math
import mmap
import sys
import time

from memguard_callbacks.events import contained, note_fault, tell
from memguard_callbacks.probes.process_memory import mapped_memory, own_memory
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


class HostLimit:
    """A context for one step. Between steps there is no limit, so it can't outlive the run,
    fail a checkpoint, or be inherited by data loader workers.

    Attributes:
        ignored: What to tell the user if the limit that they asked for can't work here.
        is_set: The user has given a limit, and it works here.
    """

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._before: tuple[int, int] | None = None
        self._depth = 0
        self._heap_is_tight = False
        self._look_due = 0.0
        self._told_exceeded = False
        self.ignored: str | None = None
        with contained("trying host_limit"):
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

    def note_refusal(self) -> None:
        """Tighten the heap after a refused allocation, if memory is limited."""
        with contained("tightening the heap"):
            if self.headroom() < math.inf:
                self._tighten_heap()

    def close(self) -> None:
        if self._heap_is_tight:
            self._heap_is_tight = False
            relax_heap()

    def headroom(self) -> float:
        """Bytes that a step can take before an allocation fails: infinite without any limit."""
        if sys.platform != "linux":
            return math.inf
        limits = getrlimit(RLIMIT_DATA)[0], getrlimit(RLIMIT_AS)[0]
        if limits == _UNLIMITED and self._limit is None:
            return math.inf
        _, resident, data, space = mapped_memory()
        pairs = zip((*limits, self._limit), (data, space, resident), strict=True)
        no_limit = (None, RLIM_INFINITY)
        return min(limit - used for limit, used in pairs if limit not in no_limit)

    def _impose_within(self, before: tuple[int, int]) -> None:
        """Where memory is known to be limited, by `before` or by the guard."""
        if not self._heap_is_tight and time.monotonic() >= self._look_due:
            self._look_due = time.monotonic() + _LOOK_SECONDS
            if self.headroom() < _AMPLE_ROOM:
                self._tighten_heap()
        if self._limit is not None:
            self._impose(self._limit, before)

    def _impose(self, limit: int, before: tuple[int, int]) -> None:
        # The kernel limits mapped data; the user means resident memory. No older reading will do,
        # since a loader may just have mapped a file that is larger than the room.
        _, resident, data, _ = mapped_memory()
        if resident > limit and not self._told_exceeded:
            self._told_exceeded = True
            tell(
                f"this process holds {format_size(resident)} between steps, "
                f"more than host_limit ({format_size(limit)})."
            )
        lowered = data + max(limit - resident, LEAST_ROOM)
        if before[0] == RLIM_INFINITY or lowered < before[0]:
            self._before = before
            setrlimit(RLIMIT_DATA, (lowered, before[1]))

    def _tighten_heap(self) -> None:
        if not self._heap_is_tight:
            self._heap_is_tight = True
            tighten_heap()


def _is_enforced() -> bool:
    """gVisor accepts the limit and applies it to `brk` alone, so try to map more than it allows."""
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
