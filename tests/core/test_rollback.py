import math
import operator
import tracemalloc

import numpy as np
import pytest

from memguard_callbacks.recovery import rollback
from memguard_callbacks.recovery.risk import Risk
from memguard_callbacks.recovery.rollback import RollbackCopy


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
    risk = Risk(limit)
    assert risk.threatens("short")
    risk.note_passed("short")
    assert not risk.threatens("short")
    assert risk.threatens("long")
    limit.room = 1 << 29
    assert risk.threatens("short")
    risk.note_passed("short")
    limit.room = 3 << 28
    assert not risk.threatens("short")


def test_a_step_vouches_for_smaller_ones_at_its_own_headroom():
    limit = Limit(1 << 30)
    risk = Risk(limit, covers=operator.ge)
    assert risk.threatens(8)
    risk.note_passed(8)
    assert [risk.threatens(size) for size in (1, 8, 9)] == [False, False, True]
    limit.room = 1 << 29
    assert risk.threatens(2)
    risk.note_passed(2)
    assert [risk.threatens(size) for size in (1, 2, 8)] == [False, False, True]
    limit.room = 1 << 30
    risk.note_failed(4)
    assert [risk.threatens(size) for size in (2, 4, 8)] == [False, True, True]


@pytest.mark.parametrize("on_device", [False, True])
def test_a_copy_leaves_host_memory_to_a_step_that_runs_there(on_device, monkeypatch):
    array = np.ones(1 << 20, "uint8")
    monkeypatch.setattr(rollback, "available", lambda: 10 * array.nbytes)
    tracemalloc.start()
    try:
        copy = RollbackCopy.take([array], array.nbytes, Limit(math.inf), on_device)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (held >= array.nbytes) == on_device
    np.testing.assert_array_equal(*copy, array)
