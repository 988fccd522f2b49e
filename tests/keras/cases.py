"""Keras runs whose split steps must be exact, or be called approximate. Each returns a job."""

import keras
import numpy as np
from keras import layers, ops

from tests.support.keras_jobs import BACKEND, Ballast, crossentropy, job, mlp, table

# Halves fit, which saves compiling smaller microbatches.
PER_ROW = 32 << 20


def net(*middle, **options):
    return lambda: mlp(*(make() for make in middle), per_row=PER_ROW, **options)


def weighted_table():
    x, y = table()
    weights = np.random.default_rng(1).uniform(0.1, 2, len(x)).astype("float32")
    weights[16:32] = 0
    return x, y, weights


def padded_tokens():
    """Rows get shorter, and the second half of the first batch has no token at all."""
    generator = np.random.default_rng(0)
    tokens = generator.integers(1, 12, size=(64, 7)).astype("int32")
    lengths = generator.integers(1, 8, size=64)
    lengths[16:32] = 0
    tokens[np.arange(7) >= lengths[:, None]] = 0
    return tokens, np.where(tokens > 0, tokens % 2 + 1, 0).astype("int32")


def tagger(mask_zero):
    def build():
        tokens = keras.Input((7,), dtype="int32")
        x = Ballast(per_row=PER_ROW)(layers.Embedding(12, 8, mask_zero=mask_zero)(tokens))
        return keras.Model(tokens, layers.Dense(3)(x))

    return build


def sum_loss():
    optimizer = lambda: keras.optimizers.SGD(0.01)  # noqa: E731
    return job(net(), loss=crossentropy(reduction="sum"), optimizer=optimizer, evaluates=True)


def mean_with_sample_weight():
    loss = crossentropy(reduction="mean_with_sample_weight")
    return job(net(), weighted_table, evaluates=True, loss=loss, weighted_metrics=["accuracy"])


def class_weight_with_clipping_ema_and_schedule():
    def optimizer():
        rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.8)
        return keras.optimizers.SGD(rate, 0.9, global_clipnorm=0.2, use_ema=True, ema_momentum=0.5)

    return job(net(), fit={"class_weight": {0: 0.3, 1: 1.0, 2: 4.0}}, optimizer=optimizer)


def masks_and_sparse_embedding_gradients():
    optimizer = lambda: keras.optimizers.Adam(0.01)  # noqa: E731
    return job(tagger(True), padded_tokens, optimizer=optimizer, metrics=["accuracy"])


def masked_mean_by_hand():
    def masked_loss(labels, logits):
        losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        mask = ops.cast(ops.not_equal(labels, 0), losses.dtype)
        return ops.sum(losses * mask) / ops.sum(mask)

    return job(tagger(False), padded_tokens, loss=masked_loss)


def rarely_ignored():
    """None of the few rows that are probed is ignored."""
    x, y = table()
    y[1:7] = y[33:38] = -1
    return x, y


def mean_of_selected_rows():
    def loss(labels, logits):
        return ops.mean(per_row_loss(ops.maximum(labels, 0), logits)[labels >= 0])

    return job(net(), rarely_ignored, loss=loss)


def mask_hidden_in_a_product():
    def loss(labels, logits):
        mask = ops.cast(labels >= 0, "float32")
        return ops.sum(per_row_loss(ops.maximum(labels, 0), logits) * mask) * ops.sum(mask) ** -1

    return job(net(), rarely_ignored, loss=loss)


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(x**2))
        self.add_loss(0.001 * ops.sum(ops.abs(x)))
        return x


def several_losses_regularisers_frozen_and_shared_layers():
    def build():
        inputs = {"a": keras.Input((6,), name="a"), "b": keras.Input((6,), name="b")}
        shared = layers.Dense(8, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
        x = Ballast(per_row=PER_ROW)(shared(inputs["a"]) + shared(inputs["b"]))
        x = Penalty()(layers.Dense(8, trainable=False)(x))
        x = layers.BatchNormalization(trainable=False)(x)
        return keras.Model(inputs, {"kind": layers.Dense(3)(x), "size": layers.Dense(1)(x)})

    def data():
        x, y = table()
        return {"a": x, "b": x[::-1].copy()}, {"kind": y, "size": x[:, :1]}

    loss = {"kind": crossentropy(ignore_class=2), "size": keras.losses.Huber(reduction="sum")}
    return job(build, data, loss=loss, loss_weights={"kind": 1.0, "size": 0.02})


def gradient_accumulation_steps():
    optimizer = lambda: keras.optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=2)  # noqa: E731
    return job(net(fails_in="backward"), optimizer=optimizer)


def mixed_float16_with_loss_scaling():
    def build():
        keras.config.set_dtype_policy("mixed_float16")
        try:
            return mlp(per_row=PER_ROW)
        finally:
            keras.config.set_dtype_policy("float32")

    return job(build)


