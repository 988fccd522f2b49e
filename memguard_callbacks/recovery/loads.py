"""Which loads fit and which don't. A load is the number of elements in a batch or piece."""

import bisect
import math

_FIRST_PATIENCE = 8
_DOUBTFUL_EXCESS = 4


class FailedLoads:
    """After `patience` steps without a failure it forgets the smallest, and so tries more at once.

    Each such try that fails doubles the patience.

    Attributes:
        fitted: The largest piece that has fitted, or 0 once one as small has failed.
        estimate: The load that would just fill the room, if need is in proportion to load.
        has_just_failed: No piece has fitted since the latest failure.
    """

    def __init__(self) -> None:
        self._failed: list[float] = []
        self._patience = _FIRST_PATIENCE
        self._calm_steps = 0
        self._is_growing = self.has_just_failed = False
        self.fitted, self.estimate = 0.0, math.inf

    @property
    def has_failures(self) -> bool:
        return bool(self._failed)

    def note_failure(self, load: float, excess: float = 1.0) -> None:
        """`excess` is how many times the room it needed, at least."""
        if load <= self.fitted:
            self.fitted = 0.0
        if excess > 1 and load / excess > self.fitted:
            # An estimate that rules out much is put to the test when the batch has failed again.
            if excess < _DOUBTFUL_EXCESS or not self._is_growing:
                self.estimate = min(self.estimate, load / excess)
            # Shorter rows may need less by the square, as in attention. This much is sure to fail.
            load /= math.sqrt(excess)
        if load not in self._failed:
            bisect.insort(self._failed, load)
        if self._is_growing:
            self._patience *= 2
        self._calm_steps, self._is_growing, self.has_just_failed = 0, False, True

    def note_fitted(self, load: float) -> None:
        self.fitted, self.has_just_failed = max(self.fitted, load), False
        if load > self.estimate:
            self.estimate = math.inf

    def should_avoid(self, load: float) -> bool:
        """Whether this step's batch is known to be too large. Ask once a step."""
        if not self.is_too_large(load):
            return False
        self._calm_steps += 1
        if self._calm_steps > self._patience:
            del self._failed[0]
            self.estimate, self._is_growing = math.inf, True
        return self.is_too_large(load)

    def is_too_large(self, load: float) -> bool:
        return bool(self._failed) and load >= self._failed[0]
