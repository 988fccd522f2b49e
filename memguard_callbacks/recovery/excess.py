"""How many times too large a failed attempt was."""

import functools
import math

from memguard_callbacks.diagnosis import explain
from memguard_callbacks.events import contained
from memguard_callbacks.frameworks import tensorflow
from memguard_callbacks.probes.gauges import gauges_in
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.host_limit import LEAST_ROOM


class Excess:
    """Make it while the failed attempt still holds its memory, and read `factor` once that is free.

    The attempt needed at least what it had taken and what it then asked for. That is all of its
    need on XLA, which asks for a program's memory at once. An attempt that fills the room bit by
    bit shows little more than that it was too large.
    """

    def __init__(self, attempts: Attempts, error: BaseException) -> None:
        self._attempts = attempts
        self._resource: str | None = None
        self._asked, self._left = 0, math.inf
        with contained("measuring a failure"):
            self._resource = attempts.ran_out(error)
            self._asked, self._left = explain(error).requested_bytes or 0, self._room()

    @functools.cached_property
    def factor(self) -> float:
        """The least need, as a multiple of the room. It is 1 where the figures show nothing."""
        with contained("measuring a failure"):
            # A request that was smaller than what was left has met some other limit.
            if self._asked > self._left and 0 < (room := self._room()) < math.inf:
                return max((max(room - self._left, 0) + self._asked) / room, 1.0)
        return 1.0

    def _room(self) -> float:
        """If in doubt, too much: that can cost a failure, but too little would slow every step."""
        run = self._attempts.run
        if self._resource == "host_memory":
            pooled = tensorflow.idle_host_pool() if run.backend == "tensorflow" else 0
            return max(self._attempts.limit.headroom() + pooled, LEAST_ROOM)
        figures = run.sampler.read(quickly=True).figures()
        rooms = (gauge.room(figures) for gauge in gauges_in(figures) if gauge.kind == "device")
        return max((room for room in rooms if room is not None), default=math.inf)
