"""The remedy behind `split_step`: a step runs once for each microbatch, and updates once."""

import abc
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from memguard_callbacks.aliases import Output
from memguard_callbacks.events import contained
from memguard_callbacks.interrupts import interrupts_deferred
from memguard_callbacks.recovery import sizing
from memguard_callbacks.recovery.errors import Obstacle, SplitStepNotAllowed, collector, release
from memguard_callbacks.recovery.ladder import LAST_RESORT, OomHistory, Remedy, StepT
from memguard_callbacks.recovery.malloc import tighten_heap_for_parts
from memguard_callbacks.recovery.microbatching.announcements import Caveats, MicrobatchAnnouncer
from memguard_callbacks.recovery.microbatching.batches import CuttableBatch
from memguard_callbacks.recovery.sizing import Excess

Microbatches = Sequence[Sequence[int]]
Saved = TypeVar("Saved")
Weights = TypeVar("Weights")
Pass = TypeVar("Pass")


class Microbatcher(abc.ABC, Generic[StepT, Saved, Weights, Pass]):
    """Runs one phase's steps on given microbatches, with given weights. Each framework has one.

    A `Pass` is what one run over all microbatches has gathered.

    Attributes:
        caveats: How its steps differ from whole ones, as far as it has seen.
        step: The step under way; None between steps.
    """

    def __init__(self) -> None:
        self.caveats = Caveats()
        self.step: StepT | None = None

    @abc.abstractmethod
    def cuttable(self, step: StepT) -> CuttableBatch:
        """Return a step's batch, ready to be cut, or raise `Obstacle` if its rows are unclear."""

    @abc.abstractmethod
    def find_reductions(self, batch: CuttableBatch) -> None:
        """Tell the step's sums from its means, if that is due. Called before each step."""

    @abc.abstractmethod
    def save(self) -> Saved:
        """Snapshot all that running microbatches can change."""

    @abc.abstractmethod
    def restore(self, saved: Saved) -> None:
        """Put back a snapshot that `save` has taken."""

    @abc.abstractmethod
    def weights(
        self, batch: CuttableBatch, microbatches: Microbatches, counted: Pass | None
    ) -> Weights:
        """Return the microbatches' weights in the whole step.

        Args:
            batch: The whole batch.
            microbatches: The row numbers of each.
            counted: A pass that has found the true denominators. Without one, go by the rows.
        """

    @abc.abstractmethod
    def run_microbatches(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: Weights
    ) -> Pass:
        """Run the step on each microbatch and add up the weighted gradients, with no update."""

    @abc.abstractmethod
    def count(
        self, batch: CuttableBatch, microbatches: Microbatches, weights: Weights, saved: Saved
    ) -> Pass:
        """Run the step on each microbatch, only to find its denominators.

        Args:
            batch: The whole batch.
            microbatches: The row numbers of each.
            weights: Those by the rows.
            saved: The state from before the pass, which may be restored between microbatches.
        """

    @abc.abstractmethod
    def is_weighted(self, done: Pass, used: Weights, right: Weights) -> bool:
        """Return whether the weights that a pass has used gave what the right ones would."""

    @abc.abstractmethod
    def join(self, batch: CuttableBatch, microbatches: Microbatches, done: Pass) -> Output:
        """Return the whole step's output, given the pass over its microbatches."""

    def commit(self, done: Pass) -> None:
        """Do what can't be undone, such as the update. If memory runs out, raise `Refusal`."""


