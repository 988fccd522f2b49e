"""Small Keras runs that need a lot of memory for each row."""

import keras
import numpy as np
from keras import layers, ops
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from tests.support.limits import BALLAST_PER_ROW, WIDE_PER_ROW
from tests.support.outcomes import KEPT_ALIVE, Outcome

BACKEND = keras.backend.backend()


@keras.saving.register_keras_serializable("tests")
class Ballast(layers.Layer):
    """The identity, at a price in memory that only running the whole step on fewer rows lowers.

    `fails_in` is forward, backward or evaluation.
    """

    def __init__(self, fails_in="forward", per_row=BALLAST_PER_ROW, **kwargs):
        super().__init__(**kwargs)
        self.fails_in, self.per_row = fails_in, per_row
        self.supports_masking = True

    def get_config(self):
        return {**super().get_config(), "fails_in": self.fails_in, "per_row": self.per_row}

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x, training=False):
        fails_in = self.fails_in
        if fails_in == "evaluation":
            fails_in = None if training else "forward"
        if fails_in is None or in_symbolic_scope() or (fails_in == "backward" and not training):
            return x
        return self.costly(x, fails_in)

    def costly(self, x, fails_in):
        if BACKEND == "torch":
            import torch

            from tests.support.torch_ballast import ballast

            return torch.compiler.disable(ballast)(x, fails_in, self.per_row)
        allocate = _allocate_in_jax if BACKEND == "jax" else _allocate_in_tensorflow
        return _in_pass(fails_in, lambda x: allocate(x, self.per_row), x)


