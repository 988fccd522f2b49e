import math

import numpy as np
import pytest

from memguard_callbacks.retry.rollback import Risk, RollbackCopy


class Limit:
    def __init__(self, room):
        self.room = room

    def headroom(self):
        return self.room


@pytest.mark.parametrize("room", [math.inf, 0], ids=["in memory", "on disk"])
def test_a_copy_outlives_changes_to_its_source(room):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(7), np.zeros((0, 2), "float16")]
    copy = RollbackCopy.take(arrays, 100, Limit(room))
    expected = [array.copy() for array in arrays]
    for array in arrays:
        array[...] = -1
    for wanted, found in zip(expected, copy, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_no_copy_is_taken_where_none_fits():
    assert RollbackCopy.take([], 1 << 60, Limit(math.inf)) is None


def test_only_new_shapes_and_less_headroom_are_at_risk():
    limit = Limit(1 << 30)
    risk = Risk("none", limit)
    assert risk.threatens("short")
    risk.note_passed("short")
    assert not risk.threatens("short")
    assert risk.threatens("long")
    limit.room = 1 << 29
    assert risk.threatens("short")
    risk.note_passed("short")
    limit.room = 3 << 28
    assert not risk.threatens("short")
