"""The two lines of a recovery: one as it starts, and one when the step fits."""

from collections.abc import Sequence
from typing import NamedTuple

from memguard_callbacks.causes.accounts import Account
from memguard_callbacks.events import log_errors
from memguard_callbacks.run import Run


class Applied(NamedTuple):
    """A remedy that a step has needed.

    Attributes:
        kind: That of its event.
        clause: Words that follow "it fits with".
    """

    kind: str
    clause: str
    details: dict[str, object]


class Outlook(NamedTuple):
    """What a recovery means for the rest of the run.

    Attributes:
        slowdown: The estimated time of such a step, as a multiple of a whole one's.
        fitting_rows: The rows of a batch that would need no remedy; 0 if none is known.
        account: Where a whole step's memory goes.
    """

    slowdown: float | None = None
    fitting_rows: int = 0
    account: Account | None = None


class Announcer:
    """Speaks of one phase's steps, or of the optimizer's updates. Each thing is said once a run.

    Args:
        run: Its log gets the events.
        phase: That of the steps.
        rows: Those of the step's batch, or None if they are unknown.
        resource: The memory that ran out.
        is_update: It is the optimizer's update, and no step.
    """

    def __init__(
        self, run: Run, phase: str, rows: int | None, resource: str, is_update: bool = False
    ) -> None:
        self._run = run
        self._details = {"phase": phase, "resource": resource}
        self._topic = "the optimizer's update" if is_update else f"a {phase} step"
        size = "" if not rows else " of one row" if rows == 1 else f" of {rows:,} rows"
        self._failure = f"{self._topic}{size} ran out of {resource.replace('_', ' ')}"

    def announce_start(self, compiles: bool = False) -> None:
        """Say that a recovery begins, since it can look like a hang."""
        if self._run.is_first(("recovering", self._topic)):
            wait = " Planning and compiling that can take minutes." * compiles
            with log_errors("reporting a recovery"):
                self._run.log.say(f"{self._failure}. Trying to run it in less.{wait}")

    def announce_no_remedy(self) -> None:
        """Say that freeing garbage and caches was enough."""
        if self._run.is_first(("collected", self._topic)) and self.is_news:
            self._run.log.say(f"{self._topic} fits after all, with garbage and caches freed.")

    @property
    def is_news(self) -> bool:
        """Return whether no step of this phase has been said to fit yet."""
        return not self._run.has_been(("fits", self._topic))

    def announce_fit(
        self, remedies: Sequence[Applied], outlook: Outlook, remarks: Sequence[str] = ()
    ) -> None:
        """Record an event for each remedy. A phase's first is the one line that has them all."""
        is_first = self._run.is_first(("fits", self._topic))
        figures = {"slowdown": outlook.slowdown, "fitting_rows": outlook.fitting_rows or None}
        for at, (kind, clause, details) in enumerate(remedies):
            sentences, is_loud = [f"{self._failure}; it fits with {clause}."], is_first and not at
            if is_loud:
                clauses = listed([remedy.clause for remedy in remedies])
                sentences = [f"{self._failure}; it fits with {clauses}.", *self._said_of(outlook)]
                details = details | figures
            message = " ".join([*sentences, *(() if at else remarks)])
            self._run.log.record(kind, message, quiet=not is_loud, **self._details, **details)

    def _said_of(self, outlook: Outlook) -> list[str]:
        slowdown, rows, account = outlook
        sentences = []
        if slowdown:
            times = f"{slowdown:.{int(slowdown < 3)}f} times " * (slowdown >= 1.05)
            sentences.append(f"Such steps take about {times}as long as whole ones would.")
        if account and (cause := self._run.causes.blame_growth(account)):
            sentences += [cause.sentence, cause.remedies[0]]
        if rows and not (account and account.is_filled):
            sentences.append(f"A batch of {rows:,} would fit whole.")
        return sentences


def fitting_rows(rows: int, share: float) -> int:
    """Round down to a usual batch size, given the share of a step's activations that would fit."""
    most = int(rows * max(share, 0))
    if most >= rows:  # The step has failed all the same, so the figures miss something.
        return 0
    return most - most % (1 << max(most.bit_length() - 3, 0))


def listed(items: Sequence[str], most: int = 3) -> str:
    """Join words as in "a, b and 5 more"."""
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
