"""How a number computed on a whole batch follows from the same number on its microbatches."""

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from memguard_callbacks.recovery.errors import Refusal

# A model that fits its rows has a loss and gradients that are mostly rounding.
_NEGLIGIBLE = 1e-6


class Rule(enum.Enum):
    """How a number reduces over the rows of a batch."""

    MEAN = "a mean over rows, or a number that doesn't depend on them"
    SUM = "a sum over rows"
    COUNTED = "a mean over a count of its own, such as tokens or weights"


class Reading(NamedTuple):
    """A number, and the denominator behind it where that is known."""

    value: float
    count: float = math.nan  # type: ignore[assignment]


def shares(rule: Rule, rows: Sequence[float], counts: Sequence[float] = ()) -> list[float]:
    """Return weights such that the whole is the weighted sum of its microbatches.

    Args:
        rule: How the number reduces.
        rows: How many each microbatch has.
        counts: The denominator of each, for `Rule.COUNTED`.
    """
    if rule is Rule.SUM:
        return [1.0] * len(rows)
    sizes = counts if rule is Rule.COUNTED else rows
    total = math.fsum(sizes)
    if not total:  # Nothing counts in any microbatch, so each has the whole's value.
        return shares(Rule.MEAN, rows)
    return [size / total for size in sizes]


def weighted_sum(values: Iterable[Any], weights: Iterable[float]) -> Any:
    """Add up weighted values. One without weight is left out, since it is often 0/0."""
    return sum(weight * value for value, weight in zip(values, weights, strict=True) if weight)


def combine(rule: Rule, parts: Sequence[Reading], rows: Sequence[float]) -> float:
    """Return the whole batch's value of a number, from its readings on the microbatches."""
    values = [part.value for part in parts]
    if rule is not Rule.SUM and len(set(values)) == 1:
        return values[0]
    return weighted_sum(values, shares(rule, rows, [part.count for part in parts]))


def find_rule(
    whole: Reading,
    parts: Sequence[Reading],
    rows: Sequence[float],
    candidates: Iterable[Rule],
    tolerance: float,
) -> Rule | None:
    """Return the first candidate that gives the whole from the parts, or None."""
    possible = [
        rule
        for rule in candidates
        if rule is not Rule.COUNTED or counts_add_up(whole, parts, tolerance)
    ]
    for measure, rule in itertools.product((distance, gap), possible):
        if measure(whole.value, combine(rule, parts, rows)) <= tolerance:
            return rule
    return None


def rules_for(name: str, whole: float) -> tuple[Rule, ...]:
    """Return the rules worth trying for a logged number. Scores can add up by chance."""
    return (Rule.MEAN, Rule.SUM) if "loss" in name or abs(whole) > 1 else (Rule.MEAN,)


def counts_add_up(whole: Reading, parts: Sequence[Reading], tolerance: float) -> bool:
    return distance(whole.count, sum(part.count for part in parts)) <= tolerance


def distance(expected: Any, found: Any) -> float:
    """Return the relative difference of two numbers or vectors. Matching NaNs count as equal."""
    expected, found = np.asarray(expected, np.float64), np.asarray(found, np.float64)
    if expected.shape != found.shape:
        return math.inf
    differs = (expected != found) & ~(np.isnan(expected) & np.isnan(found))
    if not differs.any():
        return 0.0
    if not (np.isfinite(expected[differs]).all() and np.isfinite(found[differs]).all()):
        return math.inf
    finite = np.isfinite(expected)
    scale = max(np.linalg.norm(expected[finite]), np.linalg.norm(found[finite]))
    return float(np.linalg.norm(expected[differs] - found[differs]) / scale)


def gap(expected: Any, found: Any) -> float:
    """Return `distance`, or 0 where the absolute difference is negligible."""
    relative = distance(expected, found)
    if 0 < relative < math.inf and np.nanmax(np.abs(np.subtract(expected, found))) <= _NEGLIGIBLE:
        return 0.0
    return relative


def users_shares(loss_weight: Callable[[Any], Any], microbatches: Iterable[Any]) -> list[float]:
    """Return the microbatches' weights by the user's `loss_weight`, scaled to add up to 1."""
    weights = []
    for microbatch in microbatches:
        returned = loss_weight(microbatch)
        try:
            weight = float(returned)
        except (TypeError, ValueError, RuntimeError):
            weight = math.nan
        if not 0 <= weight < math.inf:
            raise Refusal(f"loss_weight must return a number, 0 or more. Received: {returned!r}")
        weights.append(weight)
    return shares(Rule.COUNTED, [1.0] * len(weights), weights)
