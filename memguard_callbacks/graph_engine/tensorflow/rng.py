"""A chunk's share of the random numbers that the whole step would have drawn.

Philox makes a few numbers from each value of a counter, so a later part starts at a later value.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from memguard_callbacks.graph_engine.program import Shape

COUNTED_DRAWS = ("StatelessRandomUniformV2", "StatelessRandomNormalV2")
"""Their inputs are a shape, a key, a counter and an algorithm."""

Draw = Callable[[Shape, tf.Tensor], tf.Tensor]
"""Takes a shape and a counter."""


def part_of_draw(
    draw: Draw, counter: tf.Tensor, per_count: int, start: tf.Tensor, row: int, shape: Shape
) -> tf.Tensor:
    """Return some consecutive rows of a random draw, without making the others.

    Args:
        counter: That of the whole draw.
        per_count: How many numbers each value of the counter gives.
        start, row: The first row, and the elements in each.
        shape: Of the part.
    """
    first = tf.cast(start, tf.int64) * row
    step = tf.stack([first // per_count, 0])
    counter = tf.bitcast(tf.bitcast(counter, tf.int64) + step, tf.uint64)
    if row % per_count == 0:
        return draw(shape, counter)
    size = math.prod(shape)
    more = draw((size + per_count,), counter)
    # XLA would compile a slice anew for each offset.
    offsets = [lambda at=at: more[at : at + size] for at in range(per_count)]
    return tf.reshape(tf.switch_case(tf.cast(first % per_count, tf.int32), offsets), shape)


@functools.cache
def numbers_per_count(name: str, dtype: tf.DType, algorithm: int, in_xla: bool) -> int | None:
    """Return how many numbers one value of the RNG's counter gives, by trying it.

    None means that this generator can't draw a chunk's numbers alone.
    """

    def draw(shape: Shape, counter: tf.Tensor) -> tf.Tensor:
        key = tf.constant([7], tf.uint64)
        function = getattr(tf.raw_ops, name)
        return function(shape=shape, key=key, counter=counter, alg=algorithm, dtype=dtype)

    @tf.function(jit_compile=in_xla, autograph=False)
    def draws(counter: tf.Tensor) -> tuple[tf.Tensor, dict[int, tf.Tensor]]:
        parts = {n: part_of_draw(draw, counter, n, 3, 8, (2, 8)) for n in (2, 4, 8)}
        return draw((6, 8), counter)[3:5], parts

    wanted, parts = draws(tf.constant([0, 5], tf.uint64))
    return next((n for n, part in parts.items() if np.array_equal(part, wanted)), None)
