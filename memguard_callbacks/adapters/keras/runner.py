"""Runs the steps of a Keras run through the ladder of remedies, or says why it can't."""

import abc
import functools
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from memguard_callbacks.adapters.keras.engine import Engine, KerasStep
from memguard_callbacks.adapters.keras.ladder import ladder
from memguard_callbacks.adapters.keras.stand_ins import StandIns
from memguard_callbacks.adapters.keras.step_kind import StepKind
from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.frameworks.keras import loaded_keras
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import announce_no_retry, oom_resource_of, unsupported
from memguard_callbacks.recovery.ladder import OomHistory, Recovery, Remedy
from memguard_callbacks.run import Run

if TYPE_CHECKING:
    import keras

INPUT_PIPELINE = (
    "memory ran out in the input pipeline, so the batch is lost and can't be retried. "
    "Shrink the shuffle, cache or prefetch buffers, or the batch size."
)

EngineT = TypeVar("EngineT", bound=Engine)


class Runner(StandIns, Generic[EngineT]):
    """Stands in for a model's step functions during one run. Each backend has its own."""

    damage = ""
    """What a failed training step that wasn't retried has done to the model."""
    harmed_by: tuple[StepKind, ...] = ("train",)
    """The steps that may leave the weights half updated or dead, if they fail unprotected."""

    def __init__(self, run: Run, model: "keras.Model", arrays: Arrays) -> None:
        super().__init__(run, model)
        self.arrays = arrays
        self.attempts = Attempts(run, self.oom_resource)
        self.attempts.limit.on_raised = lambda limit: run.sampler.host.set_host_limit(limit)
        self._recovery = Recovery(self.attempts, arrays, self._ladder)
        self._engines: dict[StepKind, EngineT] = {}
        self._phases: dict[StepKind, Phase] = {
            "train": "training",
            "test": "validation" if run.task == "fit" else "test",
            "predict": "prediction",
        }
        run.cleanup.callback(self._engines.clear)  # They hold copies, and themselves.
        self._obstacle = self.obstacle()
        if self._obstacle:
            announce_no_retry(run, self._obstacle)

    def caller_of(self, kind: StepKind, function: Function) -> Function:
        caller: Function = functools.partial(self.call, kind)
        if obstacle := self._obstacle or self.obstacle_in(kind, function):
            announce_no_retry(self._run, obstacle)
            caller = functools.partial(self.call_without_retry, self.reason_for(obstacle, kind))
        if not self._run.settings.retry_oom:
            caller = self.attempts.limited
        elif not obstacle:
            return caller
        return functools.partial(self._unprotected, caller) if kind in self.harmed_by else caller

    def _unprotected(self, caller: Function, *args: Any) -> Output:
        try:
            return caller(*args)
        except Exception as error:
            if self.oom_resource(error):
                self._run.has_torn_weights = True
            raise

    @abc.abstractmethod
    def call(self, kind: StepKind, function: Function, *args: Any) -> Output:
        """Run a step as Keras's function would, but recover from an OOM.

        Args:
            kind: Which of Keras's three steps it is.
            function: Keras's own, such as `train_function`.
            args: What Keras has passed to it.
        """

    @abc.abstractmethod
    def new_engine(self, kind: StepKind) -> EngineT:
        """Create this backend's engine.

        Args:
            kind: The kind of step that it is to run.
        """

    def call_without_retry(self, reason: str, function: Function, *args: Any) -> Output:
        return self.attempts.refusing(reason, self.attempts.limited, function, *args)

    def oom_resource(self, error: BaseException) -> str | None:
        return oom_resource_of(error)

    def obstacle(self) -> str | None:
        """Return why no step of this run can be retried, to end "can't retry a step", or None."""
        return None

    def obstacle_in(self, kind: StepKind, function: Function) -> str | None:
        """Return why one kind of step can't be retried, or None. Asked again after `compile`.

        Args:
            kind: The kind of step.
            function: The model's function for it.
        """
        if getattr(function, "__module__", "").startswith("keras."):
            return None
        return "whose function is not Keras's own (make_train_function or its kin)"

    def reason_for(self, obstacle: str, kind: StepKind) -> str:
        return f"{unsupported(obstacle)} {self.damage if kind == 'train' else ''}".rstrip()

    def engine(self, kind: StepKind) -> EngineT:
        if kind not in self._engines:
            self._engines[kind] = self.new_engine(kind)
        return self._engines[kind]

    def _ladder(self, ooms: OomHistory) -> list[Remedy[KerasStep]]:
        (kind,) = (kind for kind, phase in self._phases.items() if phase == ooms.phase)
        return ladder(self.engine(kind), ooms)

    def step(self, kind: StepKind, function: Function, batch: Batch) -> Output:
        engine = self.engine(kind)
        output = self._recovery.run(KerasStep(self._phases[kind], batch, engine, function))
        engine.steps_done += 1
        return output

    def recover(self, kind: StepKind, function: Function, batch: Batch, error: Exception) -> Output:
        """Apply the remedies to a step that the caller has run whole, and that raised `error`."""
        step = KerasStep(self._phases[kind], batch, self.engine(kind), function)
        return self._recovery.recover(step, error)

    def steps(self, kind: StepKind, function: Function, batches: list[Batch]) -> Output:
        """Run several steps one by one, with the result that Keras gives for them together."""
        outputs = [self.step(kind, function, batch) for batch in batches]
        if kind != "predict" or len(outputs) == 1:
            return outputs[-1]
        return loaded_keras().tree.map_structure(lambda *x: self.arrays.join(list(x)), *outputs)
