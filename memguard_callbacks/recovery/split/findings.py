"""The ways in which a step run in pieces differs from the whole one, in words for the user."""

from collections.abc import Iterable
from dataclasses import dataclass, field

_NAMES_SHOWN = 8
ONCE_PER_PIECE = "once_per_piece"
_ONCE_PER_PIECE = (
    "the step's code ran once for each piece, so whatever it counts, keeps, writes or scores over "
    "the whole batch can be wrong"
)


@dataclass
class Findings:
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
        """Why the step is approximate, by cause."""
        named = f" ({_listed(self.users_code)})" if self.users_code else ""
        causes = {ONCE_PER_PIECE: _ONCE_PER_PIECE + named}
        causes |= {cause: cause for cause in sorted(self.other_causes)}
        if self.batch_norms:
            causes["batch_norm"] = (
                f"BatchNorm ({_listed(self.batch_norms)}) normalises each piece on its own and "
                "updates its statistics once a piece; freeze it or use GroupNorm to avoid this"
            )
        if self.changed_state:
            causes["state"] = (
                f"the step itself changes {_listed(self.changed_state)}, "
                "which pieces can't do as the whole batch would"
            )
        if self.unchecked:
            causes["unchecked"] = (
                "not even two rows could be run together to tell a sum from a mean, "
                "so the loss is taken to be a mean over its rows"
            )
        return causes

    def remarks(self) -> list[str]:
        remarks = []
        if self.draws_random_numbers:
            remarks.append("Dropout and other random draws differ from the whole batch's.")
        if self.averaged_logs:
            remarks.append(f"Averaged over the pieces: {_listed(self.averaged_logs)}.")
        return remarks


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _NAMES_SHOWN
    return ", ".join(ordered[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
