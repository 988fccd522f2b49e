"""Deep residual networks in Keras, plain or with each block rematerialised by hand."""

import itertools

import keras
import numpy as np
from keras import layers, ops

_BLOCKS, _LENGTH, _WIDTH = 16, 512, 64


class Block(layers.Layer):
    """`keras.remat` fails on BatchNormalization, so its arithmetic is written out."""

    def __init__(self, norm, by_hand):
        super().__init__()
        self._axes = (0, 1) if norm == "batch" else -1
        self._by_hand = by_hand
        self.dense = layers.Dense(_WIDTH, use_bias=False)

    def build(self, shape):
        self.dense.build(shape)
        self.scale = self.add_weight((_WIDTH,), "ones")

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        def block(x, kernel, scale):
            h = ops.matmul(x, kernel)
            centred = h - ops.mean(h, self._axes, keepdims=True)
            variance = ops.mean(ops.square(centred), self._axes, keepdims=True)
            return x + ops.relu(centred * (ops.rsqrt(variance + 1e-3) * scale))

        weights = map(ops.convert_to_tensor, (self.dense.kernel, self.scale))
        return (_rematerialised(block) if self._by_hand else block)(x, *weights)


def _rematerialised(block):
    if keras.backend.backend() != "jax":
        return keras.remat(block)
    import jax

    return jax.checkpoint(block)


def fit(arm, callbacks, after_step):
    keras.utils.set_random_seed(0)
    h = layers.Dense(_WIDTH)(inputs := keras.Input((_LENGTH, 4)))
    for _ in range(_BLOCKS):
        h = Block(arm.norm, arm.way == "hand")(h)
    model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(h)))
    parts = 2 if arm.way == "halves" else 1
    optimizer = keras.optimizers.SGD(1e-4, gradient_accumulation_steps=parts if parts > 1 else None)
    model.compile(optimizer, "mse")
    if arm.way == "hand" and keras.backend.backend() == "jax":
        _keep_checkpoints()
    x = np.random.default_rng(0).normal(size=(arm.rows * arm.steps, _LENGTH, 4)).astype("float32")
    turn = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda at, logs: at and at % parts == 0 and after_step()
    )
    rows = arm.rows // parts
    model.fit(x, x[:, 0, :1], rows, shuffle=False, verbose=0, callbacks=[*callbacks, turn])
    model.get_weights()  # On JAX, `fit` may return from a step that has failed.


def backbone(name, size, by_hand, jit):
    """Return a compiled classifier around a model of `keras.applications`."""
    keras.utils.set_random_seed(0)
    shape = {"input_shape": (size, size, 3), "include_top": False, "pooling": "avg"}
    base = getattr(keras.applications, name)(weights=None, **shape)
    h = base.input if by_hand else base.output
    ends = [x.output for x in base.layers if x.name.endswith(("_out", "_add", "pool1_pool"))]
    for start, end in itertools.pairwise([base.input, *ends, base.output] if by_hand else []):
        h = _Checkpointed(keras.Model(start, end))(h)
    model = keras.Model(base.input, layers.Dense(5)(h))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1e-3, 0.9), loss, jit_compile=jit)
    model.optimizer.build(model.trainable_weights)
    if by_hand and keras.backend.backend() == "jax":
        _keep_checkpoints()
    return model


class _Checkpointed(layers.Layer):
    """Calls a block without state, since `keras.remat` fails on BatchNormalization."""

    def __init__(self, block):
        super().__init__()
        self.block, self.built = block, True

    def compute_output_spec(self, x, training=False):
        return keras.KerasTensor(self.block.output.shape)

    def call(self, x, training=False):
        block = self.block
        groups = block.trainable_variables, block.non_trainable_variables
        trained, others = ([ops.convert_to_tensor(v) for v in group] for group in groups)

        def run(x, *trained):
            y, new = block.stateless_call(trained, others, x, training=training)
            return y, *(ops.cast(value, "float32") for value in new)

        y, *new = _rematerialised(run)(x, *trained)
        for variable, value in zip(groups[1], new, strict=True):
            variable.assign(ops.cast(ops.stop_gradient(value), variable.dtype))
        return y


def _keep_checkpoints():
    """On the CPU, XLA would undo them."""
    import functools

    from keras.src.backend.jax import trainer

    options = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    trainer.jit = functools.partial(trainer.jit, compiler_options=options)
