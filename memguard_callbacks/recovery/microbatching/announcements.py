"""Telling the user that steps run on microbatches, and how they differ from whole ones."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from memguard_callbacks.recovery import sizing
from memguard_callbacks.recovery.announcements import Announcer, Applied, Outlook
from memguard_callbacks.recovery.ladder import OomHistory
from memguard_callbacks.recovery.microbatching.batches import CuttableBatch

_NAMES_SHOWN = 8
ONCE_PER_PIECE = "once_per_piece"
_ONCE_PER_PIECE = (
    "the step's code ran once for each microbatch, so whatever it counts, keeps, writes or scores "
    "over the whole batch can be wrong"
)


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
        causes = {ONCE_PER_PIECE: _ONCE_PER_PIECE + named}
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


class MicrobatchAnnouncer:
    """Records the events of one phase's split steps. Each thing is said once."""

    def __init__(self, ooms: OomHistory) -> None:
        self._ooms = ooms
        self._run = ooms.attempts.run
        self._most_parts = 0
        self._told_causes: set[str] = set()

    def announce(self, batch: CuttableBatch, parts: int, caveats: Caveats) -> None:
        """Tell of a step that has fitted in so many microbatches, if anything about it is new."""
        run, phase = self._run, self._ooms.phase
        if parts > self._most_parts:
            self._announce_fit(batch, parts, caveats)
            self._most_parts = parts
        if causes := {k: v for k, v in caveats.causes().items() if k not in self._told_causes}:
            self._told_causes.update(causes)
            run.log.record(
                "approximate",
                f"a split {phase} step may differ from the whole one: "
                f"{'; '.join(causes.values())}.",
                quiet=list(causes) == [ONCE_PER_PIECE] and run.settings.split_step == "first",
                phase=phase,
                causes=list(causes),
                layers=sorted(caveats.batch_norms),
            )

    def _announce_fit(self, batch: CuttableBatch, parts: int, caveats: Caveats) -> None:
        ooms, phase = self._ooms, self._ooms.phase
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
