"""Small tf-keras models. Importing this skips the test where tf-keras isn't installed."""

import numpy as np
import pytest
import tensorflow as tf

tf_keras = pytest.importorskip("tf_keras")
X = np.linspace(-1, 1, 8 * 256, dtype="float32").reshape(8, 256)


def build(optimizer="sgd", *extra, eager=False):
    """Its weights take 256 KiB."""
    model = tf_keras.Sequential([tf_keras.Input((256,)), *extra, tf_keras.layers.Dense(256)])
    model.compile(optimizer, "mse", run_eagerly=eager)
    return model


def ballast(per_row):
    """The identity, at a price in memory that is never touched."""

    def costly(x):
        empty = tf.raw_ops.Empty(shape=[tf.shape(x)[0], per_row // 4], dtype=tf.float32)
        with tf.control_dependencies([empty]):
            return tf.identity(x)

    return tf_keras.layers.Lambda(costly)


def fit(model, *callbacks, **options):
    options = {"batch_size": 4, "verbose": 0, **options}
    return model.fit(X, X, callbacks=list(callbacks), **options).history
