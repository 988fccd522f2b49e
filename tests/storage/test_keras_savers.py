"""Orbax and KerasTuner, which save in ways of their own, on a really full filesystem."""

import errno
import os

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from tests.storage.disks import MIB, exhaustive, fill, mount, of_kind, unfill
from tests.storage.test_keras_checkpoints import X, build, fit
from tests.support.children import on_stacks


def orbax_checkpoint(disk, in_background, **options):
    import keras

    pytest.importorskip("orbax.checkpoint")
    if not hasattr(keras.callbacks, "OrbaxCheckpoint"):
        pytest.skip("this Keras has no OrbaxCheckpoint")
    return keras.callbacks.OrbaxCheckpoint(str(disk), save_on_background=in_background, **options)


def once_written(saver, action):
    def wait_and_act():
        while saver.checkpointer.is_saving_in_progress():
            os.sched_yield()
        action()

    return wait_and_act


@pytest.mark.parametrize(
    ("in_background", "leaving"),
    [(True, MIB / 4), exhaustive(True, 0), exhaustive(False, MIB / 4), exhaustive(False, 0)],
)
@on_stacks("jax")
def test_orbax_goes_on_from_the_score_on_disk(stack, in_background, leaving):
    import keras

    disk, model = mount("disk", 8 * MIB), build()
    saver = orbax_checkpoint(disk, in_background, monitor="score", mode="min", save_best_only=True)
    actions = {1: lambda: fill(disk, leaving), 2: lambda: unfill(disk)}
    before_saves = {epoch: once_written(saver, action) for epoch, action in actions.items()}
    guard, biases = fit(model, saver, epochs=3, scores=[5, 1, 3], before_saves=before_saves)
    saver.wait_until_finished()
    assert (found := (os.listdir(disk), saver.best)) == (["2"], 3), found
    assert np.array_equal(keras.saving.load_model(disk).get_weights()[1], biases[2])
    assert [event.kind for event in guard.events] == ["save_skipped", "not_on_disk"]
    assert "(score 1) are not on disk" in guard.events[-1].message


@on_stacks("jax")
def test_what_orbax_writes_after_a_save_has_failed_is_cleared_too(stack):
    disk = mount("disk", 8 * MIB)

    def write_late():
        unfill(disk)
        os.makedirs(os.path.join(disk, "1.orbax-checkpoint-tmp", "pytree"), exist_ok=True)

    actions = {1: lambda: fill(disk, 0), 2: write_late}
    fit(build(), orbax_checkpoint(disk, False), epochs=3, before_saves=actions)
    assert os.listdir(disk) == ["2"]


@pytest.mark.parametrize(
    ("in_background", "policy"),
    [(True, "raise"), (False, "skip"), exhaustive(True, "skip"), exhaustive(False, "raise")],
)
@on_stacks("jax")
def test_orbax_ends_on_a_full_disk_with_its_last_step_whole(stack, in_background, policy):
    import keras

    disk = mount("disk", 1.5 * MIB)
    saver = orbax_checkpoint(disk, in_background)
    if policy == "raise":
        with pytest.raises(OSError, match="No space") as caught:
            fit(build(), saver, epochs=3, on_disk_full=policy)
        assert caught.value.errno == errno.ENOSPC
    else:
        guard, biases = fit(build(), saver, epochs=3)
        assert "the last 2 saves were skipped" in of_kind(guard, "not_on_disk")[0].message
        assert np.array_equal(keras.saving.load_model(disk).get_weights()[1], biases[0])
    assert os.listdir(disk) == ["0"]


@pytest.mark.parametrize("spills", [False, exhaustive(True)])
@on_stacks("tensorflow")
def test_a_tuner_ranks_only_trials_whose_weights_load(stack, spills):
    keras_tuner = pytest.importorskip("keras_tuner")
    import keras

    disk, spill = mount("disk", 2.7 * MIB), mount("spill", 8 * MIB)
    guard = MemGuard(log_dir=None, disk_reserve=0, spill_dir=spill if spills else None)

    def build_trial(choices):
        return build(keras.optimizers.SGD(choices.Choice("rate", [0.001, 0.01, 0.1])))

    tuner = keras_tuner.GridSearch(build_trial, "val_loss", directory=disk)
    tuner.search(X, X, validation_data=(X, X), epochs=2, verbose=0, callbacks=[guard])
    trials = list(tuner.oracle.trials.values())
    assert [trial.status for trial in trials][1:] == [
        "COMPLETED",
        "COMPLETED" if spills else "FAILED",
    ]
    best = tuner.oracle.get_best_trials()[0]
    assert tuner.get_best_models()[0].evaluate(X, X, verbose=0) == pytest.approx(best.score)
    assert of_kind(guard, "save_spilled" if spills else "save_skipped")
    assert spills or "could not load the weights" in trials[2].message
