"""Each name in the tables exists in the installed frameworks.

What the names mean is tested beside their adapters, in `test_private_names.py`.
"""

import importlib
import inspect
import re
from types import SimpleNamespace

import pytest

from tests.support.children import KERAS_STACKS, on_stacks

# A feature's name ends in where it runs, if that isn't everywhere.
PLACES = ("on tensorflow", "on jax", "on torch", "on torch_xla", "in tf-keras", "in Lightning")
OPTIONAL = ("OrbaxCheckpoint", "KerasTuner")


def table(package):
    return importlib.import_module(f"memguard_callbacks.{package}.private_names").PRIVATE_NAMES


def check_features(packages, place, **objects):
    """Check the features of that place, or with None those that name no place."""
    checked = 0
    for names in map(table, packages):
        for feature in names.features.keys() - OPTIONAL:
            if next(filter(feature.endswith, PLACES), None) == place:
                names.check(feature, **objects)
                checked += 1
    assert checked


def assigned_in(kind):
    """Stands in for an instance that would take a cluster to make."""
    names = re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(kind))
    return SimpleNamespace(**dict.fromkeys([*names, *vars(kind)]))


def tensorflows_objects():
    import tensorflow as tf
    from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
    from tensorflow.python.distribute import parameter_server_strategy_v2 as servers
    from tensorflow.python.eager import context

    variable, shard = tf.Variable(1.0), tf.Variable([1.0])
    compiled = tf.function(lambda: variable + 1, jit_compile=True)
    graph = tf.function(lambda: compiled()).get_concrete_function().graph
    call = next(op for op in graph.get_operations() if op.type.endswith("PartitionedCall"))
    with tf.Graph().as_default() as colocated, tf.compat.v1.colocate_with(tf.constant(0)):
        tf.constant(1)
    partitioners = tf.distribute.experimental.partitioners
    tf.random.set_seed(0)
    shuffled = tf.data.Dataset.from_tensors(([1.0], [1.0])).shuffle(2)
    strategy = tf.distribute.MirroredStrategy()
    trainer = importlib.import_module("keras.src.backend.tensorflow.trainer")
    return {
        "fed": trainer.TFEpochIterator(strategy, shuffled),
        "shuffled": shuffled,
        "mapped": shuffled.batch(1).map(lambda x, y: x, 2),
        "prefetched": shuffled.prefetch(1),
        "distributed": strategy.experimental_distribute_dataset(shuffled),
        "array_adapter": ArrayDataAdapter(tf.ones(2)),
        "call_attributes": SimpleNamespace(**call.node_def.attr),
        "colocated_attributes": SimpleNamespace(
            **colocated.as_graph_def(add_shapes=True).node[1].attr
        ),
        "context": context.context(),
        "compiled": compiled,
        "graph": graph,
        "error": tf.errors.ResourceExhaustedError(None, None, ""),
        "tf_variable": variable,
        "shard": tf.__internal__.distribute.ShardedVariable([shard]).variables[0],
        "servers_strategy": assigned_in(servers.ParameterServerStrategyV2Extended),
        "min_size_partitioner": partitioners.MinSizePartitioner(),
        "fixed_partitioner": partitioners.FixedShardsPartitioner(2),
    }


@on_stacks(*KERAS_STACKS)
def test_keras(stack):
    import keras
    import numpy as np

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.evaluate(np.ones((2, 1)), np.ones((2, 1)), verbose=0)
    objects = {
        "model": model,
        "variable": model.weights[0],
        "wrapped_metric": keras.metrics.MeanMetricWrapper(abs),
        "checkpoint": keras.callbacks.ModelCheckpoint("a.keras"),
        "backup": keras.callbacks.BackupAndRestore("backup"),
        "fed": keras.src.trainers.epoch_iterator.EpochIterator(np.ones((2, 1))),
        "loader": stack == "torch" and importlib.import_module("torch").utils.data.DataLoader([]),
        **(tensorflows_objects() if stack == "tensorflow" else {}),
    }
    for place in (None, f"on {stack}"):
        check_features(["adapters.keras", "graph_engine", "frameworks"], place, **objects)


@on_stacks("jax")
def test_orbax(stack):
    import keras

    pytest.importorskip("orbax.checkpoint")
    if not hasattr(keras.callbacks, "OrbaxCheckpoint"):
        pytest.skip("this Keras has no OrbaxCheckpoint")
    table("adapters.keras").check("OrbaxCheckpoint", orbax=keras.callbacks.OrbaxCheckpoint("run"))


@on_stacks("tensorflow")
def test_keras_tuner(stack):
    saver = pytest.importorskip("keras_tuner.src.engine.tuner_utils").SaveBestEpoch
    table("adapters.keras").check("KerasTuner", tuners_checkpoint=saver)


@on_stacks("tensorflow")
def test_tf_keras(stack):
    from tests.tf_keras.models import build, tf_keras

    model, backup = build(), tf_keras.callbacks.BackupAndRestore("backup")
    model.optimizer.build(model.weights)
    backup.set_model(model)
    backup.on_train_begin()
    check_features(
        ["adapters.keras", "frameworks"],
        "in tf-keras",
        model=model,
        backup=backup,
        started_backup=backup,
        built_optimizer=model.optimizer,
        legacy_sgd=tf_keras.optimizers.legacy.SGD(),
    )


@on_stacks("lightning")
def test_lightning_and_the_torch_engine(stack):
    import pytorch_lightning as pl
    import torch
    import torchmetrics

    class Module(pl.LightningModule):
        def __init__(self, width=1):
            super().__init__()
            self.save_hyperparameters()

        def validation_step(self, batch):
            self.log("seen", 1.0)
            logged.append(self.trainer._results["validation_step.seen"])

    logged, module, trainer = [], Module(), pl.Trainer(logger=False, enable_progress_bar=False)
    loader = torch.utils.data.DataLoader(torch.ones(2), num_workers=1, persistent_workers=True)
    trainer.validate(module, loader, verbose=False)
    list(loader)  # Lightning has stopped the workers that it started.
    check_features(
        ["adapters.lightning", "adapters.loop", "adapters.torch_shared", "torch_engine"],
        None,
        trainer=trainer,
        strategy=trainer.strategy,
        module=module,
        logged=logged[0],
        loader=loader,
        loading=iter(loader),
        callback=pl.callbacks.ModelCheckpoint(),
        fsdp=pl.strategies.FSDPStrategy(),
        model_parallel=pl.strategies.ModelParallelStrategy(),
        tensor=torch.ones(1),
        storage=torch.ones(1).untyped_storage(),
        node=torch.ones(1, requires_grad=True).sin().grad_fn,
        metric=torchmetrics.SumMetric(),
        ddp=assigned_in(torch.nn.parallel.DistributedDataParallel),
    )
    check_features(["frameworks"], "in Lightning", module=module, metric=torchmetrics.SumMetric())
