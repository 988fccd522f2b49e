"""Decides which steps are protected, and remembers the remedies that they have needed.

A trainer's adapter uses it like this, and falls back on its ladder if an error still comes out:

    if protected := protection.begin(phase, batch):
        with protected.forward():
            loss = step(batch)
        with protected.backward():
            loss.backward()
        protection.finish()
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from memguard_callbacks.aliases import Batch, Phase
from memguard_callbacks.events import contained, note_fault
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.excess import Excess
from memguard_callbacks.recovery.failures import collector
from memguard_callbacks.recovery.loads import FailedLoads
from memguard_callbacks.torch_engine.arrays import TorchArrays
from memguard_callbacks.torch_engine.below.announcements import announce
from memguard_callbacks.torch_engine.below.interception import Interception
from memguard_callbacks.torch_engine.below.layout import Layout
from memguard_callbacks.torch_engine.below.plan import WHOLE, Knowledge, Plan
from memguard_callbacks.torch_engine.below.risk import Risk
from memguard_callbacks.torch_engine.below.step import ProtectedStep
from memguard_callbacks.torch_engine.trainer import TorchTrainer

_ARRAYS = TorchArrays(has_row_lists=True)


class _Model(NamedTuple):
    layout: Layout
    interception: Interception
    trainable: int
    steps_until_routine: int


@dataclass
class _History:
    """Of one phase."""

    risk: Risk
    loads: FailedLoads = field(default_factory=FailedLoads)
    knowledge: Knowledge = field(default_factory=Knowledge)
    plan: Plan | None = None
    steps: int = 0
    """Counted until they are routine."""
    resource: str = "device_memory"


class Protection:
    """One for each run.

    Attributes:
        step: The protected step under way.
    """

    def __init__(
        self,
        trainer: TorchTrainer,
        attempts: Attempts,
        new_layout: Callable[[nn.Module], Layout] = Layout,
        new_interception: Callable[[Layout], Interception] = Interception,
    ) -> None:
        self._new_layout, self._new_interception = new_layout, new_interception
        self.step: ProtectedStep | None = None
        self._trainer = trainer
        self._attempts = attempts
        self._histories = defaultdict[Phase, _History](lambda: _History(Risk(attempts.limit)))
        self._load = 0
        self._began_whole = True
        self._model: _Model | None = None
        self._layout: Layout | None = None
        self._shape: Hashable = None
        attempts.run.cleanup.callback(self._close)

    def begin(self, phase: Phase, batch: Batch, is_wary: bool = True) -> ProtectedStep | None:
        """A step's protection, if it is as large as one that failed or, when wary, at risk."""
        if self.step:
            self.abandon()
        try:
            history, model = self._histories[phase], self._model or self._survey()
            load = self._load = _ARRAYS.load(batch) or 1
            if history.steps < (model.steps_until_routine if phase == "training" else 1):
                history.steps += 1
            is_short = history.plan is not None and history.loads.should_avoid(load)
            is_at_risk = is_wary and history.risk.threatens(load, (model.trainable, history.steps))
            if is_short or is_at_risk:
                return self._protect(phase, history.plan if is_short else None)
        except Exception as error:
            note_fault("judging a step's risk", error)
        return None

    def begin_after_failure(
        self, phase: Phase, load: int, error: BaseException
    ) -> ProtectedStep | None:
        """For a step that has failed unprotected, and has been undone."""
        self.abandon()
        with contained("protecting a step"):
            self._load, step = load, self._protect(phase, None)
            step.error, self._began_whole = error, False
            step.plan.excess = Excess(self._attempts, error)
            step.plan.climb(has_gradients=phase == "training")
            return step
        return None

    def finish(self) -> bool:
        """The step has succeeded. Returns whether it has needed a remedy."""
        step, needed = self.step, False
        with contained("reporting a recovery"):
            if step is None:
                return False
            history = self._histories[step.phase]
            if step.error:
                history.resource = self._attempts.ran_out(step.error) or history.resource
                self._remember(history, step)
            needed = announce(self._attempts.run, step, history.resource)
            if not needed:
                history.risk.note_fitted(self._load)
        self.abandon()
        return needed

    def abandon(self) -> None:
        step, self.step = self.step, None
        if step:
            step.close()

    def forget_model(self) -> None:
        """Callbacks may add layers or unfreeze them between epochs."""
        self._model = None

    def _protect(self, phase: Phase, plan: Plan | None) -> ProtectedStep:
        collector.begin_attempt()
        layout, interception, *_ = self._survey()
        if plan is None or plan.layout is not layout:
            plan = Plan(layout, self._histories[phase].knowledge)
        self._began_whole, plan.load = plan.rung == WHOLE, self._load
        self.step = ProtectedStep(self._trainer, self._attempts, interception, plan, phase)
        return self.step

    def _remember(self, history: _History, step: ProtectedStep) -> None:
        plan, training = step.plan, step.phase == "training"
        plan.has_several_calls |= step.has_offloaded_calls
        # Offloading has served this step. A cheaper remedy may spare the next one that.
        is_late = step.has_offloaded_calls and not self._began_whole
        if (step.failed_between_calls or is_late) and not plan.rung.offloads:
            plan.climb(training)
        history.plan = plan
        excess = plan.excess.factor if plan.excess and self._began_whole else 1
        history.loads.note_failure(self._load, excess)
        history.risk.note_failed(self._load)

    def _survey(self) -> _Model:
        if self._model is None:
            module = self._trainer.module
            shape = tuple(map(id, module.modules()))
            if self._layout is None or shape != self._shape:
                self._layout, self._shape = self._new_layout(module), shape
            trainable = sum(parameter.requires_grad for parameter in module.parameters())
            interception = self._new_interception(self._layout)
            early = self._trainer.steps_until_routine()
            self._model = _Model(self._layout, interception, trainable, early)
        return self._model

    def _close(self) -> None:
        self.abandon()
        self._histories.clear()
        self._layout = None
        self.forget_model()
