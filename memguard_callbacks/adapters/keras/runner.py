"""Stands in for a model's step functions, and runs their steps through the ladder of remedies.

It serves Keras 3 and tf-keras, and imports neither.
"""

import abc
import functools
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from memguard_callbacks.adapters.keras.engine import Engine, KerasStep, StepKind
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


class _Swap(NamedTuple):
    name: str
    function: Function
    stand_in: Function


class Runner(abc.ABC, Generic[EngineT]):
    """Replaces a model's step functions during one run. Each backend has its own.

    A stand-in serves one call and removes itself, so none outlives an error.

    Args:
        run: The fit, evaluation or prediction.
        model: Its model.
        arrays: Measures, cuts and joins the backend's arrays.
    """

    damage = ""
    """What a failed training step that wasn't retried has done to the model."""
    harmed_by: tuple[StepKind, ...] = ("train",)
    """The steps that may leave the weights half updated or dead, if they fail unprotected."""

    def __init__(self, run: Run, model: "keras.Model", arrays: Arrays) -> None:
        self.model, self.arrays, self._run = model, arrays, run
        self._swaps: dict[StepKind, _Swap] = {}
        self._installed: _Swap | None = None
        self._error_ends_run = True
        run.cleanup.callback(self._swaps.clear)  # They and this object hold each other.
        run.cleanup.callback(self.uninstall)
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

    # What each backend provides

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

    @abc.abstractmethod
    def remedies(self, ooms: OomHistory, engine: EngineT) -> list[Remedy[KerasStep]]:
        """Create the remedies for one phase: the exact one, and then `SplitStep` if it can serve.

        Args:
            ooms: What is known of the phase's failures.
            engine: The one that runs the phase's steps.
        """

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

    def oom_resource(self, error: BaseException) -> str | None:
        """Name the memory that ran out, if the error is a refused allocation."""
        return oom_resource_of(error)

    def ends_epoch(self, error: BaseException) -> bool:
        """Return whether Keras takes a step function's error as the end of the data."""
        return isinstance(error, StopIteration)

    def check_finished_steps(self) -> None:
        """Raise the error of a step that failed in the background."""

    # Standing in

    def install(self, kind: StepKind, ends_run: bool = True) -> None:
        """Replace one of the model's step functions, for its next call only.

        Args:
            kind: Which of the three to replace.
            ends_run: False in a callback's own call, whose error the callback may catch.
        """
        self._error_ends_run = ends_run
        if self._installed:
            self.uninstall()
        attributes, swap = self.model.__dict__, self._swaps.get(kind)
        # A callback may compile the model again.
        if swap is None or attributes.get(swap.name) is not swap.function:
            if (function := attributes.get(name := f"{kind}_function")) is None:
                return
            swap = self._swaps[kind] = _Swap(name, function, self._stand_in(kind, function))
        self._installed, attributes[swap.name] = swap, swap.stand_in

    def uninstall(self) -> None:
        if self._installed:
            (name, function, stand_in), self._installed = self._installed, None
            if (attributes := self.model.__dict__).get(name) is stand_in:
                attributes[name] = function

    def _stand_in(self, kind: StepKind, function: Function) -> Function:
        caller = self.caller_of(kind, function)

        def stand_in(*args: Any) -> Output:
            self.uninstall()
            try:
                return caller(function, *args)
            except BaseException as error:
                if self._error_ends_run and not self.ends_epoch(error):
                    self._run.close(error)  # Keras has no hook for it.
                raise

        # A save after a callback's error looks through it for the step's graphs.
        return functools.update_wrapper(stand_in, function, assigned=(), updated=())

    def caller_of(self, kind: StepKind, function: Function) -> Function:
        """Return what to call as `caller(function, *args)` in place of `function(*args)`."""
        obstacle = self._obstacle or self.obstacle_in(kind, function)
        caller: Function
        if not self._run.settings.retry_oom:
            caller = self.attempts.limited
        elif obstacle:
            announce_no_retry(self._run, obstacle)
            reason = f"{unsupported(obstacle)} {self.damage * (kind == 'train')}".rstrip()
            caller = functools.partial(self.call_without_retry, reason)
        else:
            return functools.partial(self.call, kind)
        return functools.partial(self._unprotected, caller) if kind in self.harmed_by else caller

    def call_without_retry(self, reason: str, function: Function, *args: Any) -> Output:
        """Run a step as it is. If it runs out of memory, its error gets the reason."""
        return self.attempts.refusing(reason, self.attempts.limited, function, *args)

    def _unprotected(self, caller: Function, *args: Any) -> Output:
        try:
            return caller(*args)
        except Exception as error:
            if self.oom_resource(error):
                self._run.has_torn_weights = True
            raise

    # Running steps

    def engine(self, kind: StepKind) -> EngineT:
        if kind not in self._engines:
            self._engines[kind] = self.new_engine(kind)
        return self._engines[kind]

    def _ladder(self, ooms: OomHistory) -> list[Remedy[KerasStep]]:
        (kind,) = (kind for kind, phase in self._phases.items() if phase == ooms.phase)
        remedies = self.remedies(ooms, self.engine(kind))
        return remedies[::-1] if self._run.settings.split_step == "first" else remedies

    def step(self, kind: StepKind, function: Function, batch: Batch) -> Output:
        """Run one batch's step whole, or with remedies if that fails or is foreseen to."""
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
