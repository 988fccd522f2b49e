"""Seeded property test: however a batch is cut, its pieces give the whole gradient."""

import itertools
import random

from tests.support.children import on_stacks
from tests.support.limits import limited
from tests.support.outcomes import approximations, assert_same, new_guard


def cut_at_random(seed, most_rows=8):
    """Makes the guard cut at random places in place of evenly."""
    from memguard_callbacks.recovery import sizing

    draw = random.Random(seed)

    def cut(rows, parts):
        stops = [0]
        while stops[-1] < rows:
            stops.append(min(stops[-1] + draw.randint(1, most_rows), rows))
        return [range(*ends) for ends in itertools.pairwise(stops)]

    sizing.cut = cut


@on_stacks("lightning", "torch")
def test_any_cut_gives_the_whole_gradient(stack):
    if stack == "lightning":
        from tests.lightning import cases

        jobs = [cases.masked_mean_by_hand(), cases.several_losses_and_a_regulariser()]
    else:
        from tests.keras import cases

        jobs = [cases.masked_mean_by_hand(), cases.mean_with_sample_weight()]
    for job in jobs:
        expected = job([])
        for seed in range(2):
            cut_at_random(seed)
            guard = new_guard(split_step="first")
            with limited(stack):
                assert_same(expected, job([guard]))
            assert approximations(guard) == {"once_per_piece"}
