"""Standing in for a model's step functions, in Keras 3 and tf-keras. It imports neither."""

import abc
from typing import TYPE_CHECKING, Any, NamedTuple

from memguard_callbacks.adapters.keras.step_kind import StepKind
from memguard_callbacks.aliases import Output
from memguard_callbacks.patching import Function
from memguard_callbacks.run import Run

if TYPE_CHECKING:
    import keras


class _Swap(NamedTuple):
    name: str
    function: Function
    stand_in: Function


class StandIns(abc.ABC):
    """Replaces a model's step functions for one run, one call at a time.

    A stand-in removes itself when called, so none outlives an error.
    """

    def __init__(self, run: Run, model: "keras.Model") -> None:
        self.model = model
        self._run = run
        self._swaps: dict[StepKind, _Swap] = {}
        self._armed: _Swap | None = None
        self._error_ends_run = True
        run.cleanup.callback(self._swaps.clear)  # They and this object hold each other.
        run.cleanup.callback(self.disarm)

    def arm(self, kind: StepKind, ends_run: bool = True) -> None:
        """Replace the model's step function of this `kind` for its next call only.

        Args:
            ends_run: False in a callback's own call, whose error the callback may catch.
        """
        self._error_ends_run = ends_run
        if self._armed:
            self.disarm()
        attributes, swap = self.model.__dict__, self._swaps.get(kind)
        # A callback may compile the model again.
        if swap is None or attributes.get(swap.name) is not swap.function:
            if (function := attributes.get(name := f"{kind}_function")) is None:
                return
            swap = self._swaps[kind] = _Swap(name, function, self._stand_in(kind, function))
        self._armed, attributes[swap.name] = swap, swap.stand_in

    def disarm(self) -> None:
        if self._armed:
            (name, function, stand_in), self._armed = self._armed, None
            if (attributes := self.model.__dict__).get(name) is stand_in:
                attributes[name] = function

    @abc.abstractmethod
    def caller_of(self, kind: StepKind, function: Function) -> Function:
        """Return what to call as `caller(function, *args)` in place of `function(*args)`.

        Args:
            kind: The kind of step.
            function: The model's function for it.
        """

    def ends_epoch(self, error: BaseException) -> bool:
        """Return whether Keras takes an error as the end of the data, like `StopIteration`.

        Args:
            error: What the step function raised.
        """
        return False

    def check_finished_steps(self) -> None:  # noqa: B027
        """Raise the error of a step that failed in the background."""

    def close_run_after(self, error: BaseException) -> None:
        """Close the run after a step's error, for which Keras has no hook."""
        if not isinstance(error, StopIteration) and not self.ends_epoch(error):
            self._run.close(error)

    def _stand_in(self, kind: StepKind, function: Function) -> Function:
        caller = self.caller_of(kind, function)

        def stand_in(*args: Any) -> Output:
            self.disarm()
            try:
                return caller(function, *args)
            except BaseException as error:
                if self._error_ends_run:
                    self.close_run_after(error)
                raise

        return stand_in
