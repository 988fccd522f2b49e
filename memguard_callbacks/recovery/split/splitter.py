"""What splitting a step asks of a framework."""

import abc
from collections.abc import Sequence
from typing import Generic, TypeVar

from memguard_callbacks.aliases import Output
from memguard_callbacks.recovery.remedy import StepT
from memguard_callbacks.recovery.split.batches import CuttableBatch
from memguard_callbacks.recovery.split.findings import Findings

Pieces = Sequence[Sequence[int]]
Saved = TypeVar("Saved")
Weights = TypeVar("Weights")
Pass = TypeVar("Pass")


class Splitter(abc.ABC, Generic[StepT, Saved, Weights, Pass]):
    """Runs given pieces with given weights. One for each phase.

    A `Pass` is what one run over all pieces has gathered.

    Attributes:
        step: The step under way; None between steps.
    """

    def __init__(self) -> None:
        self.findings = Findings()
        self.step: StepT | None = None

    @abc.abstractmethod
    def cuttable(self, step: StepT) -> CuttableBatch:
        """Raises `Refusal` where it is unclear what the rows are."""

    @abc.abstractmethod
    def find_reductions(self, batch: CuttableBatch) -> None:
        """Tell the step's sums from its means, if that is due. Called before each step."""

    @abc.abstractmethod
    def save(self) -> Saved:
        """All that running pieces can change."""

    @abc.abstractmethod
    def restore(self, saved: Saved) -> None: ...

    @abc.abstractmethod
    def weights(self, batch: CuttableBatch, pieces: Pieces, counted: Pass | None) -> Weights:
        """By the counts that a pass has found, or else by the rows."""

    @abc.abstractmethod
    def run_pieces(self, batch: CuttableBatch, pieces: Pieces, weights: Weights) -> Pass: ...

    @abc.abstractmethod
    def count(self, batch: CuttableBatch, pieces: Pieces, weights: Weights, saved: Saved) -> Pass:
        """Like `run_pieces`, only for the counts."""

    @abc.abstractmethod
    def is_weighted(self, done: Pass, used: Weights, right: Weights) -> bool:
        """Whether the weights that were used gave what the right ones would."""

    @abc.abstractmethod
    def join(self, batch: CuttableBatch, pieces: Pieces, done: Pass) -> Output:
        """The whole step's result."""

    def commit(self, done: Pass) -> None:
        """What can't be undone. If memory runs out, raise `Refusal`."""
