"""Steps as people write them, around networks whose activations are real. Each returns a job."""

import keras
import numpy as np
from keras import layers, ops
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from tests.support.keras_jobs import BACKEND, job, table
from tests.support.limits import MIB

# torch needs no room to compile, so its runs can be smaller and quicker.
SIZE = 7 if BACKEND == "torch" else 20
HEADROOM = 14 * SIZE * MIB


class Wide(layers.Layer):
    """Takes a quarter of `SIZE` MiB a row for each activation, and saves some for backward."""

    def build(self, shape):
        self.scale = self.add_weight((SIZE << 10, 1), "random_normal")
        self.mix = self.add_weight((64, 4), "glorot_uniform")

    def compute_output_shape(self, shape):
        return shape[0], 4

    def call(self, x):
        wide = ops.square(ops.relu(x[:, None] + 20 * self.scale))
        # JAX would fuse it all away. TensorFlow aborts if a product's scratch space is refused.
        if BACKEND == "jax":
            return ops.mean(ops.matmul(wide, self.mix), 1) / 4
        return ops.matmul(ops.mean(wide, 1), self.mix)


def trunk(x):
    return layers.Dense(8, "tanh")(Wide()(layers.Dense(64)(x)))


def network(*head, cls=keras.Model, outputs=1):
    def build():
        h = trunk(inputs := keras.Input((6,)))
        for make in head:
            h = make()(h)
        return cls(inputs, layers.Dense(outputs)(h))

    return build


def rare_positives():
    x, _ = table(128)
    return x, (x[:, :1] > 1.4).astype("float32")


def on_rare_positives(build, **options):
    return job(build, rare_positives, {"batch_size": 64, "epochs": 1}, **{"loss": "mse", **options})


def stock_step():
    return job(
        network(),
        rare_positives,
        {"batch_size": 64, "epochs": 1, "validation_data": rare_positives()},
        loss="mse",
        metrics=["mae"],
    )


def loss_and_metric_of_the_whole_batch():
    def balanced(y, logits):
        weights = ops.where(y > 0, 1 / ops.maximum(ops.sum(y), 1), 1 / ops.sum(1 - y))
        return ops.sqrt(ops.sum(weights * ops.square(y - ops.sigmoid(logits))))

    def soft_f1(y, logits):
        return 2 * ops.sum(y * ops.sigmoid(logits)) / (ops.sum(y + ops.sigmoid(logits)) + 1e-7)

    return on_rare_positives(network(), loss=balanced, metrics=[soft_f1])


def batch_norm_and_dropout_after_the_large_layer():
    return on_rare_positives(network(layers.BatchNormalization, lambda: layers.Dropout(0.3)))


def term_that_warms_up_from_zero():
    class Warming(layers.Layer):
        def build(self, shape):
            self.beta = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            self.add_loss((self.beta + 0) * ops.sum(ops.square(x)))
            self.beta.assign_add(0.01)
            return x

    return on_rare_positives(network(Warming))


def stateful_lstm():
    """Its own activations are what doesn't fit."""
    rows = 3 << 13 if BACKEND == "torch" else 1 << 16

    def build():
        inputs = keras.Input(batch_shape=(rows, 6, 1))
        return keras.Model(inputs, layers.Dense(1)(layers.LSTM(48, stateful=True)(inputs)))

    def data():
        x, _ = table(2 * rows)
        return x[..., None], x[:, :1]

    def squared(y, found):
        return ops.square(y - found)

    return job(build, data, {"batch_size": rows, "epochs": 1}, loss=squared)


class Deep(keras.Model):
    """No layer takes much, and its blocks are written out in `call`."""

    def __init__(self, depth):
        super().__init__()
        self.first, self.last = layers.Dense(16), layers.Dense(1)
        self.norms = [layers.BatchNormalization() for _ in range(depth)]
        self.mixes = [layers.Dense(16, use_bias=False) for _ in range(depth)]

    def call(self, x, training=False):
        h = self.first(x)
        for norm, mix in zip(self.norms, self.mixes, strict=True):
            h = norm(mix(ops.tanh(h)) if BACKEND == "jax" else ops.tanh(h), training=training) + h
        return self.last(ops.mean(h, 1))


def deep_batch_norm(rows=32):
    def build():
        model = Deep(20 if BACKEND == "tensorflow" else 16)  # There, 16 blocks fit now and then.
        model(np.zeros((2, 2, 2), "float32"))
        for mix in model.mixes:
            mix.built or mix.build((16,))
        return model

    return on_long_rows(build, rows)


