"""Memory runs out outside a Keras step, or fills up. Each advised fix is then run."""

import os
import shutil
import signal
import sys

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.report.report import Report
from tests.causes.support import MIB, dies, on_keras, survives
from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.limits import BALLAST_PER_ROW, HEADROOM
from tests.support.outcomes import KEPT_ALIVE

X = np.ones((4096, 4), "float32")


def build(keras, *layers, **options):
    """By default 64 KiB of output a row."""
    model = keras.Sequential([keras.Input((4,)), *(layers or [keras.layers.Dense(1 << 14)])])
    model.compile("sgd", "mse", **options)
    return model


def fit(model, *callbacks, **options):
    return model.fit(X[:8], X[:8, :1], 4, verbose=0, callbacks=list(callbacks), **options)


def predicting(keras, squeeze_in, mebibytes, rows, slice_rows=None):
    """A batch's output takes 64 MiB, so a failure leaves room for compilers, which would abort."""
    model = build(keras, keras.layers.RepeatVector(1 << 20), keras.layers.Activation("relu"))
    model.predict(X[:8], 4, 0)

    def run(guard, squeeze):
        limit = keras.callbacks.Callback()
        setattr(limit, squeeze_in, lambda *_, **__: squeeze(mebibytes))
        for x in np.split(X[:rows], rows // (slice_rows or rows)):
            model.predict(x, 4, 0, callbacks=[guard, limit]).max()

    return run


@on_keras("jax")
def test_the_join_of_predictions_is_named(stack, library):
    keras = pytest.importorskip(library)
    survives(predicting(keras, "on_predict_end", 200, 16))
    full = shutil.disk_usage(".")._replace(free=0)
    shutil.disk_usage = lambda _: full
    words = dies(predicting(keras, "on_predict_end", 200, 16), "outputs")
    assert "ran out joining their outputs (256.0 MiB)" in words
    assert "1. Predict slice by slice" in words
    assert Report.of_folder("memguard_logs").runs[-1].status == "failed"
    survives(predicting(keras, "on_predict_end", 200, 16, slice_rows=4))


@on_keras("torch")
def test_gathered_predictions_are_named(stack, library):
    keras = pytest.importorskip(library)
    # With the retry, every step may fit, and then it is the join that fails.
    words = dies(predicting(keras, "on_predict_begin", 440, 40), "outputs", retry_oom=False)
    assert "The predictions gathered so far take " in words
    survives(predicting(keras, "on_predict_begin", 440, 40, slice_rows=4))


@on_keras(*KERAS_STACKS, "tf_keras")
def test_a_prediction_has_ended_when_it_returns_and_leaves_no_trace(stack, library):
    keras = pytest.importorskip(library)
    model, statuses = build(keras), []
    utils = sys.modules[f"{library}.src.utils.traceback_utils"]
    tidy = utils._process_traceback_frames

    def note_status(frame, event, function):
        if event == "call" and frame.f_code.co_name == "map_structure_up_to":
            statuses.append(Report.of_folder("memguard_logs").runs[-1].status)

    watch = keras.callbacks.Callback()
    watch.on_predict_end = lambda logs=None: sys.setprofile(note_status)
    model.predict(X[:8], 4, 0, callbacks=[MemGuard(), watch])
    sys.setprofile(None)
    assert set(statuses) == {"running"}
    assert Report.of_folder("memguard_logs").runs[-1].status == "finished"
    assert utils._process_traceback_frames is tidy


@on_stacks("torch")
def test_a_kill_during_the_join_is_not_reported_as_finished(stack):
    import keras

    if (child := os.fork()) == 0:
        np.concatenate = lambda arrays: os.kill(os.getpid(), signal.SIGKILL)
        build(keras).predict(X[:8], 4, 0, callbacks=[MemGuard()])
        os._exit(0)
    os.waitpid(child, 0)
    assert Report.of_folder("memguard_logs").runs[-1].status == "killed"


def costly_model(keras):
    """32 rows don't fit in HEADROOM, and 4 do."""
    if keras.__name__ == "tf_keras":
        from tests.tf_keras.models import ballast

        costly = ballast(BALLAST_PER_ROW)
    else:
        from tests.support.keras_jobs import Ballast

        costly = Ballast()
    KEPT_ALIVE.append(model := build(keras, costly, keras.layers.Dense(1)))
    return model


@on_keras("torch")
def test_a_callbacks_own_predict_is_named(stack, library):
    keras = pytest.importorskip(library)

    def job(score):
        def run(guard, squeeze):
            class Score(keras.callbacks.Callback):
                def on_epoch_end(self, epoch, logs=None):
                    squeeze(HEADROOM // MIB)
                    score(other, guard)

            other = costly_model(keras)  # The fit's own model would be covered.
            fit(costly_model(keras), Score(), guard)

        return run

    rows = X[:32]
    words = dies(job(lambda model, guard: model.predict(rows, 32, 0)), "model_call")
    assert "in the `predict` that `Score.on_epoch_end` calls" in words
    assert "a smaller batch_size" in words
    survives(job(lambda model, guard: model.predict(rows, 4, 0)))
    assert "guard.protect(model)" in words
    if library == "keras":  # Only splitting the step shrinks ballast, and tf-keras can't.
        protected = job(lambda model, guard: guard.protect(model).predict(rows, 32, 0))
        survives(protected, MemGuard(split_step="last"))
    if stack != "jax":  # Its ballast costs nothing outside a compiled step.
        words = dies(job(lambda model, guard: model(rows)), "model_call")
        assert "`Score.on_epoch_end` runs the model itself" in words


@pytest.mark.parametrize("task", ["fit", "evaluate", "predict"])
@on_stacks("jax")
def test_a_steps_late_error_is_not_blamed_on_what_reads_its_result(stack, task):
    import keras

    def job(guard, squeeze):
        data = (X[:32],) if task == "predict" else (X[:32], X[:32, :1])
        squeeze(HEADROOM // MIB)
        getattr(costly_model(keras), task)(*data, batch_size=32, callbacks=[guard])

    assert "smaller batch" in dies(job, "activations", retry_oom=False)


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_a_callback_that_keeps_arrays_is_named(stack):
    import keras

    def job(guard, squeeze):
        class Keep(keras.callbacks.Callback):
            def __init__(self):
                self.images = []

            def on_train_batch_end(self, batch, logs=None):
                squeeze(300)  # What is left after four is too little for a fifth, and fits a step.
                self.images.append(np.ones(64 * MIB, "uint8"))

        model = build(keras, keras.layers.Dense(1))
        model.fit(X[:256], X[:256, :1], 4, verbose=0, callbacks=[guard, Keep()])

    assert "`Keep.images`, a list, has" in dies(job, "hook", "kept")


@on_keras("torch", "tf_keras")
def test_a_metric_and_a_plain_hook_are_named(stack, library):
    keras = pytest.importorskip(library)

    def metric_job(guard, squeeze):
        class Pairs(keras.metrics.MeanAbsoluteError):
            is_armed = False

            def result(self):
                if self.is_armed:
                    squeeze(100)
                    np.empty((1 << 14, 1 << 14))
                return super().result()

        def arm(batch, logs):
            Pairs.is_armed = batch == 1  # The last step is over.

        model = build(keras, keras.layers.Dense(1), metrics=[Pairs(name="pairs")])
        fit(model, guard, keras.callbacks.LambdaCallback(on_batch_end=arm))

    words = dies(metric_job, "metric")
    assert "`result` of the metric `pairs` (Pairs)" in words
    assert "destroyed" not in words

    def hook_job(guard, squeeze):
        def plot(epoch, logs):
            squeeze(100)
            np.empty((1 << 14, 1 << 14))

        hook = keras.callbacks.LambdaCallback(on_epoch_end=plot)
        fit(build(keras, keras.layers.Dense(1)), guard, hook)

    assert "in `plot`, which is not part of a step" in dies(hook_job, "hook")


def large_model(keras, layers, width):
    """Each frozen layer takes 4 * width**2 bytes."""
    options = {"trainable": False, "kernel_initializer": "zeros"}
    frozen = [keras.layers.Dense(width, **options) for _ in range(layers + 1)]
    return build(keras, *frozen, keras.layers.Dense(1))


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_a_save_is_named_though_its_error_is_about_a_closed_file(stack):
    import keras

    model = large_model(keras, 12, 1536)

    def job(path, mebibytes, **options):
        def run(guard, squeeze):
            limit = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: squeeze(mebibytes))
            fit(model, guard, limit, keras.callbacks.ModelCheckpoint(path, **options))

        return run

    words = dies(job("model.keras", 60), "save")
    assert "while saving a checkpoint. No batch size" in words
    assert "save_weights_only=True" in words
    survives(job("model.weights.h5", 60, save_weights_only=True))


@on_keras("tensorflow")
def test_a_load_is_named(stack, library):
    keras = pytest.importorskip(library)
    model = large_model(keras, 1, 4096)
    fit(model)
    model.save_weights("best.weights.h5")

    def job(frees):
        def run(guard, squeeze):
            class Reload(keras.callbacks.Callback):
                def on_train_end(self, logs=None):
                    spare = np.empty(300 * MIB, "uint8")
                    squeeze(30)
                    if frees:
                        del spare
                    self.model.load_weights("best.weights.h5")

            fit(model, guard, Reload())

        return run

    words = dies(job(False), "load")
    assert "while loading a checkpoint" in words
    assert "1. Free memory first" in words
    survives(job(True))


@on_stacks("torch")
def test_an_error_of_the_loader_is_seen(stack):
    import keras

    def job(guard, squeeze):
        class Rows(keras.utils.PyDataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                if index == 6:
                    squeeze(100)
                    np.empty(200 * MIB, "uint8")
                return X[:4], X[:4, :1]

        build(keras).fit(Rows(), shuffle=False, verbose=0, callbacks=[guard])

    assert "while reading the data" in dies(job, "data")


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_one_long_row_is_not_taken_for_growth(stack):
    import keras

    from tests.support.keras_jobs import Ballast

    # Compilers need room of their own. In both, the model takes more than half as much as is left.
    width, room = (2048, 150) if stack == "torch" else (4096, 600)

    class ByLength(Ballast):
        def call(self, x, training=False):
            self.fails_in = "forward" if x.shape[1] == 9 else None
            return super().call(x, training)

    def job(guard, squeeze):
        layers = keras.layers
        large = [layers.Dense(width, kernel_initializer="zeros") for _ in range(3)]
        middle = [ByLength(per_row=2000 * MIB), layers.GlobalAveragePooling1D(), *large]
        model = keras.Sequential([keras.Input((None, 4)), *middle, layers.Dense(1)])
        KEPT_ALIVE.append(model)
        model.compile("adam", "mse", run_eagerly=stack == "tensorflow")
        rows = ((np.ones((2, n, 4), "float32"), X[:2, :1]) for n in (3, 4, 4, 4, 4, 9))
        limit = keras.callbacks.Callback()
        limit.on_batch_end = lambda batch, logs: batch == 4 and squeeze(room)
        model.fit(rows, verbose=0, shuffle=False, callbacks=[guard, limit])

    assert "5 earlier steps ran, but this one" in dies(job, "activations", split_step="last")
