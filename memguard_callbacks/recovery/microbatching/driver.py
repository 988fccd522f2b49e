"""The remedy behind `split_step`: a step runs once for each microbatch, and updates once."""

import abc
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from memguard_callbacks.aliases import Output
from memguard_callbacks.events import contained
from memguard_callbacks.interrupts import interrupts_deferred
from memguard_callbacks.recovery import sizing
from memguard_callbacks.recovery.errors import Obstacle, SplitStepNotAllowed, collector, release
from memguard_callbacks.recovery.ladder import LAST_RESORT, Remedy, Shortage, StepT
from memguard_callbacks.recovery.malloc import tighten_heap_for_pieces
from memguard_callbacks.recovery.microbatching.announcements import Findings, MicrobatchAnnouncer
from memguard_callbacks.recovery.microbatching.batches import CuttableBatch
from memguard_callbacks.recovery.sizing import Excess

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


class SplitStep(Remedy[StepT]):
    name = LAST_RESORT

    def __init__(self, shortage: Shortage, splitter: Splitter[StepT, Any, Any, Any]) -> None:
        super().__init__(shortage)
        self._splitter = splitter
        self._attempts = shortage.attempts
        self._run = shortage.attempts.run
        self._announcer = MicrobatchAnnouncer(shortage)
        self._counts_vary = False
        self._excess: Excess | None = None
        """Of pieces whose memory had to be freed before their error came out."""

    def may_serve(self, step: StepT) -> bool:
        try:
            batch = self._cuttable(step)
        except Obstacle:
            return False
        return sizing.can_be_finer(batch.rows, 1, self._least_allowed(batch))

    def run(self, step: StepT, load: int) -> Output:
        batch, self._splitter.step = self._cuttable(step), step
        try:
            return self._run_sized(batch, load)
        finally:
            self._splitter.step = None

    def _cuttable(self, step: StepT) -> CuttableBatch:
        if self._run.settings.split_step == "never":
            raise SplitStepNotAllowed
        return self._splitter.cuttable(step)

    def _run_sized(self, batch: CuttableBatch, load: int) -> Output:
        loads, parts = self.shortage.loads, 1
        self._require_finer(batch, parts)
        self._splitter.find_reductions(batch)
        while True:
            self._require_finer(batch, parts)
            choice = sizing.choose(loads, load, batch.rows, self._least_rows(batch))
            parts, self._excess = choice.parts, None
            pieces = sizing.cut(batch.rows, parts)
            output, error = self._attempts.attempt(self._run_cut, batch, pieces)
            if error is None:
                loads.note_fitted(choice.load)
                with contained("reporting a split"):
                    self._announcer.announce(batch, parts, self._splitter.findings)
                return output
            excess = self._excess or Excess(self._attempts, error)
            if not choice.is_a_try:
                collector.make_next_full()
            tighten_heap_for_pieces()
            release(error)
            self.shortage.note_failure(choice.load, error, excess)

    def _run_cut(self, batch: CuttableBatch, pieces: list[range]) -> Output:
        """If this runs out of memory, all state is as it was."""
        splitter = self._splitter
        saved = splitter.save()
        try:
            done = self._run_weighted(batch, pieces, saved)
            output = splitter.join(batch, pieces, done)
        except BaseException as error:
            with interrupts_deferred():
                if self._attempts.ran_out(error):
                    self._excess, done = Excess(self._attempts, error), None
                    release(error)
                splitter.restore(saved)
            raise
        del saved  # It may pin buffers that the update wants to reuse.
        splitter.commit(done)
        return output

    def _run_weighted(self, batch: CuttableBatch, pieces: list[range], saved: object) -> object:
        """Counts are known only after a forward pass. Most follow the rows, so try that first."""
        splitter = self._splitter
        by_rows = splitter.weights(batch, pieces, None)
        if self._counts_vary:
            done = splitter.count(batch, pieces, by_rows, saved)
        else:
            done = splitter.run_pieces(batch, pieces, by_rows)
        right = splitter.weights(batch, pieces, done)
        if not self._counts_vary and splitter.is_weighted(done, by_rows, right):
            return done
        self._counts_vary = True
        del done
        splitter.restore(saved)
        return splitter.run_pieces(batch, pieces, right)

    def _least_allowed(self, batch: CuttableBatch) -> int:
        return sizing.largest_piece(self._run.settings.min_batch_size, batch.replicas)

    def _least_rows(self, batch: CuttableBatch) -> int:
        needs_two = self._splitter.findings.batch_norms and batch.stride == 1
        return max(self._least_allowed(batch), 2 if needs_two else 1)

    def _require_finer(self, batch: CuttableBatch, parts: int) -> None:
        least = self._least_rows(batch)
        if sizing.can_be_finer(batch.rows, parts, least):
            return
        rows = sizing.largest_piece(batch.rows, parts)
        each = f" on each of the {batch.replicas} replicas" * (batch.replicas > 1)
        size = "a single row" if rows == 1 else f"{rows} rows"
        reason = f"it ran out even with {size}{each}"
        if (earlier := self._run.earlier_steps(self.shortage.phase)) > 1:
            reason = f"{earlier:,} earlier steps ran, but this one ran out even with {size}{each}"
        if rows == 1:
            raise Obstacle(f"{reason}.")
        if least > self._least_allowed(batch):
            raise Obstacle(f"{reason}, and BatchNorm needs two in a microbatch.")
        setting = f"min_batch_size={self._run.settings.min_batch_size}"
        raise Obstacle(f"{reason}, and {setting} allows no fewer. Lower it.")
