"""The report and the guard under a real `ParameterServerStrategy`."""

import json
import os

import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.parameter_servers import parameter_server_report
from tests.parameter_servers.cluster import Cluster, stock
from tests.storage.disks import fill, names, of_kind
from tests.support.children import on_stacks
from tests.support.limits import limited

KIB = 1 << 10


def recommender(optimizer="adam", has_input=True, extra=()):
    import tf_keras
    from tf_keras import layers

    stack = [layers.Embedding(20_000, 8, name="items"), layers.Flatten(), *extra, layers.Dense(4)]
    first = tf_keras.Input((2,), dtype="int32") if has_input else layers.Activation("linear")
    model = tf_keras.Sequential([first, *stack])
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def fit(model, *callbacks, epochs=1, steps=2, **options):
    import tensorflow as tf

    data = tf.data.Dataset.from_tensors((tf.ones((4, 2), "int32"), tf.ones((4, 4)))).repeat()
    if "validation_steps" in options:
        options["validation_data"] = data
    options |= {"epochs": epochs, "steps_per_epoch": steps, "verbose": 0}
    return model.fit(data, callbacks=list(callbacks), **options).history


def measure(cluster, model):
    metrics = [variable for metric in model.metrics for variable in metric.variables]
    return cluster.measure(*model.variables, *model.optimizer.variables(), *metrics)


@on_stacks("tensorflow", timeout=300)
def test_the_guard_warns_and_its_advice_balances_a_real_fit(stack):
    cluster = Cluster(3)
    import tf_keras

    with cluster.strategy(stock("MinSizePartitioner()")).scope():
        model = recommender()
    before, guard, seen = parameter_server_report(model), MemGuard(disk_reserve=0), []
    note = tf_keras.callbacks.LambdaCallback(on_train_begin=lambda _: seen.extend(guard.events))
    history = fit(model, guard, note)
    assert history["memguard/host_used_gib"][0] > 0
    assert [event.kind for event in seen] == ["no_retry", "imbalance"]
    assert guard.events == seen
    assert "retry a step under ParameterServerStrategy" in seen[0].message
    warning = seen[1]
    assert json.loads(json.dumps(warning.details))["variables"] == ["items/embeddings"]
    assert "MinSizePartitioner gives at most 1 for 3 servers" in warning.message
    assert before.advice.code in warning.message
    held = measure(cluster, model)
    assert parameter_server_report(model).server_bytes == held
    assert before.server_bytes == pytest.approx(held, abs=32)  # The fit adds a few counters.
    assert before.imbalance > 2.9

    with cluster.strategy(warning.details["partitioner"]).scope():
        model = recommender()
    guard = MemGuard(disk_reserve=0)
    saves = [
        tf_keras.callbacks.ModelCheckpoint(f"{cluster.disk}/w{{epoch}}", save_weights_only=True),
        tf_keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: fill(cluster.disk, 64 * KIB)),
    ]
    fit(model, guard, *saves, epochs=2)
    held = measure(cluster, model)
    assert max(held) <= 1.1 * sum(held) / 3
    assert before.advice.server_bytes == pytest.approx(held, abs=32)
    assert of_kind(guard, "imbalance") == []
    assert len(of_kind(guard, "save_skipped")) == 1
    assert {name.split(".")[0] for name in names(cluster.disk)} == {"checkpoint", "w1"}
    model.load_weights(f"{cluster.disk}/w1")
    report = parameter_server_report(model)
    assert (report.balanced, report.causes, report.advice) == (True, (), None)
    loose = parameter_server_report([*model.variables, *model.optimizer.variables])
    assert loose.slot_bytes == report.slot_bytes


