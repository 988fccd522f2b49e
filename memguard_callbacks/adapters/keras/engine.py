"""What a Keras backend must provide for a step to be retried. It imports no Keras."""

import abc
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.graph_engine.stages import Schedule, TracedStep
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.attempts import Attempts

if TYPE_CHECKING:
    import keras

StepKind: TypeAlias = Literal["train", "test", "predict"]
"""As in `test_step` and `test_function`. A "test" step within `fit` has the phase "validation"."""


class Engine(abc.ABC):
    """Runs and undoes one kind of step for one model. Each backend has its own.

    Args:
        model: The model whose steps it runs.
        kind: Which of Keras's three steps they are.
        attempts: Tells an OOM from other errors, and has the run and its `host_limit`.
        arrays: Measures, cuts and joins the backend's arrays.
    """

    def __init__(
        self, model: "keras.Model", kind: StepKind, attempts: Attempts, arrays: Arrays
    ) -> None:
        self.model = model
        self.kind = kind
        self.attempts = attempts
        self.arrays = arrays
        self.steps_done = 0
        self.room_before = 0.0
        """Under a host limit, before the latest attempt. An allocator may keep what that took."""
        self._limit = attempts.limit

    @property
    def is_eager(self) -> bool:
        """Return whether the step's Python runs each time, rather than once to be traced."""
        return bool(self.model.run_eagerly)

    def step_counter(self) -> Callable[[], int] | None:
        """Return the step counter for a `Rollback`, or None for a fit's non-training steps."""
        if self.kind == "train":
            return lambda: self.steps_done
        return None if self.attempts.run.task == "fit" else lambda: 0

    @abc.abstractmethod
    def attempt(self, function: Function, batch: Batch) -> Output:
        """Run the whole batch with Keras's own arithmetic, and return the step's output.

        Args:
            function: Keras's function for the step, such as `train_function`.
            batch: The step's data.
        """

    @abc.abstractmethod
    def undo_attempt(self) -> None:
        """Restore the state from before a failed attempt, or raise `Refusal`."""

    def shapes(self, batch: Batch) -> Hashable:
        """Return the shapes and dtypes of each replica's shard of a batch, as a key."""
        return signature(self.arrays.shards(batch))

    def traced(self, function: Function, batch: Batch) -> TracedStep:
        """Return the step's traced program, or raise `Obstacle` if it has none.

        Args:
            function: Keras's function for the step.
            batch: A batch of the shapes to trace for.
        """
        raise NotImplementedError

    def run_scheduled(self, traced: TracedStep, schedule: Schedule, batch: Batch) -> Output:
        """Run the batch by a plan that needs less memory. `undo_attempt` undoes a failure.

        Args:
            traced: What `traced` has returned for this batch's shapes.
            schedule: The plan, ready to call.
            batch: The step's data.
        """
        raise NotImplementedError


@dataclass(slots=True)
class KerasStep:
    """One batch's step, as `Recovery` and the remedies take it."""

    phase: Phase
    batch: Batch
    engine: Engine
    function: Function
    """Keras's own, such as `train_function`."""

    def run(self) -> Output:
        return self.engine.attempt(self.function, self.batch)

    def undo(self) -> None:
        self.engine.undo_attempt()


def signature(batch: Batch) -> Hashable:
    """Return a batch's shapes and dtypes as a key. `keras.tree` is too slow for every step."""
    if isinstance(batch, (tuple, list)):
        return tuple(map(signature, batch))
    if isinstance(batch, dict):
        return frozenset(zip(batch, map(signature, batch.values()), strict=True))
    if hasattr(batch, "shape") and hasattr(batch, "dtype"):
        return tuple(batch.shape), batch.dtype
    parts = None if batch is None else nests.children(batch)
    return None if parts is None else signature(parts)
