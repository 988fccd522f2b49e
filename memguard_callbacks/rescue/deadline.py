"""`time_limit`: the deadline, and how long before it a fit must stop."""

import functools
import time

from memguard_callbacks.probes.identity import age
from memguard_callbacks.run import Clock, Run


class Deadline:
    """The moment by which a process must have stopped training.

    Attributes:
        has_stopped_work: It has ended a fit or a fold loop, so there is no time for another.
        longest_pause: That of the latest fit, in seconds, for one that has not yet timed its own.
    """

    def __init__(self, seconds: float, pid: int) -> None:
        self.has_stopped_work = False
        self.longest_pause = 0.0
        # For what the script does after the fit, and for Python to exit.
        kept_free = min(seconds / 6, 5) + min(seconds / 100, 300)
        self._time = time.time() - age(pid) + seconds - kept_free

    def is_within(self, seconds: float, clock: Clock) -> bool:
        """Return whether the deadline comes within `seconds`, or has already stopped work."""
        return self.has_stopped_work or clock.time() + seconds >= self._time


deadline_of = functools.cache(Deadline)
"""The same for all of a process's guards that have this limit."""


class Stopwatch:
    """Times a fit's steps and pauses, to foresee how long the next will take."""

    def __init__(self, run: Run, deadline: Deadline) -> None:
        self._run, self._deadline = run, deadline
        self._latest_step = 0.0
        self._longest: dict[str, float] = {}
        self._under_way: tuple[str, float] | None = None

    def lap(self, coming: str) -> float:
        """Start timing a "step" or a "pause", and return the seconds to allow for it."""
        now, longest = self._run.clock.monotonic(), self._longest
        if self._under_way:
            kind, seconds = self._under_way[0], now - self._under_way[1]
            if kind == "step":  # The first one compiles.
                self._latest_step = seconds = seconds if "step" in longest else 0
            longest[kind] = max(longest.get(kind, 0), seconds)
            if kind == "pause":
                self._deadline.longest_pause = longest[kind]
        self._under_way = coming, now
        if coming == "step":
            return longest.get("step", 0)
        known = longest.get("pause", self._deadline.longest_pause)
        return known or self._run.trainer.validation_steps() * self._latest_step
