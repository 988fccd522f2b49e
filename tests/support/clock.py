"""A guard whose clock a test can move."""

import time

from memguard_callbacks import MemGuard


class Clock:
    """Real time, and what `advance` has added to it."""

    def __init__(self):
        self.offset = 0.0

    def advance(self, seconds):
        self.offset += seconds

    def time(self):
        return time.time() + self.offset

    def monotonic(self):
        return time.monotonic() + self.offset


def guard_with(clock, sampler=None, **settings):
    return type("MemGuard", (MemGuard,), {"_clock": clock, "_sampler": sampler})(**settings)
