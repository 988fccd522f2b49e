"""Decides which steps on torch_xla get a dry run, and remembers the stages that they needed."""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NoReturn

from memguard_callbacks.aliases import Batch, Phase
from memguard_callbacks.events import log_errors
from memguard_callbacks.recovery.announcements import Announcer, Applied, Outlook
from memguard_callbacks.recovery.arrays import numel_of
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Obstacle
from memguard_callbacks.recovery.risk import Risk
from memguard_callbacks.torch_engine.arrays import ARRAYS
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.xla_engine.step import WHOLE, LazyStep
from memguard_callbacks.xla_engine.syncs import Syncs

MOST_STAGES = 16
NOT_IN_BACKWARD = (
    "on torch_xla only a backward pass can be run in stages, and this step fails outside one."
)
# By then a step has met the optimizer's state and earlier gradients.
_STEPS_UNTIL_ROUTINE = 3


@dataclass
class _History:
    """Of one phase. Fewer stages are never tried again, since each try is a compilation."""

    risk: Risk[int]
    steps: int = 0
    stages: dict[int, int] = field(default_factory=dict)
    """For each size of batch that has needed some."""
    least_beyond_stages: float = math.inf

    def stages_for(self, numel: int) -> int:
        return max((n for served, n in self.stages.items() if served <= numel), default=WHOLE)


class LazyProtection:
    """Gives a dry run, and stages if it needs them, to each step at risk in one run.

    Attributes:
        step: The protected step under way.
    """

    is_routine = False
    remedies = "Recomputing in stages"

    def __init__(self, trainer: TorchTrainer, attempts: Attempts) -> None:
        self.step: LazyStep | None = None
        self.syncs = Syncs(attempts, trainer.device)
        self._trainer, self._attempts = trainer, attempts
        self._histories = defaultdict[Phase, _History](
            lambda: _History(Risk(attempts.limit, operator.ge))
        )
        self._numel = 0
        self._trainable: int | None = None
        attempts.run.cleanup.callback(self.abandon)

    @property
    def is_active(self) -> bool:
        return self.step is not None

    def begin(
        self, phase: Phase, batch: Batch, is_wary: bool = True, is_early: bool = False
    ) -> None:
        """Do what `Protection.begin` does. A step that isn't wary gets only its dry run."""
        self.abandon()
        if is_early:
            return
        with log_errors("judging a step's risk"):
            self.syncs.watch()
            history, numel = self._histories[phase], numel_of(batch, ARRAYS)
            history.steps += 1
            if phase == "training":
                # Accumulated batches share a program. Each doubling of it gets a dry run.
                self.syncs.steps_pending += 1
                numel <<= self.syncs.steps_pending.bit_length() - 1
            may_stage = is_wary and numel < history.least_beyond_stages
            stages = history.stages_for(numel) if may_stage else WHOLE
            if stages or history.risk.threatens(numel, self.circumstances(phase, history.steps)):
                most = MOST_STAGES if may_stage else WHOLE
                self._numel, self.syncs.is_next_at_risk = numel, True
                self.step = LazyStep(self._trainer, self._attempts, phase, stages, most)
                self.step.dry_runs_forward = not stages or numel > max(history.stages)

    def begin_after_failure(self, phase: Phase, batch: Batch, error: BaseException) -> NoReturn:
        raise Obstacle(NOT_IN_BACKWARD)  # A step gets its stages as it runs, or not at all.

    def check(self) -> None:
        if self.step:
            self.step.dry_run_forward()

    def is_routine_update(self, optimizer: object) -> bool:
        return False

    def updating(
        self, optimizer: object, is_loading: bool = False
    ) -> AbstractContextManager[object]:
        """Leave an update alone: it only records operations, for the sync."""
        return nullcontext()

    def shortfall(self) -> str:
        """Return why the step under way, which has run out of memory, could not be helped."""
        if self.step and self.step.is_beyond_stages:
            return f"its backward pass doesn't fit in {self.step.stages} stages."
        return NOT_IN_BACKWARD

    def refusal_behind(self, error: BaseException) -> None:
        return None

    def finish(self, counts: bool = True) -> None:
        """End a step that has succeeded."""
        if (step := self._end_step()) is None:
            return
        history = self._histories[step.phase]
        if step.stages == WHOLE:
            history.risk.note_passed(self._numel)
            return
        # The loss and the like, so that the update's program holds nothing of this step.
        self.syncs.compute_all()
        if step.stages > 1 or not step.awaits_optimizer_state:
            history.stages[self._numel] = step.stages
        with log_errors("reporting a recovery"):
            self._announce(step)
        self._attempts.run.count_recovered(step.phase)

    def abandon(self) -> None:
        if (step := self._end_step()) and step.is_beyond_stages:
            history = self._histories[step.phase]
            history.least_beyond_stages = min(history.least_beyond_stages, self._numel)
            history.risk.note_failed(self._numel)

    def forget_model(self) -> None:
        """Look at the model anew: callbacks may add layers or unfreeze them between epochs."""
        self._trainable = None

    def circumstances(self, phase: Phase, steps: int) -> Hashable:
        """Return a value that changes whenever what has fitted may fit no longer."""
        if self._trainable is None:
            self._trainable = sum(p.requires_grad for p in self._trainer.module.parameters())
        return self._trainable, min(steps, _STEPS_UNTIL_ROUTINE if phase == "training" else 1)

    def _end_step(self) -> LazyStep | None:
        step, self.step = self.step, None
        if step:
            step.patches.close()
        return step

    def _announce(self, step: LazyStep) -> None:
        run = self._attempts.run
        resource = step.error and self._attempts.oom_resource(step.error)
        if resource and run.is_first(("recompute", step.phase)):
            how = f"in {step.stages} stages" if step.stages > 1 else "apart from the update"
            clause = f"its backward pass run {how}, and the forward pass recomputed"
            applied = Applied("recompute", clause, {"modules": [], "stages": step.stages})
            Announcer(run, step.phase, None, resource).announce_fit([applied], Outlook())
