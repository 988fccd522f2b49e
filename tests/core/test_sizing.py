"""The search for the number of microbatches, against needs that are known."""

import itertools
import math

import numpy as np
import pytest

from memguard_callbacks.recovery import sizing
from memguard_callbacks.recovery.sizing import TriedSizes


def search(rows, excess_of, steps, tells=True, least=1):
    """For each step, the parts that it has tried. `excess_of(rows)` is their need over the room."""
    sizes, tried = TriedSizes(), []
    for _ in range(steps):
        tried.append([])
        parts, numel = (1, rows) if not sizes.should_avoid(rows) else (0, 0)
        while True:
            if not parts:
                parts, numel, _ = sizing.choose(sizes, rows, rows, least)
            tried[-1].append(parts)
            if excess_of(numel) <= 1:
                sizes.note_fitted(numel)
                break
            assert sizing.can_be_finer(rows, parts, least)
            sizes.note_failure(numel, excess_of(numel) if tells else 1)
            parts = 0
    return tried


def test_every_choice_uses_every_row_once_in_at_most_two_sizes_none_too_small():
    for rows, least in itertools.product(range(5, 70), (1, 2, 5)):
        choices = sizing.choices(rows, least)
        sizes = {sizing.largest_part(rows, n) for n in range(1, rows // least + 1)}
        assert [sizing.largest_part(rows, n) for n in choices] == sorted(sizes, reverse=True)
        for parts in choices:
            microbatches = sizing.cut(rows, parts)
            assert [row for microbatch in microbatches for row in microbatch] == list(range(rows))
            assert min(map(len, microbatches)) >= max(least, len(microbatches[0]) - 1)
            assert sizing.can_be_finer(rows, parts, least) == (parts != choices[-1])


@pytest.mark.parametrize(("fitting", "parts"), [(27, 2), (20, 3), (11.5, 5), (3.4, 16), (1, 48)])
def test_a_failure_that_shows_the_need_is_the_only_one(fitting, parts):
    assert search(48, lambda rows: rows / fitting, 9) == [[1, parts], *[[parts]] * 8]


def test_microbatches_that_leave_little_to_spare_are_tried_from_the_second_step():
    assert search(48, lambda rows: rows / 16.5, 3) == [[1, 4], [3], [3]]


@pytest.mark.parametrize("rows", [7, 48, 100, 512])
def test_failures_that_show_nothing_settle_near_the_fewest_parts(rows):
    for fitting in range(1, rows):
        tried = search(rows, lambda n, fitting=fitting: n / fitting, 8, tells=False)
        fewest = math.ceil(rows / fitting)
        assert len(tried[0]) <= 1 + math.ceil(math.log2(fewest))
        assert all(len(step) <= 2 for step in tried[1:])
        assert tried[5] == tried[6] == tried[7] == [tried[7][0]]
        assert tried[7][0] <= math.ceil(fewest * 1.1)


def test_tries_at_larger_microbatches_need_no_new_size():
    tried = search(48, lambda rows: rows / 20, 300)
    assert {parts for step in tried for parts in step} == {1, 3}


def test_an_estimate_that_is_far_too_cautious_is_corrected():
    tried = search(256, lambda rows: (rows / 52) ** 2, 20)
    assert tried[0][-1] > 20
    assert max(tried[-1]) < 2 * 5


def test_a_request_that_never_shrinks_ends_as_soon_as_halving_would():
    sizes, tried = TriedSizes(), [1]
    while sizing.can_be_finer(512, tried[-1], 1):
        sizes.note_failure(sizing.largest_part(512, tried[-1]), 1.01)
        tried.append(sizing.choose(sizes, 512, 512, 1).parts)
    assert len(tried) <= 10


def test_a_smaller_batch_is_avoided_only_if_it_is_sure_not_to_fit():
    sizes = TriedSizes()
    sizes.note_failure(1600, excess=16)
    assert sizes.should_avoid(400)
    assert not sizes.should_avoid(399)  # With a quarter of the length, attention would fit.


def test_larger_microbatches_are_tried_at_growing_intervals():
    sizes, tried_at = TriedSizes(), []
    for step in range(300):
        if not sizes.should_avoid(100):
            tried_at.append(step)
            sizes.note_failure(100)
        assert not sizes.should_avoid(99)
    assert np.diff(tried_at).tolist() == [9, 17, 33, 65, 129]
