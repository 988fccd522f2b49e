"""The remedy behind `split_step`: a step runs once for each microbatch, and updates once."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from memguard_callbacks.aliases import Output
from memguard_callbacks.events import log_errors
from memguard_callbacks.interrupts import interrupts_deferred
from memguard_callbacks.recovery import sizing
from memguard_callbacks.recovery.announcements import Announcer, Applied, Outlook
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import (
    Obstacle,
    Refusal,
    SplitStepNotAllowed,
    collector,
    release,
)
from memguard_callbacks.recovery.ladder import LAST_RESORT, OomHistory, Remedy, StepT
from memguard_callbacks.recovery.malloc import tighten_heap_for_parts
from memguard_callbacks.recovery.microbatching.batches import CuttableBatch, FailsOnFewRows
from memguard_callbacks.recovery.sizing import Excess

Microbatches = Sequence[Sequence[int]]
Parts = tuple[int, int]
"""The rows in each of a probe's two parts."""
Saved = TypeVar("Saved")
Weights = TypeVar("Weights")
Pass = TypeVar("Pass")

_NAMES_SHOWN = 8
_ALWAYS = "once_per_piece"
"""The cause that each split step has."""


@dataclass
class Caveats:
    """The ways in which a step run on microbatches differs from the whole one."""

    users_code: list[str] = field(default_factory=list)
    """The parts of the step that the user has written, where the trainer can tell."""
    # These change the result, and get an `approximate` event.
    batch_norms: set[str] = field(default_factory=set)
    changed_state: set[str] = field(default_factory=set)
    unchecked: bool = False
    other_causes: set[str] = field(default_factory=set)
    # These are only mentioned.
    draws_random_numbers: bool = False
    averaged_logs: set[str] = field(default_factory=set)

    def causes(self) -> dict[str, str]:
        """Return, by cause, a sentence for the `approximate` event."""
        named = f" ({_listed(self.users_code)})" if self.users_code else ""
        causes = {
            _ALWAYS: "the step's code ran once for each microbatch, so whatever it counts, keeps, "
            f"writes or scores over the whole batch can be wrong{named}"
        }
        causes |= {cause: cause for cause in sorted(self.other_causes)}
        if self.batch_norms:
            causes["batch_norm"] = (
                f"BatchNorm ({_listed(self.batch_norms)}) normalises each microbatch on its own "
                "and updates its statistics each time; freeze it or use GroupNorm to avoid this"
            )
        if self.changed_state:
            causes["state"] = (
                f"the step itself changes {_listed(self.changed_state)}, "
                "which microbatches can't do as the whole batch would"
            )
        if self.unchecked:
            causes["unchecked"] = (
                "not even two rows could be run together to tell a sum from a mean, "
                "so the loss is taken to be a mean over its rows"
            )
        return causes

    def remarks(self) -> list[str]:
        """Return the sentences on lesser differences, for the `split` event."""
        remarks = []
        if self.draws_random_numbers:
            remarks.append("Dropout and other random draws differ from the whole batch's.")
        if self.averaged_logs:
            remarks.append(f"Averaged over the microbatches: {_listed(self.averaged_logs)}.")
        return remarks


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _NAMES_SHOWN
    return ", ".join(ordered[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


class Microbatcher(abc.ABC, Generic[StepT, Saved, Weights, Pass]):
    """Runs one phase's steps on given microbatches, with given weights. Each framework has one.

    A `Pass` is what one run over all microbatches has gathered.

    Attributes:
        caveats: How its steps differ from whole ones, as far as it has seen.
        step: The step under way; None between steps.
        has_probed: Some probe has fitted.
    """

    def __init__(self, attempts: Attempts) -> None:
        self.attempts, self.settings = attempts, attempts.run.settings
        self.caveats = Caveats()
        self.step: StepT | None = None
        self.has_probed = False
        self._too_large: set[tuple[Parts, bool]] = set()

    @abc.abstractmethod
    def cuttable(self, step: StepT) -> CuttableBatch:
        """Return a step's batch, ready to be cut, or raise `Obstacle` if its rows are unclear."""

    @abc.abstractmethod
    def find_reductions(self, batch: CuttableBatch) -> None:
        """Tell the step's sums from its means with `probe`, if that is due before this step."""

    @abc.abstractmethod
    def compare(self, batch: CuttableBatch, sizes: Parts, gradients: bool) -> None:
        """Run some rows together and in two parts, each under `probing`, and learn the reductions.

        Args:
            batch: The whole batch.
            sizes: How many rows each part is to have.
            gradients: False if they must be left out to save memory.
        """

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

    def probe(self, batch: CuttableBatch, sizes: Sequence[Parts]) -> None:
        """Call `compare` with the first of some sizes that fits, and leave all state as it was.

        Code declares neither sums nor means: `(losses / len(x)).sum()` is a mean. Nothing here
        judges whether the step may be split, which is the user's choice.

        Raises:
            Obstacle: The step can't run on some of its rows.
        """
        assert self.step
        trains = self.step.phase == "training"
        # The whole batch has just failed. Without gradients, it may still fit.
        tries = [(parts, trains) for parts in sizes if sum(parts) < batch.rows]
        tries += [(parts, False) for parts in sizes if trains and sum(parts) <= batch.rows]
        for parts, gradients in (each for each in tries if each not in self._too_large):
            try:
                _, error = self.attempts.attempt(self.compare, batch, parts, gradients)
            except FailsOnFewRows as failure:
                if self.has_probed:  # Not the cut, then. The microbatches will raise it.
                    return
                if gradients == trains and min(parts) >= self.least_rows(batch):
                    raise
                release(failure)
                continue
            if error is None:
                self.has_probed = True
                return
            self._too_large.add((parts, gradients))
            release(error)
        self.caveats.unchecked |= not self.has_probed

    @contextmanager
    def probing(self) -> Iterator[Saved]:
        """Undo all that the block does. An error of the step's own becomes `FailsOnFewRows`."""
        saved = self.save()
        try:
            yield saved
        except Exception as error:
            if isinstance(error, Refusal) or self.attempts.oom_resource(error):
                raise
            raise FailsOnFewRows(error) from None
        finally:
            self.restore(saved)

    def least_rows(self, batch: CuttableBatch) -> int:
        """Return the fewest rows that `min_batch_size` allows a microbatch on each replica."""
        return sizing.largest_part(self.settings.min_batch_size, batch.replicas)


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
        self._most_parts = 0
        self._told_causes: set[str] = set()
        self._counts_vary = False
        self._excess: Excess | None = None
        """Of microbatches whose memory had to be freed before their error came out."""

    def takes_over(self, step: StepT) -> bool:
        try:
            batch = self._cuttable(step)
        except Obstacle:
            return False
        return sizing.can_be_finer(batch.rows, 1, self._microbatcher.least_rows(batch))

    def run(self, step: StepT, numel: int) -> Output:
        batch, self._microbatcher.step = self._cuttable(step), step
        try:
            return self._run_sized(batch, numel)
        finally:
            self._microbatcher.step = None

    def _cuttable(self, step: StepT) -> CuttableBatch:
        if self._run.settings.split_step == "never":
            raise SplitStepNotAllowed
        return self._microbatcher.cuttable(step)

    def _run_sized(self, batch: CuttableBatch, numel: int) -> Output:
        sizes, parts = self.ooms.sizes, 1
        self._require_finer(batch, parts)
        self._microbatcher.find_reductions(batch)
        while True:
            self._require_finer(batch, parts)
            choice = sizing.choose(sizes, numel, batch.rows, self._least_rows(batch))
            parts, self._excess = choice.parts, None
            microbatches = sizing.cut(batch.rows, parts)
            output, error = self._attempts.attempt(self._run_cut, batch, microbatches)
            if error is None:
                sizes.note_fitted(choice.numel)
                with log_errors("reporting a split"):
                    self._announce(batch, parts, self._microbatcher.caveats)
                return output
            excess = self._excess or Excess(self._attempts, error)
            if not choice.is_a_try:
                collector.make_next_full()
            tighten_heap_for_parts()
            release(error)
            self.ooms.note_failure(choice.numel, error, excess)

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

    def _least_rows(self, batch: CuttableBatch) -> int:
        needs_two = self._microbatcher.caveats.batch_norms and batch.stride == 1
        return max(self._microbatcher.least_rows(batch), 2 if needs_two else 1)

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
        if least > self._microbatcher.least_rows(batch):
            raise Obstacle(f"{reason}, and BatchNorm needs two in a microbatch.")
        setting = f"min_batch_size={self._run.settings.min_batch_size}"
        raise Obstacle(f"{reason}, and {setting} allows no fewer. Lower it.")

    def _announce(self, batch: CuttableBatch, parts: int, caveats: Caveats) -> None:
        """Tell of a step that has fitted in so many microbatches, if anything about it is new."""
        run, phase = self._run, self.ooms.phase
        if parts > self._most_parts:
            self._announce_fit(batch, parts, caveats)
            self._most_parts = parts
        if causes := {k: v for k, v in caveats.causes().items() if k not in self._told_causes}:
            self._told_causes.update(causes)
            run.log.record(
                "approximate",
                f"a split {phase} step may differ from the whole one: "
                f"{'; '.join(causes.values())}.",
                quiet=list(causes) == [_ALWAYS] and run.settings.split_step == "first",
                phase=phase,
                causes=list(causes),
                layers=sorted(caveats.batch_norms),
            )

    def _announce_fit(self, batch: CuttableBatch, parts: int, caveats: Caveats) -> None:
        ooms, phase = self.ooms, self.ooms.phase
        rows = sum(batch.shard_rows(range(batch.rows)))
        each = sum(batch.shard_rows(range(sizing.largest_part(batch.rows, parts))))
        shared = f" over {batch.replicas} replicas" if batch.replicas > 1 else ""
        what = "one update" if phase == "training" else "one result"
        details = {"scope": "step", "rows": rows, "piece_rows": each, "replicas": batch.replicas}
        announcer = Announcer(self._run, phase, rows, ooms.resource)
        account = None
        if announcer.is_news:
            account = self._run.causes.account_for_recovery(phase, ooms.error, False)
        announcer.announce_fit(
            [Applied("split", f"{parts} microbatches of {each}{shared}, and {what}", {**details})],
            Outlook(None, each, account),
            [f"Such a step takes about as long as {parts} of that size.", *caveats.remarks()],
        )
