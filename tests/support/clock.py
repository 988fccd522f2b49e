"""A guard whose clock a test can move."""

import time

from memguard_callbacks import MemGuard
from memguard_callbacks.run import _open_runs


class Clock:
    """Real time, and what `advance` has added to it."""

    def __init__(self):
        self.offset = 0.0

    def advance(self, seconds):
        self.offset += seconds

    def pass_time(self, seconds):
        """Advance, and do what the runs' watcher threads would have done meanwhile."""
        self.advance(seconds)
        for run in tuple(_open_runs):
            if run.clock is self:
                run.sampler.host._workers_due = 0  # It goes by the time that measuring takes.
                run.tick()

    def time(self):
        return time.time() + self.offset

    def monotonic(self):
        return time.monotonic() + self.offset


def guard_with(clock, sampler=None, **settings):
    return type("MemGuard", (MemGuard,), {"_clock": clock, "_sampler": sampler})(**settings)
