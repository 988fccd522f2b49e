"""The restart of a TensorFlow TPU between folds, against a stand-in."""

import gc
import weakref

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.tpu import TpuError
from tests.folds.training import X, events_of, fit, weights_of
from tests.support.children import on_stacks

RESTART = [("shutdown", "local"), ("initialize", "local")]


def start():
    from tests.tpu.stand_in import StandInTpu

    tpu = StandInTpu()
    return tpu, tpu.trainable_strategy(), MemGuard(log_dir=None)


def build():
    import keras

    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])


@on_stacks("tensorflow")
def test_kept_models_give_their_weights_and_refuse_to_run(stack):
    import keras

    tpu, strategy, guard = start()
    tpu.trainable_strategy("unused")
    on_host, models, weights, on_tpu = build(), [], [], []

    def expect_nothing_on_the_tpu():
        assert not any(variable() is not None for variable in on_tpu)

    tpu.effects["shutdown"] = expect_nothing_on_the_tpu
    for _ in guard.folds(range(2)):
        with strategy.scope():
            models.append(fit(stack, [guard]))
        weights.append(weights_of(models[-1]))
        on_tpu.append(weakref.ref(models[-1].weights[0].value))
    assert tpu.calls == RESTART
    (event,) = guard.events
    assert event.details["tpu_restarted"]
    assert "models still held keep their weights" in event.message
    assert list(map(weights_of, models)) == weights

    dead = models[0]
    for use in (dead, dead.predict, dead.fit, dead.evaluate, dead.layers[0]):
        with pytest.raises(RuntimeError, match=r"(?s)restarted the TPU.*set_weights"):
            use(X)
    dead.save("fold.keras")
    with strategy.scope():
        revived = keras.saving.load_model("fold.keras")
    assert weights_of(revived) == weights[0]
    assert revived.predict(X, verbose=0).shape == on_host(X).shape

    reference = weakref.ref(dead)
    del dead, use, models[0]
    gc.collect()
    assert reference() is None


@on_stacks("tensorflow")
def test_the_real_strategy_is_found_unaided_and_its_scope_goes_on_working(stack):
    import tensorflow as tf

    from tests.tpu.stand_in import StandInTpu

    tpu, guard = StandInTpu(), MemGuard(log_dir=None)
    strategy = tf.distribute.TPUStrategy(tpu.Resolver("local"))
    with strategy.scope():
        old = build()
        assert strategy.extended.variable_created_in_scope(old.weights[0].value)
        weights = weights_of(old)
        guard.new_fold()
        assert not strategy.extended.variable_created_in_scope(old.weights[0].value)
    guard.new_fold()
    with strategy.scope():
        new = build()
    new.set_weights(old.get_weights())
    assert strategy.extended.variable_created_in_scope(new.weights[0].value)
    assert weights_of(new) == weights
    assert tpu.calls[1:] == RESTART * 2


@on_stacks("tensorflow")
def test_a_failed_restart_raises_with_its_cause_and_keeps_the_weights(stack):
    import tensorflow as tf

    from tests.tpu.stand_in import raising

    tpu, strategy, guard = start()
    with strategy.scope():
        model = build()
    weights = weights_of(model)
    cause = tf.errors.UnavailableError(None, None, "Socket closed")
    tpu.effects["initialize"] = raising(cause)
    with pytest.raises(TpuError, match=r"could not be restarted.*Socket closed") as caught:
        list(guard.folds(range(2)))
    assert caught.value.__cause__ is cause
    assert weights_of(model) == weights


@on_stacks("tensorflow")
def test_nothing_is_shut_down_while_it_would_destroy_what_the_user_holds(stack):
    import tensorflow as tf

    from tests.tpu.stand_in import raising

    tpu, strategy, guard = start()
    with strategy.scope():
        model, counter = build(), tf.Variable(3.0)
    guard.new_fold()
    assert not guard.events[0].details["tpu_restarted"]
    assert "destroy tensors held by `counter`" in guard.events[0].message
    del counter

    model.weights[-1].value.numpy = raising(MemoryError())
    with pytest.raises(TpuError, match="could not be copied to the host"):
        guard.new_fold()
    assert tpu.calls == []
    assert np.isfinite(model(X)).all()


@on_stacks("tensorflow")
def test_a_plain_fit_on_a_tpu_is_told_about_folds_at_once(stack):
    tpu, strategy, guard = start()
    with strategy.scope():
        fit(stack, [guard])
    (advice,) = events_of(guard, "use_folds")
    assert "guard.folds" in advice.message
    assert tpu.calls == []
