"""A source of batches, followed so that a later process can take it up where this one stopped.

Shuffling and augmentation draw random numbers as a pass over the data begins, and as each batch is
fetched. So a pass is begun again from the RNG state that it had, the batches that were trained on
are skipped, and those that had been fetched ahead are fetched again from the states that they had.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from memguard_callbacks.rescue.identity import digest
from memguard_callbacks.rescue.state import Generators, State
from memguard_callbacks.run import Run

T = TypeVar("T")
# Reading data only to drop it must not use up the next time limit too.
_LONGEST_SKIP_SECONDS = 1800


@dataclass(eq=False)
class Pass:
    """One pass over the data, as far as it has got.

    Attributes:
        done: The batches that have been trained on.
        rng: The RNG state as it began.
        before: The RNG state before the first batch was fetched, and before the latest ones.
        first: A digest of the first batch, by which a replay knows that it has the same order.
    """

    done: int = 0
    rng: State | None = None
    before: dict[int, State] = field(default_factory=dict)
    first: str | None = None


class Mark(NamedTuple):
    """A place in a stream: its pass, the batches trained on, and the fetches begun."""

    of: Pass | None = None
    done: int = 0
    begun: int = 0


class Stream:
    """Follows the passes over one source.

    Attributes:
        fetched: The batches of this pass that have been taken from the source.
        mark: The latest place that a save may go back to.
        expected: A saved pass, which the next one is to continue.
        on_new_order: Called if that pass turns out to have another order, and so starts over.
    """

    def __init__(self, run: Run, generators: Generators, has_own_thread: bool = False) -> None:
        """Set up a stream. With `has_own_thread`, batches are fetched while the steps run."""
        self.fetched = self._begun = 0
        self.mark = Mark()
        self.expected: Pass | None = None
        self.on_new_order: Callable[[], None] | None = None
        self.generators = generators
        self._run = run
        self._has_own_thread = has_own_thread
        self._pass: Pass | None = None

    def note_position(self, done: int) -> None:
        """Mark this moment as one to resume from, with `done` batches of the pass trained on."""
        self.mark = Mark(self._pass, done, self._begun)

    def is_past_the_mark(self) -> bool:
        """Return whether another pass has begun since the mark, as in a loader that cycles."""
        return self.mark.of not in (None, self._pass)

    def capture(self) -> Pass | None:
        """Return the pass as it was at the mark."""
        now, done, begun = self.mark
        if now is None:
            return self.expected
        before = {
            n: rng for n, rng in now.before.copy().items() if n < begun or self._has_own_thread
        }
        return replace(now, done=done, before=before)

    def forget(self) -> None:
        """End the current pass, and clear the mark."""
        self._pass, self.mark = None, Mark()

    def follow(
        self,
        begin: Callable[[], Iterator[T]],
        skip: Callable[[Iterator[T], int], int] | None = None,
        is_checked: bool = True,
    ) -> Iterator[T]:
        """Begin a pass, or continue the expected one.

        Args:
            begin: Makes the source's iterator.
            skip: Moves the iterator on by at most so many batches without reading them, and
                returns how many it has. The others are read and dropped.
            is_checked: Whether a source without `skip` that repeats its order repeats its batches.
        """
        saved, self.expected = self.expected, None
        self.fetched = self._begun = 0
        if saved is None:
            self._pass = Pass(rng=self.generators.capture(with_devices=False))
            return self._fetch(self._pass, begin(), is_checked and not skip)
        self._pass = saved = replace(saved, before=dict(saved.before))
        with self.generators.set_to(saved.rng):
            batches = begin()
        return self._continue(saved, batches, skip, is_checked and not skip)

    def report_new_order(self) -> None:
        """Start the epoch's data over, since the order that it had is lost."""
        self._run.record_once(
            "order",
            "inexact_resume",
            "seed the data's shuffling: its order is not the one that this epoch had, so the"
            " epoch's data starts over, and some rows are trained on twice.",
        )
        if self._pass:
            self._pass.done = 0
            self._pass.before.clear()
        if self.on_new_order:
            self.on_new_order()

    def _continue(
        self,
        saved: Pass,
        batches: Iterator[T],
        skip: Callable[[Iterator[T], int], int] | None,
        is_checked: bool,
    ) -> Iterator[T]:
        clock, limit = self._run.clock, self._run.settings.time_limit
        give_up = clock.monotonic() + (limit / 2 if limit else _LONGEST_SKIP_SECONDS)
        with self.generators.set_to(saved.before.get(0) or saved.rng):
            self.fetched = skip(batches, saved.done) if skip and saved.done else 0
            done = saved.done
            for batch in itertools.islice(batches, done - self.fetched):
                if not self.fetched and saved.first not in (None, digest(batch)):
                    batches = itertools.chain([batch], batches)
                    self.report_new_order()
                    break
                self.fetched += 1
                if clock.monotonic() > give_up and self.fetched < done:
                    message = f"only {self.fetched:,} of the {done:,} batches that were done are"
                    message += " skipped, since this data can be skipped only by reading it."
                    self._run.log.record("inexact_resume", message)
                    self.fetched = done
                    break
        self._begun = max([self.fetched, *(number + 1 for number in saved.before)])
        self.note_position(saved.done)
        return self._fetch(saved, batches, is_checked)

    def _fetch(self, now: Pass, batches: Iterator[T], is_checked: bool) -> Iterator[T]:
        before, generators, keeps_all = now.before, self.generators, self._run.settings.resume
        oldest = max(self.fetched, 1)
        for number in itertools.count(self.fetched):
            try:
                if number not in before:
                    self._begun = number + 1
                    if keeps_all or not number:
                        before[number] = generators.capture(with_devices=False)
                    batch = next(batches)
                elif self._has_own_thread:  # No step draws from these, so the source runs on.
                    generators.restore(before[number])
                    batch = next(batches)
                else:
                    with generators.set_to(before[number]):
                        batch = next(batches)
            except StopIteration:
                return
            if is_checked and not number:
                now.first = digest(batch)
            while oldest < self.mark.done and self.mark.of is now:
                before.pop(oldest, None)
                oldest += 1
            self.fetched = number + 1
            held = [batch]  # The step alone is to keep it alive.
            del batch
            yield held.pop()
