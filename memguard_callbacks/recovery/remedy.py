"""What the ladder asks of a step, and of each way to run one in less memory."""

import abc
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.excess import Excess
from memguard_callbacks.recovery.loads import FailedLoads


class Step(Protocol):
    """One batch's step. An adapter provides it."""

    phase: Phase
    batch: Batch

    def run(self) -> Output:
        """Run it whole, with the framework's own arithmetic."""

    def undo(self) -> None:
        """Bring back the state from before a failed `run`, or raise `Refusal`."""


StepT = TypeVar("StepT", bound=Step)


@dataclass
class Shortage:
    """What is known of one phase's lack of memory. Its remedies share it."""

    phase: Phase
    attempts: Attempts
    error: BaseException
    """The latest refused allocation."""
    loads: FailedLoads = field(default_factory=FailedLoads)
    excess: float = 1.0
    """How many times too large the attempt was that raised `error`, at least."""

    def note_failure(self, load: float, error: BaseException, excess: Excess) -> None:
        """Call once the attempt's memory is free."""
        self.error, self.excess = error, excess.factor
        self.loads.note_failure(load, self.excess)

    @property
    def resource(self) -> str:
        return self.attempts.ran_out(self.error) or "device_memory"


class Remedy(abc.ABC, Generic[StepT]):
    """A way to run a step in less memory. One is made for each phase, at its first failure."""

    name: str
    """For a refusal that lists several, as in "Splitting the step"."""
    works_within_step = False
    """Once it has served, later steps get it as they run, and need not be handed to the ladder."""

    def __init__(self, shortage: Shortage) -> None:
        self.shortage = shortage

    def may_serve(self, step: StepT) -> bool:
        """Asked, before any failure, of a step as large as one that failed. Changes nothing."""
        return True

    @abc.abstractmethod
    def run(self, step: StepT, load: int) -> Output:
        """The step's result. Tell the user what was done, and how it differs from a whole step.

        Raises:
            Obstacle: It can't help, and all state is as it was. The next remedy is tried.
            Refusal: Nothing more may be tried.
        """
