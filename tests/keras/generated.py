"""From a seed: a network in float64, its data and its step, as people write them."""

import functools
import random

import keras
import numpy as np
from keras import layers, ops
from keras.src.backend.common import dtypes

from tests.support.keras_jobs import BACKEND

ROWS, LENGTH, WIDTH = 12, 48, 6


class Mixing(layers.Layer):
    """Mixes the rows in many ways, and knows their number."""

    def call(self, x):
        rows, summary = ops.shape(x)[0], ops.mean(x, 1)
        mixed = ops.softmax(ops.matmul(summary, ops.transpose(summary))) @ summary
        mixed += ops.roll(summary, 1, 0) - ops.max(summary, 0) + ops.cumsum(summary, 0) / 9
        self.add_loss(1e-4 * ops.sum(ops.square(x)))
        ramp = ops.cast(ops.arange(rows), x.dtype) / ops.cast(rows, x.dtype)
        return x + (mixed * ramp[:, None])[:, None]

    def compute_output_shape(self, shape):
        return shape


class Counting(layers.Layer):
    """Reads a variable before and after it changes it."""

    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        x = x * ops.cos(self.calls + 0)
        self.calls.assign_add(0.1)
        return ops.tanh(x + self.calls)


def _dense(activation=None, width=WIDTH):
    return layers.Dense(width, activation)


def _twice(layer, h):
    return layer(ops.tanh(layer(h)))


BLOCKS = {
    "dense": lambda h: h + _dense()(_dense("gelu", 4 * WIDTH)(h)),
    "batch norm": lambda h: layers.ReLU()(layers.BatchNormalization()(_dense()(h))),
    "layer norm": lambda h: layers.PReLU(shared_axes=[1])(layers.LayerNormalization()(h)),
    "convolution": lambda h: layers.Conv1D(WIDTH, 3, padding="same", activation="silu")(h),
    "attention": lambda h: h + layers.MultiHeadAttention(3, 2, dropout=0.2)(h, h),
    "dropout": lambda h: _dense()(layers.Dropout(0.3)(_dense("tanh", 15)(h))),
    "noise": lambda h: layers.GaussianNoise(0.3)(h) * h,
    "recurrence": lambda h: layers.GRU(WIDTH, return_sequences=True, recurrent_dropout=0.2)(h),
    "shared": lambda h: _twice(_dense(), h),
    "gate": lambda h: h * _dense("sigmoid")(layers.GlobalAveragePooling1D(keepdims=True)(h)),
    "mixing": lambda h: Mixing()(h),
    "counting": lambda h: Counting()(h),
}


def dice(y, found):
    found = ops.sigmoid(found)
    return 1 - 2 * ops.sum(y * found) / (ops.sum(y + found) + 1)


class TwoPasses(keras.Model):
    """Its second pass sees the weights and statistics that the first has updated."""

    def train_step(self, *arguments):
        if BACKEND == "jax":
            return super().train_step(super().train_step(*arguments)[1], arguments[1])
        super().train_step(*arguments)
        return super().train_step(*arguments)


class Case:
    """A compiled model. Each `run` starts from the same state, and so nothing is traced again."""

    def __init__(self, seed, blocks=None, jit=None):
        dtypes.BIT64_TO_BIT32_DTYPE.clear()  # Or Keras would compute in 32 bits here and there.
        keras.config.set_floatx("float64")
        keras.config.set_dtype_policy("float64")
        keras.utils.set_random_seed(seed)
        draw, names = random.Random(seed), list(BLOCKS)
        # Any four seeds in a row use every block.
        blocks = blocks or [*names[seed % 4 :: 4], draw.choice(names)]
        draw.shuffle(blocks)
        h = tokens = keras.Input((None,), dtype="int32")
        h = layers.Embedding(20, WIDTH, mask_zero=draw.random() < 0.5)(h)
        for name in blocks:
            h = BLOCKS[name](h)
        pooled = layers.GlobalAveragePooling1D()(h)
        outputs = [layers.Dense(3, name="kind")(pooled), layers.Dense(1, name="score")(pooled)]
        self.model = (TwoPasses if seed % 4 == 3 else keras.Model)(tokens, outputs)
        options = draw.choice(
            [{"use_ema": True}, {"gradient_accumulation_steps": 2}, {"global_clipnorm": 0.1}, {}]
        )
        jit = BACKEND == "jax" or (seed % 4 == 1 if jit is None else jit)
        self.model.compile(
            keras.optimizers.SGD(0.05, 0.9, weight_decay=0.01, **options),
            [keras.losses.SparseCategoricalCrossentropy(True), draw.choice([dice, "mse"])],
            metrics=[["accuracy"], []],
            jit_compile=jit,
        )
        self.description = f"{blocks}, {options}, jit={jit}"
        self._batches = [_batch(seed, ROWS, LENGTH), _batch(seed + 1, ROWS, LENGTH)]
        if BACKEND == "tensorflow" and not jit:  # Keras then leaves the graph's sizes open.
            self._batches.append(_batch(seed + 2, ROWS - 1, LENGTH - 5))
        self._fit([])
        self._start = [ops.convert_to_numpy(variable) for variable in self._variables()]

    def run(self, callbacks):
        """Return all the variables, and the logs."""
        for variable, value in zip(self._variables(), self._start, strict=True):
            variable.assign(value)
        vars(self.model.train_function).pop("_memguard_traced", None)
        logs = {k: v for k, v in self._fit(callbacks).items() if not k.startswith("memguard/")}
        return [*map(ops.convert_to_numpy, self._variables()), *logs.values()]

    def _variables(self):
        return [*self.model.variables, *self.model.optimizer.variables]

    def _fit(self, callbacks):
        data = iter(self._batches) if BACKEND == "jax" else _dataset(self._batches)
        options = {"steps_per_epoch": len(self._batches), "shuffle": False, "verbose": 0}
        return self.model.fit(
            (x for x in data) if BACKEND == "jax" else data, callbacks=callbacks, **options
        ).history


def _batch(seed, rows, length):
    draw = np.random.default_rng(seed)
    tokens = draw.integers(1, 20, (rows, length), "int32")
    tokens[np.arange(length) >= draw.integers(2, length, (rows, 1))] = 0
    weights = draw.uniform(0, 2, rows)
    return tokens, (tokens[:, 0] % 3, 1.0 * (tokens[:, :1] > 15)), (weights, weights)


def _dataset(batches):
    import tensorflow as tf

    def with_open_sizes(array):
        sizes = [None, *(n if n == 1 else None for n in array.shape[1:])]
        return tf.compat.v1.placeholder_with_default(array, sizes)

    # Not `from_generator`: destroying one of its iterators can block for half a minute.
    joined = functools.reduce(
        tf.data.Dataset.concatenate, map(tf.data.Dataset.from_tensors, batches)
    )
    return joined.map(lambda *batch: tf.nest.map_structure(with_open_sizes, batch))
