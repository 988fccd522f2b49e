"""The guard in real tf-keras fits, with Keras 3 loaded beside it unless a test says otherwise."""

import csv
import gc
import importlib.util
import os
import subprocess
import sys
import weakref

import numpy as np
import psutil
import pytest

from memguard_callbacks import MemGuard
from tests.storage.disks import MIB, of_kind
from tests.support.children import on_stacks, stack_environment
from tests.support.clock import Clock, guard_with
from tests.support.limits import limited
from tests.support.outcomes import largest_difference

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tf_keras"), reason="needs tf-keras")


@on_stacks("tensorflow")
def test_a_model_that_its_first_step_builds_is_saved_and_resumed(stack):
    from tests.tf_keras.models import X, tf_keras

    def train(**settings):
        tf_keras.utils.set_random_seed(0)
        model, clock = tf_keras.Sequential([tf_keras.layers.Dense(X.shape[1])]), Clock()
        model.compile("adam", "mse")
        hour = tf_keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: clock.advance(3600))
        guard = guard_with(clock, **settings)
        model.fit(X, X, batch_size=len(X), epochs=6, verbose=0, callbacks=[guard, hour])
        return model, [event.kind for event in guard.events]

    assert train(time_limit="3h")[1] == ["rescue"]
    model, events = train(resume=True)
    assert (events[0], int(model.optimizer.iterations)) == ("resume", 6)
    assert "unguarded" not in events


@on_stacks("tensorflow")
def test_a_healthy_fit_is_untouched_and_a_failed_one_says_why(stack):
    guard = MemGuard(rescue_path="rescue")  # Older than the import.
    from tests.tf_keras.models import X, ballast, build, fit, tf, tf_keras

    def train(*callbacks):
        tf_keras.utils.set_random_seed(0)
        model = build("adam", tf_keras.layers.Dropout(0.5))
        return model, fit(model, *callbacks, epochs=2, validation_data=(X, X))

    methods = dict(vars(tf_keras.Model))
    plain, expected = train()
    model, history = train(tf_keras.callbacks.CSVLogger("log.csv"), guard)
    assert all(map(np.array_equal, model.get_weights(), plain.get_weights()))
    assert {key: history[key] for key in expected} == expected
    with open("log.csv") as file:
        logged = [float(row["memguard/host_used_gib"]) for row in csv.DictReader(file)]
    assert logged == history["memguard/host_used_gib"]
    assert min(logged) > 0.05
    assert guard.events == []
    assert vars(model).keys() == vars(plain).keys()
    assert model.train_function is model.train_tf_function
    assert dict(vars(tf_keras.Model)) == methods
    assert not guard._implements_train_batch_hooks()  # Or each step would be waited for.

    model = build("sgd", ballast(per_row=512 * MIB))
    with limited(stack), pytest.raises(tf.errors.ResourceExhaustedError) as caught:
        fit(model, guard)
    assert "no other order of the step's operations needs less memory." in str(caught.value)
    assert model.train_function is model.train_tf_function
    assert dict(vars(tf_keras.Model)) == methods
    runs = guard.report().to_dict()["runs"]
    assert [(run["status"], run["step"]) for run in runs] == [("finished", 4), ("failed", 1)]
    assert len(os.listdir("memguard_logs")) == 2