def rematerialised_layer():
    class Recomputed(layers.Layer):
        def call(self, x):
            return keras.remat(lambda x: ops.tanh(x * x + x))(x)

    return job(net(Recomputed))


def custom_model(loss_of):
    """A `train_step` of the user's own, with a tracker, a plain log and a step counter."""

    class Custom(keras.Model):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.tracker = keras.metrics.Mean(name="own_loss")
            self.calls = self.add_weight((), "zeros", trainable=False, name="calls")

        def account(self, loss):
            self.tracker.update_state(loss)
            self.calls.assign_add(1)
            return {"own_loss": self.tracker.result(), "last_loss": loss}

        def train_step(self, *args):
            return globals()[f"_{BACKEND}_step"](self, loss_of, *args)

    return Custom


def _tensorflow_step(model, loss_of, data):
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = loss_of(data[1], model(data[0], training=True))
    weights = model.trainable_weights
    model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    return model.account(loss)


def _torch_step(model, loss_of, data):
    import torch

    model.zero_grad()
    loss = loss_of(data[1], model(data[0], training=True))
    loss.backward()
    with torch.no_grad():
        model.optimizer.apply(
            [v.value.grad for v in model.trainable_weights], model.trainable_weights
        )
    return model.account(loss.detach())


def _jax_step(model, loss_of, state, data):
    import jax

    trainable, others, slots, metrics = state

    def forward(trainable):
        logits, changed = model.stateless_call(trainable, others, data[0], training=True)
        return loss_of(data[1], logits), changed

    (loss, others), gradients = jax.value_and_grad(forward, has_aux=True)(trainable)
    trainable, slots = model.optimizer.stateless_apply(slots, gradients, trainable)
    groups = model.non_trainable_variables, model.metrics_variables
    mapping = zip([*groups[0], *groups[1]], [*others, *metrics], strict=True)
    with keras.StatelessScope(list(mapping)) as scope:
        logs = model.account(loss)
    others, metrics = ([scope.get_current_value(v) for v in group] for group in groups)
    return logs, (trainable, others, slots, metrics)


def per_row_loss(labels, logits):
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def custom_step_with_a_mean():
    cls = custom_model(lambda y, logits: ops.mean(per_row_loss(y, logits)))
    return job(net(cls=cls, fails_in="backward"), lambda: table(40))


def custom_step_with_a_sum():
    cls = custom_model(lambda y, logits: 0.05 * ops.sum(per_row_loss(y, logits)))
    return job(net(cls=cls), lambda: table(40))


def custom_step_with_a_masked_mean():
    def loss_of(labels, logits):
        mask = ops.cast(labels >= 0, "float32")
        return ops.sum(per_row_loss(ops.maximum(labels, 0), logits) * mask) / ops.sum(mask)

    return job(net(cls=custom_model(loss_of)), rarely_ignored, {"epochs": 1})


def steps_per_execution():
    return job(net(), lambda: table(96), evaluates=True, steps_per_execution=2)


def run_eagerly():
    return job(net(fails_in="backward"), run_eagerly=True, metrics=["accuracy"])


def train_step_under_tf_function():
    import tensorflow as tf

    class Decorated(keras.Model):
        @tf.function
        def train_step(self, data):
            return super().train_step(data)

    return job(net(cls=Decorated, fails_in="backward"))


def ragged_and_sparse_inputs():
    import tensorflow as tf

    class Mixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = self.add_weight((12, 8))
            self.kernel = self.add_weight((6, 8))
            self.head = keras.Sequential([Ballast(per_row=PER_ROW), layers.Dense(3)])

        def call(self, inputs):
            words = tf.reduce_sum(tf.gather(self.table.value, inputs["words"]), axis=1)
            counts = tf.sparse.sparse_dense_matmul(inputs["counts"], self.kernel.value)
            return self.head(words + counts)

    def data():
        x, y = table()
        inputs = {
            "words": tf.RaggedTensor.from_tensor(padded_tokens()[0], padding=0),
            "counts": tf.sparse.from_dense(np.maximum(x, 0)),
        }
        return tf.data.Dataset.from_tensor_slices((inputs, y)).batch(32)

    return job(Mixed, data)


def contrastive_loss():
    def contrastive(_, z):
        return per_row_loss(ops.arange(ops.shape(z)[0]), ops.matmul(z, ops.transpose(z)))

    return job(net(lambda: layers.Dropout(0.5)), loss=contrastive)


def summed_term_that_warms_up():
    class Warming(layers.Layer):
        def build(self, shape):
            self.beta = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            self.add_loss(self.beta * ops.sum(ops.square(x)))
            return x

    class WarmUp(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.layers[3].beta.assign(0.01 * epoch)

    return lambda callbacks: job(net(Warming), fit={"epochs": 3})([WarmUp(), *callbacks])
