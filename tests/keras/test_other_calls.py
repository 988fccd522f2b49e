"""`evaluate` and `predict` are guarded where people don't pass callbacks."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

from tests.keras.limits import real_limit
from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.limits import MIB, host_headroom
from tests.support.outcomes import largest_difference, new_guard


def phases(guard):
    return {event.details["phase"] for event in guard.events if event.kind == "split"}


def compiled(**options):
    import keras

    from tests.support.keras_jobs import Wide, crossentropy, mlp

    keras.utils.set_random_seed(0)
    model = mlp(costly=Wide, **options)
    model.compile("sgd", crossentropy())
    return model


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_a_fit_covers_the_calls_that_its_callbacks_make(stack):
    import keras

    from tests.support.keras_jobs import table

    x, y = table(32)

    class Scores(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            seen.append(
                self.model.predict(x, verbose=0).sum() + self.model.evaluate(x, y, verbose=0)
            )

    seen, guard, before = [], new_guard(), keras.callbacks.CallbackList.set_model
    compiled(fails_in="evaluation").fit(
        x, y, epochs=2, shuffle=False, verbose=0, callbacks=[Scores()]
    )
    model = compiled(fails_in="evaluation")
    with real_limit(stack):
        model.fit(x, y, epochs=2, shuffle=False, verbose=0, callbacks=[Scores(), guard])
    np.testing.assert_allclose(seen[2:], seen[:2], atol=1e-5)
    assert phases(guard) == {"validation", "prediction"}
    assert len(guard.report().runs) == 1
    assert keras.callbacks.CallbackList.set_model is before


@on_stacks("torch")
def test_an_error_that_a_callback_catches_does_not_end_the_run(stack):
    import keras

    from tests.support.keras_jobs import table

    def predict_wrongly(*_):
        with pytest.raises(ValueError, match="shape"):
            model.predict(np.ones((2, 5)), verbose=0)

    model, guard = compiled(fails_in=None), new_guard()
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=predict_wrongly), guard]
    model.fit(*table(), epochs=2, verbose=0, callbacks=callbacks)
    assert [run.status for run in guard.report().runs] == ["finished"]


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_protect_guards_every_later_call(stack):
    from tests.support.keras_jobs import table

    def use(model):
        model.fit(*table(32), shuffle=False, verbose=0)
        return model.evaluate(*table(32), verbose=0), model.predict(table(32)[0], 32, 0)

    expected, guard = use(compiled()), new_guard()
    with real_limit(stack):
        found = use(guard.protect(compiled()))
    for wanted, value in zip(expected, found, strict=True):
        np.testing.assert_allclose(value, wanted, atol=1e-5)
    assert phases(guard) == {"training", "test", "prediction"}


@on_stacks("torch")
def test_protect_leaves_the_model_as_it_was(stack):
    from tests.support.keras_jobs import table

    guard, own, model = new_guard(), new_guard(), compiled(fails_in=None)
    attributes = set(vars(model))
    assert set(vars(guard.protect(guard.protect(model)))) == attributes
    model.fit(*table(), verbose=0, callbacks=[guard])
    model.fit(*table(), verbose=0, callbacks=[own])
    pickle.loads(pickle.dumps(model)).fit(*table(), verbose=0)
    assert (len(guard.report().runs), len(own.report().runs)) == (1, 1)
    reference, model = weakref.ref(model), None
    gc.collect()
    assert reference() is None


def test_protect_says_what_it_takes():
    with pytest.raises(TypeError, match=r"takes a torch.nn.Module or a Keras model.*type str"):
        new_guard().protect("model")


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_predictions_that_fit_only_once_are_returned(stack):
    import keras

    from memguard_callbacks.recovery.malloc import tighten_heap

    tighten_heap()
    inputs = keras.Input((1,))
    model = keras.Model(
        inputs, {"wide": abs(keras.layers.RepeatVector(1 << 16)(inputs)), "own": inputs * 2}
    )
    x = np.arange(1600, dtype="float32")[:, None]  # 400 MiB of predictions
    model.predict(x[:32], verbose=0)
    with host_headroom(650 * MIB):
        with pytest.raises(Exception, match=r"(?i)allocat|OOM"):
            model.predict(x, verbose=0)
        gc.collect()
        found = (guard := new_guard()).protect(model).predict(x, verbose=0)
    assert type(found["wide"]) is np.ndarray
    np.testing.assert_array_equal(found["wide"][:, ::4096, 0], np.tile(x, 16))
    np.testing.assert_array_equal(found["own"], 2 * x)
    assert "offload" in [event.kind for event in guard.events]


@on_stacks("tensorflow", pytest.param("jax", marks=pytest.mark.exhaustive))
def test_a_model_can_be_saved_and_copied_between_recovered_steps(stack):
    import keras

    from tests.keras.plans import looping, run_with
    from tests.support.keras_jobs import job, mlp, table

    class Copying(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch:  # The first step has been recovered.
                self.model.save("model.keras")
                saved = keras.saving.load_model("model.keras")
                twins = saved, copy.deepcopy(self.model), pickle.loads(pickle.dumps(self.model))
                seen.extend(twin.get_weights() for twin in twins)

    def run(callbacks, rows=64):
        return job(lambda: mlp(fails_in=None), lambda: first(rows), {"epochs": 1})(callbacks)

    def first(rows):
        return tuple(array[:rows] for array in table())

    seen = []
    run_with(lambda callbacks: run([*callbacks, Copying()]), looping())
    expected = run([], rows=32).weights
    assert [largest_difference(expected, found) < 1e-6 for found in seen] == [True] * 3
