"""A clean start for each fold of a cross-validation."""

from collections.abc import Iterable
from typing import Any, TypeVar

from memguard_callbacks.events import EventLog
from memguard_callbacks.run import Run

T = TypeVar("T")


class Folds:
    """One for each guard."""

    def __init__(self, log: EventLog) -> None:
        self._log = log

    def attach(self, run: Run, subject: Any) -> None:
        """`subject` is the run's Keras model or Lightning trainer."""

    def over(self, iterable: Iterable[T]) -> Iterable[T]:
        raise NotImplementedError

    def reset(self) -> None:
        raise NotImplementedError
