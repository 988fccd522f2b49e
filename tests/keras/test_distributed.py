"""Keras on several devices: the same update from chunks or microbatches, or a word at the start."""

import functools
import os

import numpy as np
import psutil
import pytest

from tests.keras.test_exactness import EXACT, case
from tests.support.children import on_stacks
from tests.support.limits import MIB, limited
from tests.support.outcomes import (
    KEPT_ALIVE,
    approximations,
    assert_refuses,
    assert_same,
    kinds,
    largest_difference,
    message,
    new_guard,
)

SPREAD = ("tensorflow", "jax")
# Each of TensorFlow's distributed iterators starts dozens of threads, whose stacks count.
ROOM = {"tensorflow": 1600 * MIB, "jax": 768 * MIB}


def data_parallel(count):
    """TensorFlow's replicas may take turns with their ballast, so one's share must be too large."""
    from tests.keras import cases, devices

    if cases.BACKEND == "tensorflow":
        cases.PER_ROW *= 2 * count
    else:  # Each of JAX's devices holds the whole batch's ballast.
        cases.PER_ROW //= count // 2
    return devices.data_parallel(count)


def recovers(job, stack, tolerance=1e-5):
    """No unguarded control: JAX's devices would wait for each other until XLA aborts."""
    expected, guard = job([]), new_guard(split_step="last")
    with limited(stack, headroom=ROOM[stack]):
        found = job([guard])
    assert "split" in kinds(guard)
    assert approximations(guard) <= {"once_per_piece"}
    assert_same(expected, found, tolerance)
    return expected, guard


def uneven_job(stack, evaluates=True):
    """Its last batch is too large too. On TensorFlow, the replicas' shards of it differ."""
    import keras

    from tests.keras.cases import net, weighted_table
    from tests.support.keras_jobs import crossentropy, job

    rows = 61 if stack == "tensorflow" else 60
    return job(
        net(fails_in="forward"),
        lambda: tuple(array[:rows] for array in weighted_table()),
        {"epochs": 1},
        evaluates,
        loss=crossentropy(reduction="mean_with_sample_weight"),
        optimizer=lambda: keras.optimizers.AdamW(0.01, weight_decay=0.1, global_clipnorm=0.1),
        weighted_metrics=["accuracy"],
    )


@on_stacks("tensorflow")
def test_each_replica_takes_its_rows_in_chunks(stack):
    assert_runs_in_chunks(rows=24)


@pytest.mark.exhaustive
@on_stacks(*SPREAD)
def test_each_replica_takes_a_short_last_batch_in_chunks(stack):
    assert_runs_in_chunks(rows=20)


def assert_runs_in_chunks(rows):
    import keras

    from tests.keras.devices import under
    from tests.keras.plans import looping, run_with
    from tests.support.keras_jobs import job, mlp, table

    build = lambda: mlp(keras.layers.BatchNormalization(), fails_in=None)  # noqa: E731
    run = under(data_parallel(2), job(build, lambda: table(rows), {"batch_size": 12, "epochs": 1}))
    found, plan, _ = run_with(run, looping(parts=2))
    assert_same(run([]), found)
    assert plan.parts == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("evaluates", [False, True])
@on_stacks(*SPREAD, timeout=400)
def test_replicas_recover_and_a_healthy_run_is_untouched(stack, evaluates):
    from tests.keras.devices import under

    job = under(data_parallel(2), uneven_job(stack, evaluates), fits_in_scope=stack == "jax")
    expected, guard = recovers(job, stack)
    others = ["validation", "test", "prediction"] if evaluates else []
    splits = [event.details for event in guard.events if event.kind == "split"]
    assert {split["phase"] for split in splits} == {"training", *others}
    assert {(s["rows"], s["replicas"], s["piece_rows"] % 2) for s in splits} == {(32, 2, 0)}
    healthy = new_guard()
    assert_same(expected, job([healthy]), tolerance=0)
    assert not healthy.events


@pytest.mark.exhaustive
@on_stacks(*SPREAD)
def test_a_row_that_fits_on_no_replica_is_refused_with_the_weights_intact(stack):
    import keras

    from tests.keras.devices import under
    from tests.support.keras_jobs import job, mlp

    # On JAX one device would get its row, and wait for the other.
    per_row = (500 if stack == "jax" else 2000) * MIB
    run = job(lambda: mlp(per_row=per_row), fit={"batch_size": 2})
    reason = "single row on each of the 2 replicas"
    assert_refuses(under(data_parallel(2), run), stack, reason, split_step="last")
    keras.utils.set_random_seed(0)
    assert largest_difference(mlp().get_weights(), KEPT_ALIVE[-1].get_weights()) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [n for n in EXACT if n != "gradient_accumulation_steps"])
