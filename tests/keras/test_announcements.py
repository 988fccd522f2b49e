"""What is known not to be retried is said once, before the first step, and training goes on."""

import pytest

from tests.support.children import on_stacks
from tests.support.outcomes import assert_refuses, assert_same, message, new_guard


def assert_announces(job, words):
    guard = new_guard()
    found = job([guard])
    assert [event.kind for event in guard.events] == ["no_retry"]
    assert words in message(guard, "no_retry")
    assert "memguard/host_used_gib" in found.logs
    assert_same(job([]), found, tolerance=0)


def small_job(**options):
    from tests.support.keras_jobs import job, mlp

    return job(lambda: mlp(fails_in=None), **options)


@on_stacks("torch")
def test_a_moved_private_name_is_announced(stack):
    from keras.src.losses import loss

    del loss.apply_mask  # As if Keras had moved it.
    loss.reduce_weighted_values = lambda values, **_: values.mean()
    assert_announces(small_job(), "with this Keras and its torch backend")


@pytest.mark.exhaustive
@on_stacks("tensorflow")
def test_another_strategy_is_announced_and_refused(stack):
    import tensorflow as tf

    from tests.support.keras_jobs import job

    with tf.distribute.experimental.CentralStorageStrategy().scope():
        assert_announces(small_job(), "under CentralStorageStrategy")
        assert_refuses(job(), stack, "under CentralStorageStrategy")


@on_stacks("torch")
def test_a_step_function_of_the_users_own_is_announced(stack):
    import keras

    from tests.support.keras_jobs import job, mlp

    class Own(keras.Model):
        def make_train_function(self, force=False):
            self.train_function = lambda batches: self.train_step(batches[0])

    assert_announces(job(lambda: mlp(fails_in=None, cls=Own)), "not Keras's own")
