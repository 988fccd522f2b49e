"""Keras on eight of JAX's devices: the meshes, and networks whose activations are real."""

import math

import jax
import keras
from keras import distribution, layers, ops

from memguard_callbacks.graph_engine.jax.devices import Reservations
from tests.keras.devices import make_devices, under
from tests.support.keras_jobs import job, table

# An odd number for each of eight replicas, and of four and two in the last batch.
ROWS, LAST_ROWS = 120, {8: 104, 4: 108, 2: 110, 1: 111}


def mesh_of(replicas):
    """`DataParallel` for eight replicas, and else `ModelParallel` with the kernels sharded."""
    make_devices(8)
    if replicas == 8:
        return distribution.DataParallel()
    shape, devices = (replicas, 8 // replicas), distribution.list_devices()
    layouts = distribution.LayoutMap(distribution.DeviceMesh(shape, ["batch", "model"], devices))
    layouts["widen.*kernel"], layouts["narrow.*kernel"] = (None, "model"), ("model", None)
    layouts["first/kernel"], layouts[".*embeddings"] = (None, "model"), ("model", None)
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


class Clipping(keras.Model):
    """Neither its loss nor its gradient is a sum over the rows."""

    def train_step(self, state, data):
        weights, others, slots, metrics = state

        def loss_of(weights):
            found, new = self.stateless_call(weights, others, data[0], training=True)
            return ops.sqrt(ops.mean(ops.square(found - data[1]))), new

        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights)
        norm = ops.sqrt(sum(ops.sum(g * g) for g in gradients))
        weights, slots = self.optimizer.stateless_apply(
            slots, [g / norm for g in gradients], weights
        )
        return {"rmse": loss}, (weights, others, slots, metrics)


def contrastive(y, found):
    return -ops.mean(ops.diag(ops.log_softmax(found @ y.T)))


def network(inner=(), head=(), cls=keras.Model):
    """Its widest activation takes 2 MiB a row."""
    h = inputs = keras.Input((6,))
    for layer in (
        layers.Dense(16, name="first"),
        layers.RepeatVector(1024),
        layers.Dense(512, "tanh", name="widen"),
        *inner,
        layers.Dense(8, "tanh", name="narrow"),
        layers.GlobalAveragePooling1D(),
        *head,
    ):
        h = layer(h)
    return cls(inputs, layers.Dense(3)(h))


def deep_network():
    inputs = keras.Input((6,))
    h = layers.RepeatVector(256)(layers.Dense(16, name="first")(inputs))
    for depth in range(8):
        wide = layers.Dense(256, use_bias=False, name=f"widen{depth}")(h)
        wide = layers.Activation("tanh")(layers.BatchNormalization()(wide))
        h += layers.Dropout(0.1)(layers.Dense(16, "tanh", name=f"narrow{depth}")(wide))
    return keras.Model(inputs, layers.Dense(3)(layers.GlobalAveragePooling1D()(h)))


CASES = {
    "stock": (network, "mse"),
    "batch_norm_and_dropout": (
        lambda: network(head=[layers.BatchNormalization(), layers.Dropout(0.3)]),
        "mse",
    ),
    "large_dropout": (lambda: network([layers.Dropout(0.2)]), "mse"),
    "own_step": (lambda: network(cls=Clipping), "mse"),
    "whole_batch_loss": (network, contrastive),
    "deep": (deep_network, "mse"),
}


class Batches(keras.utils.PyDataset):
    def __init__(self, rows):
        super().__init__()
        self.x = table(rows)[0]

    def __len__(self):
        return -(-len(self.x) // ROWS)

    def __getitem__(self, index):
        x = self.x[index * ROWS : (index + 1) * ROWS]
        return x, x[:, :3] * x[:, 3:]


def job_on(replicas, case, fused=1, evaluates=False, ends_short=True):
    """`fused` full batches, and then a shorter one which is too large as well."""
    build, loss = CASES[case]
    run = job(
        build,
        lambda: Batches(fused * ROWS + LAST_ROWS[replicas] * ends_short),
        {"epochs": 1},
        evaluates,
        loss=loss,
        metrics=["mae"],
        optimizer=lambda: keras.optimizers.SGD(0.02, 0.9),
        steps_per_execution=fused,
    )
    return under(mesh_of(replicas), run)


def layout_of(model):
    variables = (*model.variables, *model.optimizer.variables, *model.metrics_variables)
    return [variable.value.sharding for variable in variables]


def watch_stages():
    """A set that gets each compiled stage as it runs."""
    stages, call = set(), Reservations.once_freed

    def watched(reservations, compiled, *arguments):
        if isinstance(compiled, jax.stages.Compiled):
            stages.add(compiled)
        return call(reservations, compiled, *arguments)

    Reservations.once_freed = watched
    return stages


def shares_of(stages, shape):
    """Into how many parts the stages' results of this shape are divided. Never empty."""
    results = [x for stage in stages for x in stage.out_info if x.shape == shape]
    assert results
    return {x.size // math.prod(x.sharding.shard_shape(shape)) for x in results}
