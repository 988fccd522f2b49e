"""The run of a torch loop that the user writes, for both `protect` and `loop`."""

import weakref
from collections.abc import Callable
from typing import Protocol

from memguard_callbacks.adapters.loop.trainer import LoopTrainer
from memguard_callbacks.adapters.torch_shared.obstacles import obstacle_in
from memguard_callbacks.adapters.torch_shared.runner import StepRunner
from memguard_callbacks.causes import Scene
from memguard_callbacks.causes.activities import in_data_or_checkpoint
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.run import Run

# Nothing says when the user adds a layer, and walking the model on every step is too slow.
_STEPS_BETWEEN_SURVEYS = 500
_FROZEN_FOLLOWED = 32


class View(Protocol):
    """A trainer's view that is told whether the coming step trains."""

    trains: bool


class LoopRun:
    """A run with its step runner. The caller starts `run`, and closes it.

    Args:
        give_way: See `StepRunner`.

    Attributes:
        obstacle: Why its steps get no remedy, if they don't.
        retries: Whether they do.
    """

    def __init__(
        self,
        run: Run,
        view: View,
        trainer: LoopTrainer,
        give_way: Callable[[], None] | None = None,
    ) -> None:
        self.run, self.view, self.trainer = run, view, trainer
        run.causes.scene = Scene(in_data_or_checkpoint)
        self.runner = StepRunner(Attempts(run), trainer, give_way)
        self.obstacle = obstacle_in(trainer.module)
        self.retries = run.settings.retry_oom and not self.obstacle
        self._survey()

    def begin_step(self, trains: bool) -> None:
        """Count a step, and survey the model again periodically or if layers were unfrozen."""
        run, self.view.trains = self.run, trains
        if run.all_steps % _STEPS_BETWEEN_SURVEYS == 0 or (self._frozen and self._has_thawed()):
            self._survey()
        run.begin_step(counted=trains or run.task != "fit")

    def end_epoch(self) -> dict[str, float]:
        """Mark an epoch in the journal, and return its memory values."""
        self._survey()
        logs = self.run.end_epoch().logs()
        self.run.epoch += 1
        return logs

    def _survey(self) -> None:
        self.runner.forget_model()
        frozen = [p for p in self.trainer.module.parameters() if not p.requires_grad]
        stride = -(len(frozen) // _FROZEN_FOLLOWED + 1)  # The last are usually unfrozen first.
        self._frozen = list(map(weakref.ref, frozen[::stride]))

    def _has_thawed(self) -> bool:
        for reference in self._frozen if self.view.trains else ():
            if (parameter := reference()) is None or parameter.requires_grad:
                return True
        return False
