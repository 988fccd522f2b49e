"""What a fit on TensorFlow keeps outside its weights' file: its graphs and its replicas' state."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.children import on_stacks
from tests.support.clock import Clock, guard_with
from tests.support.machine import end_script, run_program

ROWS, LENGTHS = (6, 6, 10, 6, 14, 10), (3, 5, 7, 3, 5, 3)


def two_fits(replicas, stop_in=None, is_guarded=True, has_own_step=False):
    """Fit one compiled model twice, on batches of several shapes. Returns None if it stops."""
    import keras
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.get_strategy()
    if replicas == 2:
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    keras.utils.set_random_seed(0)
    rng, clock, steps = np.random.default_rng(0), Clock(), []
    xs = [rng.normal(size=(*shape, 4)).astype("f") for shape in zip(ROWS, LENGTHS, strict=True)]

    class Padded(keras.utils.PyDataset):
        def __init__(self, batches):
            super().__init__()
            self.batches = batches

        def __len__(self):
            return len(self.batches)

        def __getitem__(self, index):
            return {"x": self.batches[index]}, self.batches[index][:, 0, :1]

    class Uncallable(keras.Model):
        """Only its own steps build its layers."""

        def __init__(self):
            super().__init__()
            self.inner, self.built = keras.Sequential(layers()), True

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                logs = self.test_step(batch, training=True)
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(logs["loss"], weights), weights)
            return logs

        def test_step(self, batch, training=False):
            found = self.inner(batch[0]["x"], training=training)
            return {"loss": tf.reduce_mean((found - batch[1]) ** 2)}

    def layers():
        kinds = keras.layers
        first = kinds.Dense(8), kinds.BatchNormalization(), kinds.Dropout(0.2)
        return [*first, kinds.GlobalAveragePooling1D(), kinds.Dense(1)]

    def count(batch, logs):
        clock.advance(9 * 3600 * (len(steps) == stop_in))
        steps.append(None)

    with strategy.scope():
        x = keras.Input((None, 4), name="x")
        stacked = keras.Sequential(layers())
        model = Uncallable() if has_own_step else keras.Model({"x": x}, stacked(x))
        model.compile(keras.optimizers.Adam(0.1), "mse", jit_compile=False)
    guards = [guard_with(clock, time_limit="8h", resume=True)] * is_guarded
    callbacks = [*guards, keras.callbacks.LambdaCallback(on_train_batch_begin=count)]
    histories = []
    for batches in (xs, xs[2:]):
        options = {"validation_data": Padded(batches[:3]), "shuffle": False, "verbose": 0}
        histories.append(model.fit(Padded(batches), callbacks=callbacks, **options).history)
        if guards and guards[0].stopped:
            return None
    end_script()
    return model.get_weights(), [[each["loss"], each["val_loss"]] for each in histories]


def outcome(*arguments, **options):
    ending = run_program(lambda: two_fits(*arguments, **options))
    assert ending.status == 0, ending.result
    return ending.result


@pytest.mark.parametrize("replicas", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
@on_stacks("tensorflow")
def test_a_fit_that_resumes_on_a_batch_of_another_shape_ends_the_same(stack, replicas):
    assert outcome(replicas, stop_in=1) is None
    np.testing.assert_equal(outcome(replicas), outcome(replicas, is_guarded=False))


@pytest.mark.parametrize("stop_in", [pytest.param(1, marks=pytest.mark.exhaustive), 7])
@on_stacks("tensorflow")
def test_a_model_that_only_its_own_step_builds_resumes(stack, stop_in):
    assert outcome(1, stop_in, has_own_step=True) is None
    expected = outcome(1, is_guarded=False, has_own_step=True)
    np.testing.assert_equal(outcome(1, has_own_step=True), expected)


@pytest.mark.exhaustive
@on_stacks("tensorflow")
def test_a_fit_after_one_that_was_restored_at_its_end_has_its_graphs(stack):
    assert outcome(1, stop_in=6) is None
    for second in Path("memguard_logs").glob("rescue-2*"):  # As if killed before any save.
        shutil.rmtree(second) if second.is_dir() else second.unlink()
    np.testing.assert_equal(outcome(1), outcome(1, is_guarded=False))
