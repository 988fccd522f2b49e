"""Keras on torch undoes a step as the torch engine does."""

import queue

from tests.support.children import on_stacks
from tests.support.limits import limited
from tests.support.outcomes import kinds, new_guard


@on_stacks("torch")
def test_a_graph_that_a_layer_points_to_is_freed_after_a_failed_backward(stack):
    import keras
    from torch.multiprocessing.reductions import StorageWeakRef

    from tests.support.keras_jobs import Ballast, job

    kept, whole, freed_in_microbatches = (
        queue.Queue() for _ in range(3)
    )  # Lists would be rewound.

    def spy(x):
        squares = x * x
        if len(x) == 32 and x.requires_grad and x.device.type != "meta":
            kept.put(squares.sum())
            whole.put(StorageWeakRef(x.untyped_storage()))
        elif whole.queue:
            freed_in_microbatches.put(whole.queue[-1].expired())
        return squares

    def build():
        layers = [keras.layers.Dense(8), keras.layers.Lambda(spy, (8,)), Ballast("backward")]
        return keras.Sequential([keras.Input((6,)), *layers, keras.layers.Dense(3)])

    with limited(stack):
        job(build, fit={"epochs": 1})([new_guard(split_step="first")])
    assert set(freed_in_microbatches.queue) == {True}


@on_stacks("torch")
def test_microbatches_that_are_undone_leave_the_global_generators_alone(stack):
    import keras
    import numpy as np

    from tests.support.keras_jobs import job, mlp, table

    def draw(x):  # After the ballast, so an attempt that fails draws nothing.
        np.random.random(len(x))
        return x

    def next_draw(callbacks):
        job(lambda: mlp(keras.layers.Lambda(draw, (8,))), lambda: table(32))(callbacks)
        return np.random.random()

    expected, guard = next_draw([]), new_guard(split_step="first")
    with limited(stack):
        assert next_draw([guard]) == expected
    assert "split" in kinds(guard)