@on_stacks("tensorflow", timeout=300)
def test_most_servers_at_2_two_at_16_and_one_at_70(stack):
    cluster = Cluster(8)
    import keras
    import tensorflow as tf
    import tf_keras

    unit = 16 * KIB
    shapes = {"spread": (4096, 16), "pair": (2, 14 * unit // 4), "row": (1, 68 * unit // 4)}

    def build(partitioner, shapes):
        module = tf.Module()
        with cluster.strategy(partitioner).scope():
            tf.Variable(0, name="out_of_sight")
            module.tables = [tf.Variable(tf.zeros(s), name=n) for n, s in shapes.items()]
        return module

    module = build(stock("FixedShardsPartitioner(8)"), shapes)
    report = parameter_server_report(module)
    assert report.server_bytes == cluster.measure(*module.tables)
    assert sorted(size // unit for size in report.server_bytes) == [2] * 5 + [16, 16, 70]
    assert [(c.name, c.servers, c.reasons) for c in report.causes] == [
        ("row", (3,), ("short_first_axis",)),
        ("pair", (1, 2), ("short_first_axis",)),
    ]
    assert report.advice is None
    assert "put the long axis first" in str(report)
    for same in (module.tables, module.variables, {"twice": [module, module.tables[0]]}):
        assert parameter_server_report(same).server_bytes == report.server_bytes
    assert parameter_server_report(module.tables[2]).server_bytes.count(0) == 7

    # With the long axes first, it is the partitioner that allows too few shards.
    shapes = {name: sorted(shape, reverse=True) for name, shape in shapes.items()}
    report = parameter_server_report(build(stock("FixedShardsPartitioner(2)"), shapes))
    assert report.causes[0].reasons == ("too_few_shards",)
    assert "FixedShardsPartitioner gives at most 2 for 8 servers" in str(report)
    held = cluster.measure(*build(report.advice.code, shapes).tables)
    assert held == report.advice.server_bytes
    assert max(held) <= 1.1 * sum(held) / 8

    # Keras 3, from inside the scope
    with cluster.strategy(stock("MinSizePartitioner(max_shards=2)")).scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Embedding(20_000, 8)])
        model.compile("adam", "mse")
        foreseen = parameter_server_report(model)
        model.optimizer.build(model.trainable_variables)
        report = parameter_server_report(model)
    assert report.off_server_bytes == foreseen.off_server_bytes == 2 * 640_000
    assert report.server_bytes == foreseen.server_bytes
    assert "1.2 MiB of optimizer slots is on the chief" in str(report)

    for library in (keras, tf_keras):
        with pytest.raises(ValueError, match="'late' is not built"):
            parameter_server_report(library.Sequential([library.layers.Dense(1)], name="late"))
    with pytest.raises(ValueError, match=r"found 1 on /job:chief.*inside the scope"):
        parameter_server_report([tf.Variable(1.0)])
    with pytest.raises(TypeError, match="EagerTensor"):
        parameter_server_report([tf.ones(2)])
    stray = parameter_server_report([model, tf.Variable(tf.ones(256), name="stray")])
    assert "1.0 KiB is on no server" in str(stray)


@on_stacks("tensorflow")
def test_the_partitioners_arithmetic_is_tensorflows(stack):
    import random

    import tensorflow as tf

    from memguard_callbacks.parameter_servers.balance import Partitioner, Placement, Variable

    rng = random.Random(0)
    kinds = {"MinSizePartitioner": "min_shard_bytes", "MaxSizePartitioner": "max_shard_bytes"}
    for _ in range(300):
        shape, name = (rng.randint(1, 50), rng.randint(1, 50)), rng.choice(list(kinds))
        ours = Partitioner(
            name, {kinds[name]: rng.randint(1, 3000), "max_shards": rng.randint(1, 9)}
        )
        variable = Variable("", shape, (Placement(0, 4 * shape[0] * shape[1]),))
        assert [ours.shards(variable), 1] == eval(str(ours))(tf.TensorShape(shape), tf.float32)


@pytest.mark.exhaustive
@on_stacks("tensorflow", timeout=500)
def test_every_optimizers_slots_are_foreseen_without_reading_a_value(stack):
    cluster = Cluster(3)
    import tf_keras
    from tensorflow.python.ops import gen_resource_variable_ops
    from tf_keras import optimizers

    from memguard_callbacks.patching import patch

    shared = ["SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "Adamax", "Ftrl", "Nadam"]
    makers = [optimizers.AdamW, optimizers.Lion, optimizers.Adafactor]
    makers += [lambda: optimizers.Adam(use_ema=True), type("Mine", (optimizers.Adam,), {})]
    for family in (optimizers, optimizers.legacy):
        makers += [getattr(family, name) for name in shared]
        makers += [
            lambda f=family: f.SGD(momentum=0.9),
            lambda f=family: f.RMSprop(momentum=0.5, centered=True),
            lambda f=family: f.Adam(amsgrad=True),
        ]
    strategy = cluster.strategy(stock("MinSizePartitioner(max_shards=2)"))
    for number, make in enumerate(makers):
        tf_keras.mixed_precision.set_global_policy("mixed_bfloat16" if number == 0 else "float32")
        with strategy.scope():
            model, reads = recommender(make()), []
            turns = strategy.extended._variable_count
            with patch(
                gen_resource_variable_ops, "read_variable_op", reads.append, this_thread=True
            ):
                foreseen = parameter_server_report(model)
            assert (reads, strategy.extended._variable_count) == ([], turns)
            optimizer = model.optimizer
            (getattr(optimizer, "_create_all_weights", None) or optimizer.build)(
                model.trainable_variables
            )
        held = cluster.measure(*model.variables, *optimizer.variables())
        slack = 90_000 if make is optimizers.Adafactor else 64  # Its factors aren't foreseen.
        assert foreseen.server_bytes == pytest.approx(held, abs=slack), optimizer
        assert parameter_server_report(model).server_bytes == pytest.approx(held, abs=64), optimizer
        assert foreseen.causes[0].shards == 2

    with strategy.scope():
        model = recommender(type("Odd", (optimizers.SGD,), {"build": lambda *_: None})())
    assert "The slots of Odd are not counted" in str(parameter_server_report(model))


@pytest.mark.exhaustive
@on_stacks("tensorflow", timeout=500)
def test_a_late_model_validation_backups_and_a_worker_out_of_memory(stack):
    cluster = Cluster(2)
    import tensorflow as tf
    import tf_keras

    from tests.tf_keras.models import ballast

    strategy, guard = cluster.strategy(), MemGuard(disk_reserve=0)
    with strategy.scope():
        model = recommender(tf_keras.optimizers.legacy.Adam(), has_input=False)
    saves = [
        tf_keras.callbacks.BackupAndRestore(f"{cluster.disk}/backup"),
        tf_keras.callbacks.ModelCheckpoint(f"{cluster.disk}/saved"),
        tf_keras.callbacks.CSVLogger("log.csv"),
    ]
    history = fit(model, guard, *saves, epochs=2, validation_steps=1)
    assert [event.kind for event in guard.events] == ["no_retry", "imbalance"]
    assert len(history["val_loss"]) == len(history["memguard/host_used_gib"]) == 2
    assert int(model.optimizer.iterations) == 4
    assert os.path.exists(cluster.disk / "saved" / "variables" / "variables.index")

    guard.new_fold()
    assert guard.events[-1].details["failures"] == []
    with strategy.scope():
        model = recommender(extra=[ballast(per_row=1 << 30)])
    with (
        limited(stack, headroom=2 << 30),
        pytest.raises(tf.errors.ResourceExhaustedError) as caught,
    ):
        fit(model, guard, steps=1)
    assert "can't retry a step under ParameterServerStrategy" in str(caught.value)
    assert guard.report().to_dict()["runs"][-1]["status"] == "failed"
    assert "join" not in vars(model._cluster_coordinator)
