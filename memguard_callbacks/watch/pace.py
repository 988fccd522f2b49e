"""When a run's next sample is due: often while something grows, seldom while nothing does."""

import math

from memguard_callbacks.journal.history import Record
from memguard_callbacks.probes.gauges import gauges_in
from memguard_callbacks.run import Clock

# So that a short fit has a trend too, its first steps are sampled by their count as well.
_COUNTED_STEPS = 1000
# The calm one still puts a sample into each block of the longest stretch in `trends`.
_STEP_FACTOR, _CALM_STEP_FACTOR = 1.05, 1.2
_LEAST_SECONDS, _SHARE_OF_AGE, _CALM_TIME_FACTOR = 0.2, 0.01, 5
_SAMPLES_COMPARED = 4
_SHARE_OF_LEAST_GROWTH = 1 / 32


class Pace:
    """Attributes:
    step_due, time_due: A sample is due between steps from either on.
    """

    def __init__(self, clock: Clock, longest_seconds: float, counts_steps: bool) -> None:
        self._clock = clock
        self.step_due = self.time_due = 0.0
        self._longest_seconds = longest_seconds
        self._counts_steps = counts_steps
        self._began = self._clock.monotonic()

    def seconds(self, is_calm: bool = False) -> float:
        age = self._clock.monotonic() - self._began
        seconds = max(age * _SHARE_OF_AGE, _LEAST_SECONDS) * (_CALM_TIME_FACTOR if is_calm else 1)
        return min(seconds, self._longest_seconds)

    def set_next(self, step: int, samples: list[Record]) -> None:
        """Call after each sample between steps."""
        is_calm = not (_has_risen(samples) or _has_risen(samples[:-1]))
        self.time_due = self._clock.monotonic() + self.seconds(is_calm)
        self.step_due = math.inf
        if self._counts_steps and step < _COUNTED_STEPS:
            self.step_due = int(step * (_CALM_STEP_FACTOR if is_calm else _STEP_FACTOR)) + 1


def _has_risen(samples: list[Record]) -> bool:
    """Whether the last sample tops the few before it."""
    recent = samples[-_SAMPLES_COMPARED - 1 : -1]
    # Activations would hide a rise between steps.
    if not (recent := [sample for sample in recent if not sample.get("in_step")]):
        return True
    now = samples[-1]
    for gauge in gauges_in(now):
        key = f"{gauge.name}_used"
        highest = max([sample.get(key, 0) for sample in recent])
        if now[key] - highest >= gauge.least_growth(now) * _SHARE_OF_LEAST_GROWTH:
            return True
    return False