@on_stacks(*SPREAD, timeout=400)
def test_exact_on_replicas(stack, name):
    from tests.keras import cases
    from tests.keras.devices import under

    if name == "masked_mean_by_hand":  # A replica without any token would divide by zero.
        tokens, order = cases.padded_tokens(), np.arange(64).reshape(2, 2, 16).swapaxes(1, 2)
        cases.padded_tokens = lambda: tuple(array[order.ravel()] for array in tokens)
    recovers(under(data_parallel(4 if "sum" in name else 2), case(name)), stack)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["run_eagerly", "train_step_under_tf_function", "mixed_float16_with_loss_scaling"]
)
@on_stacks("tensorflow", timeout=400)
def test_exact_on_tensorflows_replicas(stack, name):
    from tests.keras.devices import under

    recovers(under(data_parallel(2), case(name)), stack, 1e-3 if "16" in name else 1e-5)


def job_with_shards_of_8(strategy, rows, layer):
    import tensorflow as tf

    from tests.support.keras_jobs import job, mlp, table

    def data():
        shards = tf.data.Dataset.from_tensor_slices(table(rows)).batch(8)
        return strategy.distribute_datasets_from_function(lambda _: shards)

    return job(lambda: mlp(layer(), per_row=256 * MIB), data, {"epochs": 1}, metrics=["accuracy"])


@pytest.mark.exhaustive
@on_stacks("tensorflow", timeout=400)
def test_short_and_empty_shards(stack):
    """The last batch gives the replicas 8, 8, 1 and 0 rows."""
    import keras

    with (strategy := data_parallel(4)).scope():
        regularised = functools.partial(keras.layers.Dense, 8, kernel_regularizer="l2")
        recovers(job_with_shards_of_8(strategy, 49, regularised), stack)


@pytest.mark.exhaustive
@on_stacks("tensorflow", timeout=400)
def test_batch_norm_stays_finite_where_a_replicas_microbatch_is_empty(stack):
    """The last batch gives the replicas 8 rows and 1."""
    import keras

    guard = new_guard(split_step="last")
    with (strategy := data_parallel(2)).scope(), limited(stack, headroom=ROOM[stack]):
        model = job_with_shards_of_8(strategy, 25, keras.layers.BatchNormalization)([guard]).subject
    assert "BatchNorm" in message(guard, "approximate")
    assert all(np.isfinite(x.numpy()).all() for v in model.weights for x in v.value.values)


@pytest.mark.exhaustive
@on_stacks(*SPREAD, timeout=400)
def test_real_activations_with_default_flags(stack):
    """Some devices get their memory and others don't, which JAX alone would not survive."""
    os.environ["XLA_FLAGS"] = ""

    from tests.keras.devices import under
    from tests.support.keras_jobs import job, table, wide_model

    run = job(wide_model, lambda: table(256), fit={"batch_size": 256})
    run = under(data_parallel(4), run)
    expected = run([])
    guard = new_guard(host_limit=psutil.Process().memory_info().rss + 400 * MIB)
    found = run([guard])
    assert kinds(guard) == ["split"]
    assert_same(expected, found)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["OneDeviceStrategy", "MultiWorkerMirroredStrategy"])
@on_stacks("tensorflow", timeout=400)
def test_other_strategies_within_one_process(stack, name):
    """Without a cluster, the second starts no server."""
    import tensorflow as tf

    from tests.keras import cases
    from tests.keras.devices import under

    os.environ.pop("TF_CONFIG", None)
    cases.PER_ROW *= 2
    strategy = getattr(tf.distribute, name)(*["/cpu:0"] * (name == "OneDeviceStrategy"))
    recovers(under(strategy, uneven_job(stack, evaluates=False), fits_in_scope=False), stack)


@pytest.mark.exhaustive
@on_stacks("jax", timeout=400)
def test_model_parallel_recovers_and_keeps_its_layout(stack):
    import keras

    from tests.keras.devices import make_devices, under

    make_devices(4)
    devices = keras.distribution.list_devices()
    layouts = keras.distribution.LayoutMap(
        keras.distribution.DeviceMesh((2, 2), ["batch", "model"], devices)
    )
    layouts["dense.*kernel"] = ("model", None)
    strategy = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")
    _, guard = recovers(under(strategy, uneven_job(stack)), stack)
    assert guard.events[0].details["replicas"] == 2
    assert not all(v.value.is_fully_replicated for v in KEPT_ALIVE[-1].weights)


@pytest.mark.exhaustive
@on_stacks("jax", timeout=400)
def test_data_parallel_with_fused_steps_and_outside_its_scope(stack):
    from tests.keras.devices import under

    strategy = data_parallel(2)
    recovers(under(strategy, case("steps_per_execution")), stack)
    recovers(under(strategy, case("gradient_accumulation_steps"), fits_in_scope=False), stack)
