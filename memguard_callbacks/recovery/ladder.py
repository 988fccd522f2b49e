"""Running a step whole, or else with the first remedy that makes it fit."""

import abc
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.events import contained
from memguard_callbacks.interrupts import interrupts_kept
from memguard_callbacks.recovery.announcements import Announcer
from memguard_callbacks.recovery.arrays import Arrays, load_of
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Obstacle, Refusal, SplitStepNotAllowed, collector
from memguard_callbacks.recovery.sizing import Excess, FailedLoads

LAST_RESORT = "Splitting the step"
"""The name of the remedy whose obstacle a refusal gives first."""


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


Ladder = Callable[[Shortage], Sequence[Remedy[StepT]]]
"""Makes a phase's remedies, in the order in which they are tried."""


@dataclass
class _Rungs(Generic[StepT]):
    shortage: Shortage
    remedies: Sequence[Remedy[StepT]]
    least_loads: dict[int, int] = field(default_factory=dict)
    """For each remedy that has served, by position, the smallest load that needed it."""

    def first_for(self, load: int) -> int:
        return max((at for at, least in self.least_loads.items() if least <= load), default=0)


class Recovery(Generic[StepT]):
    """One for each run."""

    def __init__(self, attempts: Attempts, arrays: Arrays, ladder: Ladder[StepT]) -> None:
        self._attempts = attempts
        self._arrays = arrays
        self._ladder = ladder
        self._phases: dict[Phase, _Rungs[StepT]] = {}
        attempts.run.cleanup.callback(self._phases.clear)

    def run(self, step: StepT) -> Output:
        if self.foresees_failure(step):
            return self.recover(step)
        output, error = self._attempts.attempt(step.run)
        return output if error is None else self.recover(step, error)

    def foresees_failure(self, step: StepT) -> bool:
        """Whether to go straight to `recover`. Ask once before each step."""
        if not self._phases:
            return False
        collector.begin_attempt()
        rungs = self._phases.get(step.phase)
        if rungs is None or not rungs.shortage.loads.has_failures:
            return False
        with contained("planning a step"):  # One that no remedy serves may still fit whole.
            if rungs.shortage.loads.should_avoid(load := load_of(step.batch, self._arrays)):
                remedies = rungs.remedies[rungs.first_for(load) :]
                outer = itertools.takewhile(lambda r: not r.works_within_step, remedies)
                return any(remedy.may_serve(step) for remedy in outer)
        return False

    @interrupts_kept()
    def recover(self, step: StepT, error: BaseException | None = None) -> Output:
        """Run with remedies a step that has failed with `error`, or that is foreseen to."""
        if error is not None:
            self._note_failure(step, error)
        load, rungs = load_of(step.batch, self._arrays), self._phases[step.phase]
        obstacles, could_split = {}, False
        for at in range(rungs.first_for(load), len(rungs.remedies)):
            remedy = rungs.remedies[at]
            try:
                output = remedy.run(step, load)
            except SplitStepNotAllowed:
                could_split = True
            except Refusal as refusal:
                obstacles[remedy.name] = str(refusal)
                if not isinstance(refusal, Obstacle):
                    break
            else:
                rungs.least_loads[at] = min(load, rungs.least_loads.get(at, load))
                self._attempts.run.count_recovered(step.phase)
                return output
        self._attempts.refuse(error or rungs.shortage.error, _listed(obstacles), could_split)

    def _note_failure(self, step: StepT, error: BaseException) -> None:
        excess = Excess(self._attempts, error)
        self._attempts.undo(error, step.undo)
        if (phase := step.phase) not in self._phases:
            shortage = Shortage(phase, self._attempts, error)
            self._phases[phase] = _Rungs(shortage, self._ladder(shortage))
            with contained("reporting a recovery"):
                run, rows = self._attempts.run, nests.rows_in(step.batch)
                Announcer(run, phase, rows, shortage.resource).announce_start(
                    run.backend != "torch"
                )
        rungs = self._phases[phase]
        rungs.shortage.note_failure(load_of(step.batch, self._arrays), error, excess)
        rungs.least_loads.clear()  # A cheaper remedy may do by now.


def _listed(obstacles: dict[str, str]) -> str:
    """Join the last resort's reason and then the others'."""
    names = sorted(obstacles, key=lambda name: name != LAST_RESORT)
    others = (f"- {name}: {obstacles[name]}" for name in names[1:])
    return "\n".join([obstacles[names[0]], *others])
