"""Public architectures and the usual extras of a fine-tuning notebook. Each returns a job."""

import keras
import numpy as np
from keras import layers

from tests.support.keras_jobs import crossentropy, job

_random = np.random.default_rng(0)


def _one_step(build, data, jit, fit=None, **options):
    fit = {"batch_size": len(data[0]), "epochs": 1, **(fit or {})}
    options = {"optimizer": lambda: keras.optimizers.SGD(1e-3, 0.9, use_ema=True), **options}
    return job(build, lambda: data, fit, jit_compile=jit, **options)


def classifier(name, rows, size, jit, alpha=None, **options):
    def build():
        images = keras.Input((size, size, 3))
        shape = {"input_shape": (size, size, 3), "include_top": False, "pooling": "avg"}
        shape.update({"alpha": alpha} if alpha else {})
        backbone = getattr(keras.applications, name)(weights=None, **shape)
        augmented = layers.RandomContrast(0.2)(layers.RandomFlip()(images))
        return keras.Model(images, layers.Dense(3)(layers.Dropout(0.2)(backbone(augmented))))

    data = (
        255 * _random.random((rows, size, size, 3), "float32"),
        np.arange(rows, dtype="int32") % 3,
    )
    return _one_step(build, data, jit, {"class_weight": {0: 0.5, 1: 1.0, 2: 3.0}}, **options)


def narrow_mobilenet(rows, size, jit):
    return classifier("MobileNet", rows, size, jit, alpha=0.25, optimizer=keras.optimizers.SGD)


def unet(rows, size, jit):
    def block(h, width):
        for _ in range(2):
            h = layers.Conv2D(width, 3, padding="same", use_bias=False)(h)
            h = layers.ReLU()(layers.BatchNormalization()(h))
        return h

    def build():
        h = images = keras.Input((size, size, 3))
        skips = []
        for width in (16, 32, 64):
            skips.append(block(h, width))
            h = layers.MaxPool2D()(skips[-1])
        h = block(h, 128)
        for width in (64, 32, 16):
            h = block(
                layers.Concatenate()([layers.Conv2DTranspose(width, 2, 2)(h), skips.pop()]), width
            )
        return keras.Model(images, layers.Conv2D(1, 1, activation="sigmoid")(h))

    x = _random.random((rows, size, size, 3), "float32")
    return _one_step(build, (x, np.float32(x[..., :1] > 0.7)), jit, loss=keras.losses.Dice())


def tokens(rows, length):
    ids = _random.integers(1, 100, (rows, length), "int32")
    ids[np.arange(length) >= _random.integers(2, length, (rows, 1))] = 0
    return ids, ids[:, 0] % 3


def bilstm(rows, size, jit):
    def build():
        first = layers.LSTM(32, return_sequences=True, dropout=0.1)
        both = map(layers.Bidirectional, (first, layers.LSTM(32)))
        ids, embedding = (
            keras.Input((size,), dtype="int32"),
            layers.Embedding(100, 32, mask_zero=True),
        )
        return keras.Sequential([ids, embedding, *both, layers.Dense(3)])

    return _one_step(build, tokens(rows, size), jit)


def transformer(rows, size, jit, lengths=4):
    """Each batch has another length."""

    def build():
        h = layers.Embedding(100, 32, mask_zero=True)(ids := keras.Input((None,), dtype="int32"))
        for _ in range(2):
            h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 16, dropout=0.1)(h, h))
            h = layers.LayerNormalization()(h + layers.Dense(32)(layers.Dense(64, "gelu")(h)))
        return keras.Model(ids, layers.Dense(3)(layers.GlobalAveragePooling1D()(h)))

    batches = [tokens(rows, size - 7 * at) for at in range(lengths)]
    optimizer = lambda: keras.optimizers.SGD(0.01, gradient_accumulation_steps=2)  # noqa: E731
    fit = {"epochs": 1, "steps_per_epoch": lengths}
    return job(
        build,
        lambda: (x for x in batches),
        fit,
        jit_compile=jit,
        optimizer=optimizer,
        loss=crossentropy(),
    )


def one_long_row(rows, size, jit):
    def build():
        h = layers.Dense(64)(steps := keras.Input((size, 4)))
        for _ in range(16):
            inner = layers.Dense(64)(layers.Dense(64, "gelu")(layers.LayerNormalization()(h)))
            h += layers.Dense(64, "tanh")(layers.PReLU(shared_axes=[1])(inner))
        return keras.Model(steps, layers.Dense(1)(layers.GlobalAveragePooling1D()(h)))

    x = _random.normal(size=(rows, size, 4)).astype("float32")
    return _one_step(build, (x, x[:, 0, :1]), jit, loss="mse", optimizer=keras.optimizers.SGD)


def job_of(name, rows, size, jit):
    return globals()[name](rows, size, jit) if name.islower() else classifier(name, rows, size, jit)
