"""A `Job` in Keras, on whichever backend is loaded."""

import math
import sys

import keras
import numpy as np
from keras import layers, ops

from tests.support.keras_jobs import Ballast


class Network(keras.Model):
    def __init__(self, job):
        super().__init__()
        self.ups = [layers.Dense(job.hidden, "relu") for _ in range(job.blocks)]
        self.downs = [layers.Dense(job.width, kernel_initializer="zeros") for _ in self.ups]
        self.ballast = Ballast(per_row=job.ballast) if job.ballast else None
        self.head = layers.Dense(1)

    def build(self, shape):
        for up, down in zip(self.ups, self.downs, strict=True):
            up.build((None, shape[-1]))
            down.build((None, up.units))
        self.head.build((None, shape[-1]))

    def call(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            x = x + down(up(x))
        y = self.head(x)
        return (
            ops.reshape(self.ballast(ops.reshape(y, (-1, 1))), ops.shape(y)) if self.ballast else y
        )


class _BeforeStep(keras.callbacks.Callback):
    def __init__(self, hook):
        super().__init__()
        self._hook = hook

    def on_train_begin(self, logs=None):
        self.list = sys._getframe(1).f_locals["self"]

    def on_train_batch_begin(self, batch, logs=None):
        self._hook()


class _Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self._batches = batches

    def __len__(self):
        return len(self._batches)

    def __getitem__(self, index):
        return tuple(map(np.array, self._batches[index]))


class Training:
    def __init__(self, job, device):
        keras.utils.set_random_seed(0)
        self._job = job
        self.model = Network(job)
        self.model.build((None, job.width))
        optimizer = keras.optimizers.Adam if job.adam else keras.optimizers.SGD
        self.model.compile(
            optimizer(
                1e-4, gradient_accumulation_steps=job.accumulate if job.accumulate > 1 else None
            ),
            "mse",
            steps_per_execution=job.steps_per_execution,
            jit_compile=job.jit or "auto",
        )
        self._data = _data(job)

    def fit(self, callbacks, before_step):
        self._before_step = _BeforeStep(before_step)
        callbacks = [self._before_step, *callbacks]
        self.model.fit(
            **self._data, epochs=self._job.epochs, shuffle=False, verbose=0, callbacks=callbacks
        )

    def callbacks_owner(self):
        return self._before_step.list

    def empty_callback(self):
        return keras.callbacks.Callback()

    def guards_seams(self):
        """During a fit: the attributes through which the guard meets a step."""
        names = "on_train_batch_begin", "on_train_batch_end"
        return [(self._before_step.list, name) for name in names]

    def gradient_bytes(self):
        return _bytes(self.model.trainable_variables)

    def state_bytes(self):
        """What is held between steps."""
        has_gradients = keras.backend.backend() == "torch"
        state = _bytes([*self.model.variables, *self.model.optimizer.variables])
        return state + has_gradients * self.gradient_bytes()


def _bytes(variables):
    return 4 * sum(math.prod(variable.shape) for variable in variables)


def _data(job):
    if not job.lengths:
        x, y = job.arrays(job.steps * job.rows)
        return {"x": x, "y": y, "batch_size": job.rows}
    batches = job.batches()
    if keras.backend.backend() != "tensorflow":
        return {"x": _Batches(batches)}
    import tensorflow as tf

    # Keras would take the shapes of the first two batches for those of all.
    specs = tuple(tf.TensorSpec((None, None, size)) for size in (job.width, 1))
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(batches)))
    # Freeing an iterator waits out its tuner's sleep, which other arms' turns stretch to seconds.
    options = tf.data.Options()
    options.autotune.enabled = False
    return {"x": dataset.with_options(options)}