@on_stacks("tensorflow")
def test_steps_that_do_not_fit_are_recovered_exactly(stack):
    from memguard_callbacks.recovery.malloc import tighten_heap
    from tests.tf_keras.models import X, fit, tf, tf_keras

    def use(*callbacks):
        tf_keras.utils.set_random_seed(0)
        layers = tf_keras.layers
        large = [layers.RepeatVector(1 << 14), layers.ReLU(), layers.GlobalAveragePooling1D()]
        norms = [layers.Reshape((2, 2, 64)), layers.BatchNormalization(), layers.Flatten()]
        model = tf_keras.Sequential([layers.Dense(256), *large, *norms])
        model.compile("sgd", lambda y, p: tf.sqrt(tf.reduce_mean((tf.cast(y, p.dtype) - p) ** 2)))
        losses = fit(model, *callbacks, batch_size=8, epochs=2, shuffle=False)["loss"]
        return [
            *model.get_weights(),
            losses,
            model.predict(X, verbose=0, callbacks=list(callbacks)),
        ]

    tighten_heap()
    tf_keras.backend.set_floatx("float64")  # In float32, the long mean alone is off by 5e-4.
    expected, guard = use(), MemGuard(log_dir=None)
    with limited(stack, headroom=224 * MIB):
        found = use(guard)
        with pytest.raises(tf.errors.ResourceExhaustedError):
            use()
    assert largest_difference(expected, found) < 1e-10
    assert [event.details["phase"] for event in guard.events] == ["training", "prediction"]


@pytest.mark.exhaustive
@on_stacks("tensorflow")
def test_a_fit_on_data_of_unknown_length_is_untouched(stack):
    from tests.tf_keras.models import X, build, tf, tf_keras

    def train(*callbacks):
        tf_keras.utils.set_random_seed(0)
        model, data = build("adam"), tf.data.Dataset.from_tensors((X, X)).repeat(3)
        model.fit(data.filter(lambda *_: True), epochs=2, verbose=0, callbacks=list(callbacks))
        return int(model.optimizer.iterations), model.get_weights()

    np.testing.assert_equal(train(MemGuard()), train())


@on_stacks("tensorflow")
def test_fused_steps_are_announced(stack):
    from tests.tf_keras.models import build, fit

    model, guard = build(), MemGuard(log_dir=None)
    model.compile("sgd", "mse", steps_per_execution=2)
    fit(model, guard)
    assert [event.kind for event in guard.events] == ["no_retry"]
    assert "steps_per_execution" in guard.events[0].message


@on_stacks("tensorflow")
def test_folds_are_reset_and_settings_stay(stack):
    from tests.tf_keras.models import X, fit, tf, tf_keras

    def draws(folds):
        tf.random.set_seed(1)
        return [float(tf.random.uniform((), seed=2)) for _ in folds]

    guard = MemGuard(log_dir=None)
    tf_keras.backend.set_learning_phase(1)
    assert draws(guard.folds(range(2))) == draws(range(2))
    assert tf_keras.backend.learning_phase() == 1
    tf_keras.mixed_precision.set_global_policy("float64")
    tf_keras.backend.set_epsilon(0.25)
    shared, kept, models = tf_keras.layers.Dense(256), [], []
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        for fold in guard.folds(range(3)):
            model = tf_keras.Sequential(
                [tf_keras.Input((256,)), shared, tf_keras.layers.Dense(256)]
            )
            model.compile("sgd", "mse", metrics=[tf_keras.metrics.MeanAbsoluteError()])
            assert tf_keras.metrics.AUC().name == "auc"
            assert (model.dtype, tf_keras.backend.epsilon()) == ("float64", 0.25)
            assert fit(model, guard)["memguard/fold_number"] == [fold + 1]
            models.append(weakref.ref(model))
            if fold == 1:
                kept.append(model)
                assert models[0]() is None
            del model
    assert [event.details["failures"] for event in of_kind(guard, "fold")] == [[]] * 3
    holders = of_kind(guard, "fold")[-1].details["holders"]
    assert [(h["variable"], h["models"]) for h in holders] == [("kept", 1), ("shared", 1)]
    assert kept[0](X).shape == X.shape


@pytest.mark.exhaustive
@on_stacks("tensorflow")
def test_a_tpu_is_not_restarted_under_a_model_that_is_held(stack):
    from tests.tf_keras.models import build, fit
    from tests.tpu.stand_in import StandInTpu

    tpu, guard = StandInTpu(), MemGuard(log_dir=None)
    with tpu.trainable_strategy().scope():
        model = build()
    fit(model, guard)
    guard.new_fold()
    assert tpu.calls == []
    assert "held by `model`" in guard.events[-1].message
    del model
    gc.collect()
    guard.new_fold()
    assert [call for call, _ in tpu.calls] == ["shutdown", "initialize"]


