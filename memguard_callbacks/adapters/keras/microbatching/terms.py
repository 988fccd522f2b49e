"""The numbers in a Keras step that reduce over rows, and how each is weighted in a microbatch.

Microbatches are averaged by their rows. A term that reduces otherwise is first multiplied by a
factor, its true share over its share of the rows, so gradients and logged losses come out whole.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from memguard_callbacks.aliases import Array
from memguard_callbacks.recovery.errors import Refusal
from memguard_callbacks.recovery.microbatching.driver import Caveats
from memguard_callbacks.recovery.microbatching.weights import (
    Reading,
    Rule,
    counts_add_up,
    distance,
    find_rule,
    rules_for,
    shares,
)

# A compiled microbatch takes its factors as one vector, before the number of terms is known.
ROW_SHARE, GRADIENT_WEIGHT, _FIRST_SLOT, TERM_SLOTS = 0, 1, 2, 2048

TOLERANCE = 0.02
"""Wide enough for 16 bits. A mean and a sum differ by a factor of two."""

Readings = dict[int, Reading]
"""What one shard of a microbatch has shown of each term, by its slot."""
_ABSENT = Reading(0.0, 0.0)


class Kind(enum.Enum):
    MEAN_LOSS = "a Keras loss that declares a mean"
    SUM_LOSS = "a Keras loss that declares a sum"
    QUOTIENT = "a division of two scalars in the user's code"
    OPAQUE_LOSS = "a scalar from a loss function or add_loss"
    TRACKED = "a scalar given to a Mean metric"
    SUMMED = "a scalar given to a Sum metric"
    WRITE = "an assignment to a variable"


_DECLARED = {Kind.MEAN_LOSS: Rule.COUNTED, Kind.SUM_LOSS: Rule.SUM}


@dataclass
class Term:
    slot: int
    kind: Kind
    name: str
    rule: Rule
    explained: bool = True
    is_counter: bool = False
    has_been_nonzero: bool = False


def readings_of(exported: Mapping[int, Sequence[Array]]) -> Readings:
    """Read on the host the value and the count that each term has exported."""
    return {slot: Reading(*map(float, pair)) for slot, pair in exported.items()}


class Terms:
    """One phase's terms. Each keeps its slot from trace to trace."""

    def __init__(self) -> None:
        self._terms: dict[tuple[Kind, str, int], Term] = {}

    def get(self, kind: Kind, name: str, occurrence: int) -> Term:
        key = kind, name, occurrence
        if key not in self._terms:
            slot = _FIRST_SLOT + len(self._terms)
            if slot == TERM_SLOTS:
                raise Refusal(f"the step has over {len(self._terms)} loss terms to weigh.")
            rule = _DECLARED.get(kind, Rule.MEAN)
            self._terms[key] = Term(slot, kind, name, rule, explained=kind is not Kind.WRITE)
        return self._terms[key]

    def term_weights(
        self,
        rows: Sequence[int],
        gradient_rule: Rule,
        readings: Sequence[Readings],
        users_shares: Sequence[float] | None,
    ) -> np.ndarray:
        """Return for each microbatch a vector with a factor in each term's slot.

        Args:
            rows: How many each microbatch has.
            gradient_rule: How the gradients add up.
            readings: One for each microbatch. If there are none, counts follow the rows.
            users_shares: The microbatches' weights by the user's `loss_weight`, if there is one.
        """
        # A replica without any row still has its share of the regularisers.
        rows = rows if any(rows) else [1] * len(rows)
        by_rows = np.array(shares(Rule.MEAN, rows))
        per_row_share = np.divide(1, by_rows, out=np.zeros(len(rows)), where=by_rows > 0)
        term_weights = np.ones((len(rows), TERM_SLOTS), np.float32)
        term_weights[:, ROW_SHARE] = by_rows
        term_weights[:, GRADIENT_WEIGHT] = users_shares or shares(gradient_rule, rows)
        for term in self._terms.values():
            counts = [r.get(term.slot, _ABSENT).count for r in readings] if readings else rows
            share = np.array(shares(term.rule, rows, counts))
            if term.kind is Kind.WRITE:
                # What adds up over rows happens in each microbatch, anything else in the last.
                term_weights[:-1, term.slot] = term.rule is Rule.SUM
            elif term.kind is Kind.SUMMED:
                term_weights[:, term.slot] = share
            elif users_shares is None:
                term_weights[:, term.slot] = share * per_row_share
            elif term.kind is Kind.TRACKED and "loss" in term.name:
                term_weights[:, term.slot] = np.array(users_shares) * per_row_share
        return term_weights

    def without_writes(self, term_weights: np.ndarray) -> np.ndarray:
        """Return the same weights, for a pass that will be undone."""
        muted = term_weights.copy()
        muted[..., [term.slot for term in self._terms.values() if term.kind is Kind.WRITE]] = 0
        return muted

    def learn(self, whole: Readings, parts: list[Readings], rows: Sequence[int]) -> bool:
        """Choose each term's rule from the same rows whole and in parts. Tell if any changed."""
        before = [term.rule for term in self._terms.values()]
        for term in self._terms.values():
            if term.kind in _DECLARED or term.slot not in whole:
                continue
            total, microbatches = whole[term.slot], [part.get(term.slot, _ABSENT) for part in parts]
            if term.kind is Kind.QUOTIENT:
                additive = counts_add_up(total, microbatches, TOLERANCE)
                term.rule = Rule.COUNTED if additive else Rule.MEAN
                continue
            term.has_been_nonzero |= total.value != 0
            # A zero says nothing, so the rule found earlier goes first.
            is_metric = term.kind in (Kind.TRACKED, Kind.SUMMED)
            others = rules_for(term.name, total.value) if is_metric else (Rule.MEAN, Rule.SUM)
            rule = find_rule(total, microbatches, rows, (term.rule, *others), TOLERANCE)
            term.rule, term.explained = rule or Rule.MEAN, rule is not None
            if term.kind is Kind.WRITE and term.rule is Rule.MEAN:
                steady = all(
                    distance(total.value, microbatch.value) == 0 for microbatch in microbatches
                )
                term.explained = steady and term.is_counter
        return before != [term.rule for term in self._terms.values()]

    def has_undecided_loss(self) -> bool:
        terms = self._terms.values()
        return any(term.kind is Kind.OPAQUE_LOSS and not term.has_been_nonzero for term in terms)

    def report(self, caveats: Caveats) -> None:
        """Note the writes and metrics that no rule explains."""
        for term in self._terms.values():
            if not term.explained and term.kind is Kind.WRITE:
                caveats.changed_state.add(term.name)
            elif not term.explained and term.kind in (Kind.TRACKED, Kind.SUMMED):
                caveats.averaged_logs.add(term.name)
