"""tf-keras's saves on a really full filesystem."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from tests.storage.disks import MIB, disk_and_tmpdir, fill, mount, names, of_kind, unfill
from tests.support.children import on_stacks

# Each file's name, and whether it holds weights only.
FORMS = {
    "a.keras": False,
    "a.h5": False,
    "a.weights.h5": True,
    "old.h5": True,
    "ckpt": True,
    "saved": False,
}


def train(*callbacks, epochs, before_saves=None, model=None, **settings):
    """Returns the guard, the model, and its bias after each epoch."""
    from tests.tf_keras.models import build, fit, tf_keras

    guard, biases = MemGuard(**{"disk_reserve": 0, "log_dir": None, **settings}), {}
    model = model or build("adam")

    def end_epoch(epoch, logs):
        biases[epoch] = model.get_weights()[1]
        (before_saves or {}).get(epoch, lambda: None)()

    first = tf_keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)
    fit(model, first, *callbacks, guard, epochs=epochs)
    return guard, model, biases


def savers(folder, prefix="", **options):
    from tests.tf_keras.models import tf_keras

    return [
        tf_keras.callbacks.ModelCheckpoint(
            f"{folder}/{prefix}{name}", save_weights_only=weights_only, **options
        )
        for name, weights_only in FORMS.items()
    ]


def holds(model, path, bias):
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    model.load_weights(str(path))
    return np.array_equal(model.get_weights()[1], bias)


def size_of(folder, name):
    files = [*Path(folder).glob(f"{name}*"), *Path(folder, name).rglob("*")]
    return sum(file.stat().st_size for file in files if file.is_file())


@on_stacks("tensorflow")
def test_every_format_is_skipped_whole_on_a_full_disk(stack):
    disk, _ = disk_and_tmpdir(8 * MIB)
    from tests.tf_keras.models import tf, tf_keras

    backup = tf_keras.callbacks.BackupAndRestore(f"{disk}/backup", delete_checkpoint=False)
    after_first = []
    full = {1: lambda: (after_first.extend(names(disk)), fill(disk, 100_000))}
    guard, model, biases = train(*savers(disk, "{epoch}"), backup, epochs=2, before_saves=full)
    assert len(of_kind(guard, "save_skipped")) == len(of_kind(guard, "not_on_disk")) == 7
    assert "fills at epoch 2" in of_kind(guard, "disk_low")[0].message
    assert of_kind(guard, "unguarded") == []
    assert names(disk) == after_first
    assert all(holds(model, disk / f"1{name}", biases[0]) for name in FORMS)
    assert tf.train.latest_checkpoint(disk) == f"{disk}/1ckpt"

    unfill(disk)
    _, _, resumed = train(backup, epochs=2, model=model)
    assert list(resumed) == [1]
    assert int(model.optimizer.iterations) == 4  # Back to the first epoch's 2, and 2 more.


@pytest.mark.exhaustive
@on_stacks("tensorflow", timeout=400)
def test_healthy_saves_are_tf_keras_own_and_their_sizes_are_foreseen(stack):
    from memguard_callbacks.adapters.keras.checkpoints.plans import (
        model_form,
        trained_checkpoint_size,
        weights_form,
    )
    from tests.tf_keras.models import build, fit, tf_keras

    scaled = tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.Adam())
    for optimizer in (tf_keras.optimizers.SGD(), scaled, tf_keras.optimizers.legacy.Adam()):
        model = build(optimizer)
        forms = {n: (weights_form if only else model_form)(n) for n, only in FORMS.items()}
        sizes = {name: trained_checkpoint_size(model, form) for name, form in forms.items()}
        guard, _, biases = train(*savers("guarded"), epochs=2, model=model)
        assert [event.kind for event in guard.events] == []
        assert sizes == pytest.approx({name: size_of("guarded", name) for name in FORMS}, rel=0.1)
        assert all(holds(model, f"guarded/{name}", biases[1]) for name in FORMS)
    fit(model, *savers("plain"))
    assert names("guarded") == names("plain")
    assert Path("guarded/checkpoint").read_text() == Path("plain/checkpoint").read_text()


@pytest.mark.exhaustive
@on_stacks("tensorflow", timeout=400)
def test_an_overwrite_on_a_full_disk_leaves_a_whole_checkpoint(stack):
    disk, _ = disk_and_tmpdir(8 * MIB)
    for room in (0, 300_000):
        full = {1: lambda room=room: fill(disk, room)}
        guard, model, biases = train(*savers(disk), epochs=2, before_saves=full)
        skipped = {event.details["path"] for event in of_kind(guard, "save_skipped")}
        for name in FORMS:
            is_skipped = any(path.startswith(f"{disk}/{name}") for path in skipped)
            assert holds(model, disk / name, biases[0 if is_skipped else 1]), (room, name)
        assert not room or not skipped  # They fit in the old files' room.
        assert not [name for name in names(disk) if "tmp" in name or "temp" in name]
        unfill(disk)


@pytest.mark.exhaustive
@on_stacks("tensorflow", timeout=400)
def test_spilling_raising_and_the_best_score(stack):
    disk, _ = disk_and_tmpdir(MIB)
    spill = mount("spill", 16 * MIB)
    from tests.tf_keras.models import tf, tf_keras

    fill(disk, 100_000)
    guard, model, biases = train(*savers(disk), epochs=2, spill_dir=spill)
    assert of_kind(guard, "save_skipped") == []
    assert all(holds(model, disk / name, biases[1]) for name in FORMS)
    assert tf.train.latest_checkpoint(disk) == f"{disk}/ckpt"
    assert tf_keras.models.load_model(disk / "saved").count_params() == model.count_params()

    for saver in savers(disk, "new"):
        with pytest.raises(OSError, match="No space left") as caught:
            train(saver, epochs=1, model=model, on_disk_full="raise")
        assert caught.value.errno == errno.ENOSPC

    best = savers(disk, "best", monitor="loss", save_best_only=True)[-2]
    save = {0: lambda: model.save(disk / "bare", include_optimizer=False)}
    guard, _, _ = train(best, epochs=2, model=model, before_saves=save)
    assert best.best == np.inf
    assert "none was saved" in of_kind(guard, "not_on_disk")[0].message
    assert model.optimizer is not None
    assert not os.path.exists(disk / "bare")
    assert shutil.disk_usage(disk).free > 80_000


@pytest.mark.exhaustive
@on_stacks("tensorflow")
def test_saves_that_cannot_be_guarded_go_ahead_and_say_so(stack):
    from tests.tf_keras.models import build, tf, tf_keras

    def saver(path, **options):
        return tf_keras.callbacks.ModelCheckpoint(path, save_weights_only=True, **options)

    no_cluster = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec({}))
    with tf.distribute.MultiWorkerMirroredStrategy(no_cluster).scope():
        model = build()
    guard, _, biases = train(saver("shared"), epochs=1, model=model)
    assert "under MultiWorkerMirroredStrategy" in of_kind(guard, "unguarded")[0].message
    assert holds(model, "shared", biases[0])

    later = saver("later", options=tf.train.CheckpointOptions(enable_async=True))
    guard, model, biases = train(later, epochs=2)
    (event,) = of_kind(guard, "unguarded")
    assert "asynchronous" in event.message
    model._checkpoint.sync()
    assert holds(model, "later", biases[1])
