"""Seeded property tests of cutting and joining."""

import collections
import dataclasses
import random
import types

import numpy as np
import pytest

from memguard_callbacks import MemGuard, nests
from memguard_callbacks.recovery import sizing
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.errors import Refusal
from memguard_callbacks.recovery.microbatching.batches import CuttableBatch, join

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frozen:
    left: object
    right: object


class WithRowLists(Arrays):
    has_row_lists = True


def batch_of(data, expected_rows=()):
    return CuttableBatch(data, WithRowLists(), MemGuard().settings, expected_rows)


def random_nest(draw, rows, depth):
    if depth == 0:
        return draw.choice(
            [
                lambda: np.arange(rows * 3).reshape(rows, 3) + draw.random(),
                lambda: np.arange(rows),
                lambda: [f"name {row}" for row in range(rows)],
                lambda: [{"boxes": np.full((row % 2 + 20, 4), row)} for row in range(rows)],
                lambda: [[row] * (row + 20) for row in range(rows)],
                lambda: draw.choice([None, 0.5, "constant", np.float32(2)]),
            ]
        )()
    left, right = (random_nest(draw, rows, draw.randrange(depth)) for _ in range(2))
    return draw.choice(
        [
            lambda: (left, right),
            lambda: [left, right],
            lambda: {"left": left, "right": right},
            lambda: collections.UserDict(left=left, right=right),
            lambda: types.SimpleNamespace(left=left, right=right),
            lambda: Pair(left, right),
            lambda: Frozen(left, right),
        ]
    )()


def described(node):
    if (items := nests.children(node)) is None:
        return np.asarray(node).tolist()
    return type(node), {key: described(item) for key, item in items.items()}


@pytest.mark.parametrize("seed", range(2))
def test_cut_then_join_is_the_identity(seed):
    draw = random.Random(seed)
    for _ in range(100):
        rows = draw.randrange(9, 19)
        data = {"x": np.zeros((rows, 2)), "rest": random_nest(draw, rows, depth=3)}
        batch, microbatches = batch_of(data), sizing.cut(rows, draw.randrange(2, 4))
        assert batch.rows == rows
        parts, sizes = (
            [batch.take(microbatch) for microbatch in microbatches],
            [len(microbatch) for microbatch in microbatches],
        )
        assert [batch_of(part).rows for part in parts] == sizes
        joined = join(parts, sizes, WithRowLists(), lambda path, values: values[0])
        assert described(joined) == described(data)


IMAGES = [np.zeros((3, 5, 5)) for _ in range(4)]


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        ([np.zeros((2, 3)), np.zeros((2, 3))], 2),
        (([np.zeros((6, 1))] * 2, [np.zeros((6, 1))] * 2), 6),
        ((IMAGES, [0, 1, 2, 1]), 4),
        ((tuple(IMAGES), tuple({"boxes": np.zeros((n, 4))} for n in (1, 0, 2, 5))), 4),
        (["a", "b", "c"], 3),
        ([np.zeros(n) for n in (4, 1, 7)], 3),
        ({"x": np.zeros((5, 2)), "image_size": (224, 224)}, 5),
    ],
)
def test_rows_are_found(data, rows):
    assert batch_of(data).rows == rows


class Graph:
    def __init__(self):
        self.nodes = np.zeros((8, 2))


@pytest.mark.parametrize(
    ("data", "expected_rows"),
    [
        ((np.zeros((9, 4)), np.zeros((2, 30), int), np.zeros(3)), 3),
        ((np.zeros((7, 4)), np.zeros((9, 4))), None),
        ((np.zeros((7, 4)), np.zeros((7, 4))), 4),
        ((Graph(), np.zeros(8)), None),
        (3.5, None),
    ],
)
def test_ambiguous_batches_are_refused(data, expected_rows):
    with pytest.raises(Refusal, match="take_rows"):
        batch_of(data, [expected_rows] if expected_rows else [])


def test_a_short_last_batch_as_wide_as_the_batch_size_is_not_time_major():
    assert batch_of(np.zeros((20, 32)), expected_rows=[32, 20]).rows == 20
