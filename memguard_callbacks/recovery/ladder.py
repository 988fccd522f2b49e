"""Running a step whole, or else with the first remedy that makes it fit."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.events import log_errors
from memguard_callbacks.interrupts import interrupts_kept
from memguard_callbacks.recovery.announcements import Announcer
from memguard_callbacks.recovery.arrays import Arrays, numel_of
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Obstacle, Refusal, SplitStepNotAllowed, collector
from memguard_callbacks.recovery.sizing import Excess, TriedSizes

LAST_RESORT = "Splitting the step"
"""The name of the remedy whose obstacle a refusal gives first."""


class Step(Protocol):
    """One batch's step. An adapter provides it."""

    phase: Phase
    batch: Batch

    def run(self) -> Output:
        """Run the step whole, with the framework's own arithmetic."""

    def undo(self) -> None:
        """Restore the state from before a failed `run`, or raise `Refusal`."""


StepT = TypeVar("StepT", bound=Step)


@dataclass
class OomHistory:
    """What is known of one phase's OOMs. Its remedies share it."""

    phase: Phase
    attempts: Attempts
    error: BaseException
    """The latest refused allocation."""
    sizes: TriedSizes = field(default_factory=TriedSizes)
    excess: float = 1.0
    """How many times too large the attempt was that raised `error`, at least."""

    def note_failure(self, numel: float, error: BaseException, excess: Excess) -> None:
        """Note an attempt that has failed at this size. Call once its memory is free."""
        self.error, self.excess = error, excess.factor
        self.sizes.note_failure(numel, self.excess)

    @property
    def resource(self) -> str:
        return self.attempts.oom_resource(self.error) or "device_memory"


class Remedy(abc.ABC, Generic[StepT]):
    """A way to run a step in less memory. One is made for each phase, at its first failure."""

    name: str
    """For a refusal that lists several, as in "Splitting the step"."""

    def __init__(self, ooms: OomHistory) -> None:
        self.ooms = ooms

    def takes_over(self, step: StepT) -> bool:
        """Return whether a step as large as one that failed is to come here untried."""
        return True

    @abc.abstractmethod
    def run(self, step: StepT, numel: int) -> Output:
        """Run a step in less memory, tell the user what was done, and return its output.

        Args:
            step: It has been undone, or has not been tried.
            numel: The number of elements in its batch.

        Raises:
            Obstacle: It can't help, and all state is as it was. The next remedy is tried.
            Refusal: Nothing more may be tried.
        """


Ladder = Callable[[OomHistory], Sequence[Remedy[StepT]]]
"""Makes a phase's remedies, in the order in which they are tried."""


@dataclass
class _PhaseLadder(Generic[StepT]):
    """One phase's remedies, and which of them have served."""

    ooms: OomHistory
    remedies: Sequence[Remedy[StepT]]
    least_numel: dict[int, int] = field(default_factory=dict)
    """For each remedy that has served, by position, the smallest batch that needed it."""

    def first_for(self, numel: int) -> int:
        return max((at for at, least in self.least_numel.items() if least <= numel), default=0)


class Recovery(Generic[StepT]):
    """Tries the steps of one run whole, and climbs a ladder of remedies for those that fail.

    Args:
        attempts: Tells an OOM from other errors, and gives up with a reason.
        arrays: Measures the framework's batches.
        ladder: Makes a phase's remedies, at its first failure.
    """

    def __init__(self, attempts: Attempts, arrays: Arrays, ladder: Ladder[StepT]) -> None:
        self._attempts = attempts
        self._arrays = arrays
        self._ladder = ladder
        self._phases: dict[Phase, _PhaseLadder[StepT]] = {}
        attempts.run.cleanup.callback(self._phases.clear)

    def run(self, step: StepT) -> Output:
        """Run a step whole, or with remedies if that fails or is foreseen to."""
        if self.foresees_failure(step):
            return self.recover(step)
        output, error = self._attempts.attempt(step.run)
        return output if error is None else self.recover(step, error)

    def foresees_failure(self, step: StepT) -> bool:
        """Return whether to go straight to `recover`. Ask once before each step."""
        if not self._phases:
            return False
        collector.begin_attempt()
        ladder = self._phases.get(step.phase)
        if ladder is None or not ladder.ooms.sizes.has_failures:
            return False
        with log_errors("planning a step"):  # One that no remedy serves may still fit whole.
            if ladder.ooms.sizes.should_avoid(numel := numel_of(step.batch, self._arrays)):
                return ladder.remedies[ladder.first_for(numel)].takes_over(step)
        return False

    @interrupts_kept()
    def recover(self, step: StepT, error: BaseException | None = None) -> Output:
        """Run with remedies a step that has failed with `error`, or that is foreseen to."""
        if error is not None:
            self._note_failure(step, error)
        numel, ladder = numel_of(step.batch, self._arrays), self._phases[step.phase]
        obstacles, could_split = {}, False
        for at in range(ladder.first_for(numel), len(ladder.remedies)):
            remedy = ladder.remedies[at]
            try:
                output = remedy.run(step, numel)
            except SplitStepNotAllowed:
                could_split = True
            except Refusal as refusal:
                obstacles[remedy.name] = str(refusal)
                if not isinstance(refusal, Obstacle):
                    break
            else:
                ladder.least_numel[at] = min(numel, ladder.least_numel.get(at, numel))
                self._attempts.run.count_recovered(step.phase)
                return output
        self._attempts.refuse(error or ladder.ooms.error, _listed(obstacles), could_split)

    def _note_failure(self, step: StepT, error: BaseException) -> None:
        excess = Excess(self._attempts, error)
        self._attempts.undo(error, step.undo)
        if (phase := step.phase) not in self._phases:
            ooms = OomHistory(phase, self._attempts, error)
            self._phases[phase] = _PhaseLadder(ooms, self._ladder(ooms))
            with log_errors("reporting a recovery"):
                run, rows = self._attempts.run, nests.rows_in(step.batch)
                Announcer(run, phase, rows, ooms.resource).announce_start(run.backend != "torch")
        ladder = self._phases[phase]
        ladder.ooms.note_failure(numel_of(step.batch, self._arrays), error, excess)
        ladder.least_numel.clear()  # A cheaper remedy may do by now.


def _listed(obstacles: dict[str, str]) -> str:
    """Join the last resort's reason and then the others'."""
    names = sorted(obstacles, key=lambda name: name != LAST_RESORT)
    others = (f"- {name}: {obstacles[name]}" for name in names[1:])
    return "\n".join([obstacles[names[0]], *others])
