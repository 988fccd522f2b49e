"""All that the guard asks of a trainer between its steps. Each adapter implements it once."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple, Protocol, TypeAlias

Task: TypeAlias = Literal["fit", "evaluate", "predict"]


class FitLength(NamedTuple):
    """How long a fit is meant to be, counted as `Run.step` and `Run.epoch` count."""

    epoch_steps: float = math.inf
    epochs: float = math.inf
    steps: float = math.inf


class Place(NamedTuple):
    rank: int
    world_size: int


class TrainerView(Protocol):
    """A run's view of its trainer. The defaults suit a single process.

    Attributes:
        name: For people, such as "Keras on jax".
        framework: For the journal, such as "keras".
        backend: "tensorflow", "jax" or "torch".
        model: What is trained.
        first_epoch_number: What the trainer's progress bar calls the first epoch.
        place: This process's, in a job of several.
    """

    name: str
    framework: str
    backend: str
    model: object
    first_epoch_number: int
    place: Place | None = None

    def platform(self) -> str | None:
        """Return where the model trains: "cpu", "tpu" or another name. None if unknown yet."""

    def tpu_resolver(self) -> object | None:
        """Return the resolver of the TensorFlow TPU which the model trains on."""
        return None

    def parts(self) -> Iterable[object]:
        """Return the callbacks and the data, in which a leak is looked for besides the model."""
        return ()

    def planned_length(self, steps_done: int) -> FitLength:
        """Return how long the fit is meant to be. This may be called on any thread.

        Args:
            steps_done: The run's training steps so far, as `Run.step` counts them.
        """

    def steps_done_in_epoch(self) -> float:
        return 0

    def validation_steps(self) -> float:
        """Return the steps in one validation; 0 if the fit has none, or if unknown."""
        return 0

    def obstacle_to_stopping(self) -> str | None:
        """Return why this fit can never be saved and stopped, or None if it can."""
        return None

    def is_training(self) -> bool:
        """Return whether the coming step is a training step rather than a validation step."""
        return True
