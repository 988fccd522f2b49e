"""Several CPU devices in one process, and Keras jobs that are spread over them."""

import contextlib

import keras
import numpy as np

from tests.support.keras_jobs import BACKEND


def make_devices(count):
    """Call before the backend first runs anything."""
    if BACKEND == "jax":
        import jax

        jax.config.update("jax_num_cpu_devices", count)
    else:
        import tensorflow as tf

        cpus = [tf.config.LogicalDeviceConfiguration()] * count
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)


def data_parallel(count):
    """`MirroredStrategy` or `DataParallel` over that many new devices."""
    make_devices(count)
    if BACKEND == "jax":
        return keras.distribution.DataParallel()
    import tensorflow as tf

    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(count)])


def under(strategy, job, fits_in_scope=True):
    """The job with its model built and compiled under the strategy, and its replicas checked."""

    def run(callbacks):
        with contextlib.ExitStack() as scope:
            scope.enter_context(strategy.scope())
            outcome = job(callbacks) if fits_in_scope else job(callbacks, compiled=scope.close)
        model = outcome.subject
        for variable in (*model.trainable_variables, *model.optimizer.variables):
            for first, *others in _replicas_of(variable.value):
                for other in others:
                    np.testing.assert_array_equal(other, first, err_msg=variable.path)
        return outcome

    return run


def _replicas_of(value):
    if BACKEND != "jax":
        return [[copy.numpy() for copy in getattr(value, "values", [value])]]
    by_part = {}
    for shard in value.addressable_shards:
        by_part.setdefault(str(shard.index), []).append(np.asarray(shard.data))
    return by_part.values()