@pytest.mark.exhaustive
@on_stacks("tensorflow")
def test_a_leaking_fit_is_saved_and_stopped(stack):
    from tests.tf_keras.models import build, fit, tf_keras

    model, leaked, clock = build("adam"), [], Clock()
    fit(model)

    def leak(*_):
        leaked.append(np.ones(6 * MIB, "uint8"))
        clock.advance(1)

    limit = psutil.Process().memory_info().rss + 600 * MIB
    guard = guard_with(clock, host_limit=limit, rescue_path="saves/")
    leaker = tf_keras.callbacks.LambdaCallback(on_train_batch_end=leak)
    fit(model, guard, leaker, epochs=12, batch_size=1)
    (rescue,) = of_kind(guard, "rescue")
    assert int(model.optimizer.iterations) == 2 + rescue.details["step"] + 1 < 2 + 96
    saved = tf_keras.models.load_model("saves/rescue.keras")
    assert int(saved.optimizer.iterations) == 2 + rescue.details["step"]


@pytest.mark.exhaustive
@on_stacks("tensorflow")
def test_other_ways_to_run(stack):
    from tests.tf_keras.models import X, build, fit, tf, tf_keras

    model, guard = build(), guard_with(clock := Clock(), sample_seconds=1)
    slow = tf_keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: clock.pass_time(5))
    fit(model, guard, slow, tf_keras.callbacks.TensorBoard("board"), verbose=2)
    (events,) = tf.io.gfile.glob("board/train/*tfevents*")
    tags = {v.tag for e in tf.compat.v1.train.summary_iterator(events) for v in e.summary.value}
    assert {"memguard/host_used_gib", "epoch_memguard/host_used_gib"} <= tags
    assert model.evaluate(X, X, callbacks=[guard]) == model.evaluate(X, X)
    assert np.array_equal(model.predict(X, callbacks=[guard]), model.predict(X))
    unknown_length = tf.data.Dataset.from_tensors((X, X)).repeat(3).filter(lambda *_: True)
    model.compile("sgd", "mse", jit_compile=True)
    assert len(model.fit(unknown_length, epochs=2, callbacks=[guard]).epoch) == 2
    assert [run["status"] for run in guard.report().to_dict()["runs"]] == ["finished"] * 4

    import keras

    model = keras.Sequential([keras.layers.Dense(256)])
    model.compile("sgd", "mse")
    assert "memguard/host_used_gib" in fit(model, guard)
    assert [event.kind for event in guard.events] == []


@pytest.mark.exhaustive
def test_tf_dot_keras_in_legacy_mode_never_loads_keras_3():
    code = """
import sys
from memguard_callbacks import MemGuard
guard = MemGuard()
import tensorflow as tf
for _ in guard.folds(range(2)):
    model = tf.keras.Sequential([tf.keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    plain = tf.keras.models.save_model
    is_guarded = []
    check = lambda *_: is_guarded.append(tf.keras.models.save_model is not plain)
    callbacks = [guard, tf.keras.callbacks.ModelCheckpoint("a.keras")]
    callbacks.append(tf.keras.callbacks.LambdaCallback(on_epoch_end=check))
    history = model.fit(tf.ones((4, 2)), tf.ones((4, 2)), callbacks=callbacks).history
    assert history["memguard/host_used_gib"][0] > 0 and is_guarded == [True]
assert [event.kind for event in guard.events] == ["fold"], guard.events
assert guard.events[0].details["failures"] == []
assert "keras" not in sys.modules
"""
    environment = {**stack_environment("tensorflow"), "TF_USE_LEGACY_KERAS": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, timeout=300, check=True)