class SplitStep(Remedy[StepT]):
    """The remedy that runs a step on microbatches, and finds how many it takes.

    Args:
        ooms: What is known of the phase's failures.
        microbatcher: Runs the microbatches in the step's framework.
    """

    name = LAST_RESORT

    def __init__(self, ooms: OomHistory, microbatcher: Microbatcher[StepT, Any, Any, Any]) -> None:
        super().__init__(ooms)
        self._microbatcher = microbatcher
        self._attempts = ooms.attempts
        self._run = ooms.attempts.run
        self._announcer = MicrobatchAnnouncer(ooms)
        self._counts_vary = False
        self._excess: Excess | None = None
        """Of microbatches whose memory had to be freed before their error came out."""

    def may_serve(self, step: StepT) -> bool:
        try:
            batch = self._cuttable(step)
        except Obstacle:
            return False
        return sizing.can_be_finer(batch.rows, 1, self._least_allowed(batch))

    def run(self, step: StepT, load: int) -> Output:
        batch, self._microbatcher.step = self._cuttable(step), step
        try:
            return self._run_sized(batch, load)
        finally:
            self._microbatcher.step = None

    def _cuttable(self, step: StepT) -> CuttableBatch:
        if self._run.settings.split_step == "never":
            raise SplitStepNotAllowed
        return self._microbatcher.cuttable(step)

    def _run_sized(self, batch: CuttableBatch, load: int) -> Output:
        loads, parts = self.ooms.loads, 1
        self._require_finer(batch, parts)
        self._microbatcher.find_reductions(batch)
        while True:
            self._require_finer(batch, parts)
            choice = sizing.choose(loads, load, batch.rows, self._least_rows(batch))
            parts, self._excess = choice.parts, None
            microbatches = sizing.cut(batch.rows, parts)
            output, error = self._attempts.attempt(self._run_cut, batch, microbatches)
            if error is None:
                loads.note_fitted(choice.load)
                with contained("reporting a split"):
                    self._announcer.announce(batch, parts, self._microbatcher.caveats)
                return output
            excess = self._excess or Excess(self._attempts, error)
            if not choice.is_a_try:
                collector.make_next_full()
            tighten_heap_for_parts()
            release(error)
            self.ooms.note_failure(choice.load, error, excess)

    def _run_cut(self, batch: CuttableBatch, microbatches: list[range]) -> Output:
        """Run the step on these microbatches. If memory runs out, all state is as it was."""
        microbatcher = self._microbatcher
        saved = microbatcher.save()
        try:
            done = self._run_weighted(batch, microbatches, saved)
            output = microbatcher.join(batch, microbatches, done)
        except BaseException as error:
            with interrupts_deferred():
                if self._attempts.oom_resource(error):
                    self._excess, done = Excess(self._attempts, error), None
                    release(error)
                microbatcher.restore(saved)
            raise
        del saved  # It may pin buffers that the update wants to reuse.
        microbatcher.commit(done)
        return output

    def _run_weighted(
        self, batch: CuttableBatch, microbatches: list[range], saved: object
    ) -> object:
        """Make a pass with the right weights, trying first those by the rows.

        The true denominators are known only after a forward pass, but most follow the rows.
        """
        microbatcher = self._microbatcher
        by_rows = microbatcher.weights(batch, microbatches, None)
        if self._counts_vary:
            done = microbatcher.count(batch, microbatches, by_rows, saved)
        else:
            done = microbatcher.run_microbatches(batch, microbatches, by_rows)
        right = microbatcher.weights(batch, microbatches, done)
        if not self._counts_vary and microbatcher.is_weighted(done, by_rows, right):
            return done
        self._counts_vary = True
        del done
        microbatcher.restore(saved)
        return microbatcher.run_microbatches(batch, microbatches, right)

    def _least_allowed(self, batch: CuttableBatch) -> int:
        return sizing.largest_part(self._run.settings.min_batch_size, batch.replicas)

    def _least_rows(self, batch: CuttableBatch) -> int:
        needs_two = self._microbatcher.caveats.batch_norms and batch.stride == 1
        return max(self._least_allowed(batch), 2 if needs_two else 1)

    def _require_finer(self, batch: CuttableBatch, parts: int) -> None:
        least = self._least_rows(batch)
        if sizing.can_be_finer(batch.rows, parts, least):
            return
        rows = sizing.largest_part(batch.rows, parts)
        each = f" on each of the {batch.replicas} replicas" * (batch.replicas > 1)
        size = "a single row" if rows == 1 else f"{rows} rows"
        reason = f"it ran out even with {size}{each}"
        if (earlier := self._run.earlier_steps(self.ooms.phase)) > 1:
            reason = f"{earlier:,} earlier steps ran, but this one ran out even with {size}{each}"
        if rows == 1:
            raise Obstacle(f"{reason}.")
        if least > self._least_allowed(batch):
            raise Obstacle(f"{reason}, and BatchNorm needs two in a microbatch.")
        setting = f"min_batch_size={self._run.settings.min_batch_size}"
        raise Obstacle(f"{reason}, and {setting} allows no fewer. Lower it.")