def on_long_rows(build, rows):
    def data():
        x = (
            np.random.default_rng(0)
            .normal(size=(2 * rows, (SIZE << 13) // rows, 2))
            .astype("float32")
        )
        return x, x[:, 0, :1]

    # Larger steps through so many BatchNorms would amplify rounding past the tolerance.
    optimizer = lambda: keras.optimizers.SGD(1e-4)  # noqa: E731
    return job(build, data, {"batch_size": rows, "epochs": 1}, loss="mse", optimizer=optimizer)


def functional_with_skips_and_dropout():
    """A flat graph of layers, as `keras.applications` builds them."""

    def build():
        inputs = keras.Input((SIZE << 8, 2))
        h, shared = layers.Dense(16)(inputs), layers.BatchNormalization()
        for depth in range(12):
            norm = shared if depth % 6 == 0 else layers.BatchNormalization()
            inner = layers.Dense(16, use_bias=False)(h) if BACKEND == "jax" else h
            h = layers.Add()([h, layers.Dropout(0.1)(layers.Activation("tanh")(norm(inner)))])
        return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(h)))

    return on_long_rows(build, 32)


def masked_outputs_and_nested_dropout():
    """The loss needs the outputs' mask, and the dropout is not told that it is training."""

    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.head = layers.Embedding(9, 6, mask_zero=True), layers.Dense(1)
            self.large = keras.Sequential([layers.Dense(64), Wide(), layers.Dropout(0.3, seed=1)])

        def call(self, tokens):
            h = self.embed(tokens)
            tags = self.head(h) + ops.sum(self.large(ops.sum(h, 1)), -1)[:, None, None]
            set_keras_mask(tags, get_keras_mask(h))
            return tags

    def data():
        tokens = np.random.default_rng(0).integers(9, size=(128, 5))
        tokens[:40, 2:] = 0
        return tokens, (tokens[..., None] % 2).astype("float32")

    def loss(y, tags):
        return ops.square(y - tags)[..., 0]

    return job(Tagger, data, {"batch_size": 64, "epochs": 1}, loss=loss)


def one_long_row():
    return deep_batch_norm(rows=1)


def gradients_of(model, loss_of, weights):
    """The loss and its gradients, on TensorFlow or torch."""
    if BACKEND == "torch":
        model.zero_grad()
        (loss := loss_of()).backward()
        return loss.detach(), [weight.value.grad for weight in weights]
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = loss_of()
    return loss, tape.gradient(loss, weights)


def gan():
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic, self.maker = network()(), layers.Dense(6)
            self.maker.build((None, 3))
            self.critics_optimizer = keras.optimizers.Adam(0.01)
            self.seed = keras.random.SeedGenerator(1)
            self.built = True

        def train_step(self, data):
            def fakes():
                return self.maker(keras.random.normal((ops.shape(data[0])[0], 3), seed=self.seed))

            def critics_loss():
                return ops.mean(ops.softplus(self.critic(fakes())) - self.critic(data[0]))

            weights = self.critic.trainable_weights
            critic, gradients = gradients_of(self, critics_loss, weights)
            self.critics_optimizer.apply(gradients, weights)
            weights = self.maker.trainable_weights
            maker, gradients = gradients_of(self, lambda: -ops.mean(self.critic(fakes())), weights)
            self.optimizer.apply(gradients, weights)
            return {"critic": critic, "maker": maker}

    return on_rare_positives(Gan, loss=None)


def perturbed_weights_with_clipping_and_a_counter():
    class Perturbing(keras.Model):
        def __init__(self, *args):
            super().__init__(*args)
            self.calls = self.add_weight((), "zeros", trainable=False)

        def train_step(self, data):
            def loss_of():
                return self.compute_loss(*data[:2], self(data[0], training=True))

            weights = self.trainable_weights
            changes = [0.1 * ops.tanh(g) for g in gradients_of(self, loss_of, weights)[1]]
            for weight, change in zip(weights, changes, strict=True):
                weight.assign_add(change)
            loss, gradients = gradients_of(self, loss_of, weights)
            for weight, change in zip(weights, changes, strict=True):
                weight.assign_sub(change)
            norm = ops.sqrt(sum(ops.sum(g * g) for g in gradients))
            self.optimizer.apply([g / ops.maximum(10 * norm, 1) for g in gradients], weights)
            self.calls.assign_add(1)
            return {"perturbed": loss}

    return on_rare_positives(network(cls=Perturbing))
