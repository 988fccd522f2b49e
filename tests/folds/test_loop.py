"""The loop itself. A reset walks the whole heap, so it is run in a child, where that is small."""

import io
import json
import subprocess
import sys

import pytest
from tqdm import tqdm

from memguard_callbacks import MemGuard
from memguard_callbacks.folds import reset
from tests.folds.training import events_of
from tests.journal.support import PlainLoop
from tests.support.children import on_stacks, stack_environment


@pytest.fixture
def guard():
    return MemGuard(log_dir=None)


def folds_begun(guard):
    return [event.details["fold"] for event in events_of(guard, "fold")]


def fold_of_a_run(guard):
    run = guard._new_run(PlainLoop(), "predict")
    run.close()
    return run.fold


@on_stacks("loop")
def test_items_come_unchanged_with_resets_only_between_them(stack):
    guard = MemGuard(log_dir=None)
    items = [object(), None, [1]]
    seen = [(item, folds_begun(guard)) for item in guard.folds(iter(items))]
    assert all(got is item for (got, _), item in zip(seen, items, strict=True))
    assert [begun for _, begun in seen] == [[], [2], [2, 3]]
    assert folds_begun(guard) == [2, 3]
    details = json.loads(json.dumps(guard.events[0].details))
    assert details["host_before"] > 0 < details["host_after"]
    assert "device_before" not in details


def test_no_items_or_one_make_no_reset(guard):
    assert [*guard.folds([]), *guard.folds("a")] == ["a"]
    assert guard.events == []


def test_length_is_the_iterables_own(guard):
    assert len(guard.folds(range(5))) == 5
    with pytest.raises(TypeError):
        len(guard.folds(iter(range(5))))


@on_stacks("loop")
def test_tqdm_around_and_inside(stack):
    guard = MemGuard(log_dir=None)
    bar = tqdm(guard.folds(range(2)), file=io.StringIO())
    assert (bar.total, list(bar)) == (2, [0, 1])
    assert list(tqdm(guard.folds(iter("a")), file=io.StringIO())) == ["a"]
    assert list(guard.folds(tqdm("ab", file=io.StringIO()))) == ["a", "b"]
    assert folds_begun(guard) == [2, 2]


@on_stacks("loop")
def test_break_and_an_exception_end_the_numbering(stack):
    guard = MemGuard(log_dir=None)
    for _ in guard.folds(range(3)):
        assert fold_of_a_run(guard) == 1
        break
    assert fold_of_a_run(guard) is None

    def fail():
        for _ in guard.folds(range(3)):
            raise KeyError("the user's")

    with pytest.raises(KeyError, match="the user's"):
        fail()
    assert fold_of_a_run(guard) is None
    assert guard.events == []


@on_stacks("loop")
def test_nested_loops_count_on_their_own(stack):
    guard = MemGuard(log_dir=None)
    numbers = []
    for _ in guard.folds("ab"):
        numbers += [fold_of_a_run(guard) for _ in guard.folds("a")]
        numbers.append(fold_of_a_run(guard))
    assert numbers == [1, 1, 1, 2]


@on_stacks("loop")
def test_new_fold_counts_from_one(stack):
    guard = MemGuard(log_dir=None)
    guard.new_fold()
    guard.new_fold()
    assert (folds_begun(guard), fold_of_a_run(guard)) == ([1, 2], 2)


def test_a_number_is_refused_at_once(guard):
    with pytest.raises(TypeError, match=r"an iterable, such as range\(5\).*Received: 5"):
        guard.folds(5)


@on_stacks("loop")
def test_a_step_that_fails_is_reported_and_the_loop_goes_on(stack):
    guard, reset.trim_heap = MemGuard(log_dir=None), lambda: 1 / 0
    assert list(guard.folds("ab")) == ["a", "b"]
    assert "failed at trimming the C heap (ZeroDivisionError" in guard.events[0].message


def test_a_reset_imports_no_framework():
    program = """
import sys
from memguard_callbacks import MemGuard
guard = MemGuard(log_dir=None)
guard.new_fold()
assert guard.events[0].details["failures"] == []
assert not {"numpy", "keras", "tensorflow", "jax", "torch", "pytorch_lightning"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], env=stack_environment("jax"), check=True)