@keras.saving.register_keras_serializable("tests")
class Wide(Ballast):
    """Adds soft bins of its input, by way of real activations of `per_row` bytes a row."""

    def __init__(self, fails_in="forward", per_row=WIDE_PER_ROW, **kwargs):
        super().__init__(fails_in, per_row, **kwargs)

    def costly(self, x, fails_in):
        return _in_pass(fails_in, self._with_bins, x)

    def _with_bins(self, x):
        width = x.shape[-1]
        count = max(self.per_row // (4 * 256 * width), 1)
        coarse, fine = (ops.cast(ops.arange(n), x.dtype) / n for n in (count, 256))
        bins = ops.relu((x[..., None] + coarse)[..., None] - fine)
        # XLA would fuse a mean away. TensorFlow aborts if a product's scratch space is refused.
        if BACKEND == "jax":
            bins = ops.matmul(bins, ops.stack([fine, 1 - fine], 1) / 128)
        return x + ops.mean(ops.mean(bins, -1), -1) * x / 4


def _in_pass(which, function, x):
    """Apply a function to `x` in "forward", or to its gradient in "backward"."""

    @ops.custom_gradient
    def in_backward(x):
        def gradient(*args, upstream=None):
            return function(args[0] if upstream is None else upstream)

        return ops.copy(x), gradient

    return function(x) if which == "forward" else in_backward(x)


def _allocate_in_jax(x, per_row):
    """XLA reserves memory for a branch that is never taken."""
    import jax

    # A GPU's sort takes six times its input.
    elements = len(x) * (per_row // (4 if jax.default_backend() == "cpu" else 24))

    def costly(seed):
        return jax.numpy.sort(seed * jax.numpy.arange(elements, dtype="float32"))[7]

    seed = jax.lax.stop_gradient(x).sum().astype("float32")
    return x + jax.lax.cond(seed == 1234.5, costly, lambda _: 0.0, seed).astype(x.dtype)


def _allocate_in_tensorflow(x, per_row):
    import tensorflow as tf

    if not tf.__internal__.get_enclosing_xla_context():
        with tf.control_dependencies(
            [tf.raw_ops.Empty(shape=[tf.shape(x)[0], per_row // 4], dtype=tf.float32)]
        ):
            return tf.identity(x)
    seed = tf.cast(tf.reduce_sum(tf.stop_gradient(x)), tf.float32)

    def costly():
        return tf.sort(
            tf.sin(seed * tf.cast(tf.range(tf.shape(x)[0] * (per_row // 4)), tf.float32))
        )[7]

    return x + tf.cast(tf.cond(tf.equal(seed, 1234.5), costly, lambda: 0.0), x.dtype)


def table(rows=64, classes=3):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows, 6)).astype("float32")
    return x, generator.integers(classes, size=rows).astype("int32")


def mlp(*middle, costly=Ballast, cls=keras.Model, outputs=3, **price):
    """The costly layer comes early, so in backward later layers have their gradients first."""
    x = inputs = keras.Input((6,))
    for layer in (layers.Dense(8, "tanh"), costly(**price), *middle):
        x = layer(x)
    return cls(inputs, layers.Dense(outputs, dtype="float32")(layers.Dense(8, "tanh")(x)))


def crossentropy(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def job(build=mlp, data=table, fit=None, evaluates=False, **compile_options):
    """A function of callbacks that builds, compiles and trains a model from a fixed seed."""

    def run(callbacks, compiled=lambda: None, fitted=lambda fit_again: None):
        keras.utils.set_random_seed(0)
        model, arrays = build(), data()
        KEPT_ALIVE.append(model)
        options = {"loss": crossentropy(), "optimizer": lambda: keras.optimizers.SGD(0.1, 0.9)}
        options.update(compile_options)
        options["optimizer"] = options["optimizer"]()
        model.compile(**options)
        compiled()
        common = {"verbose": 0, "callbacks": callbacks}
        if isinstance(arrays, tuple):
            common.update(zip(("x", "y", "sample_weight"), arrays, strict=False), batch_size=32)
        else:
            common["x"] = arrays
        extra = {"validation_data": arrays} if evaluates else {}
        arguments = {**common, "epochs": 2, "shuffle": False, **extra, **(fit or {})}
        logs = model.fit(**arguments).history
        weights = [ops.convert_to_numpy(v) for v in model.weights]
        outcome = Outcome(weights, logs, int(ops.convert_to_numpy(model.optimizer.iterations)))
        outcome.subject = model
        fitted(lambda: model.fit(**{**arguments, **({} if "y" in common else {"x": data()})}))
        if evaluates:
            scores = model.evaluate(**common, return_dict=True)
            logs.update({f"test_{key}": value for key, value in scores.items()})
            inputs = {k: v for k, v in common.items() if k not in ("y", "sample_weight")}
            outcome.predictions = keras.tree.flatten(model.predict(**inputs))
        return outcome

    return run


def contract_job(
    fails_in="forward", rows=64, batch_size=32, per_row=None, noisy=False, jit=None,
    evaluates=False, hook=None, epochs=2, ballast=False,
):  # fmt: skip
    """See `tests.support.jobs`."""

    def build():
        middle = [layers.BatchNormalization(name="norm"), layers.Dropout(0.3)] if noisy else []
        price = {"fails_in": fails_in} | ({} if per_row is None else {"per_row": per_row})
        return mlp(*middle, costly=Ballast if ballast else Wide, **price)

    inner = job(
        build,
        lambda: table(rows),
        {"batch_size": batch_size, "epochs": epochs},
        evaluates,
        optimizer=lambda: keras.optimizers.AdamW(0.01, weight_decay=0.1),
        metrics=["accuracy"],
        jit_compile=BACKEND == "jax" if jit is None else jit,
    )

    def run(callbacks):
        if hook is None:
            return inner(callbacks)
        before_step = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: hook())
        return inner([*callbacks, before_step])

    return run


def wide_model():
    """Its activations are real, and far larger than its weights."""
    wide = [layers.RepeatVector(1 << 13), layers.Activation("tanh")]
    # JAX would fuse that away. TensorFlow aborts if a product's scratch space is refused.
    wide += [layers.Dense(16, "tanh")] if BACKEND == "jax" else []
    pooled = [layers.GlobalAveragePooling1D(), layers.Dense(3)]
    return keras.Sequential([keras.Input((6,)), layers.Dense(64), *wide, *pooled])
