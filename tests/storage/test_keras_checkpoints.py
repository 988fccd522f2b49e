import copy
import errno
import functools
import gc
import itertools
import json
import os
import pickle
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from tests.storage.disks import (
    MIB,
    die_before_operation,
    disk_and_tmpdir,
    exhaustive,
    fill,
    in_a_fork,
    in_a_new_python,
    mount,
    names,
    of_kind,
    unfill,
)
from tests.support.children import on_stacks

# Saving is the same code on every backend, so the quickest one takes the finer points.
on_one_backend = on_stacks("torch")
X = np.ones((8, 512), "float32")


def build(optimizer="sgd"):
    """A model whose weights take 1 MiB."""
    import keras

    if keras.backend.backend() != "tensorflow":
        sys.modules.setdefault("tensorflow", None)  # Keras would import it, which takes seconds.
    layer = keras.layers.Dense(512, kernel_initializer=keras.initializers.GlorotUniform(seed=0))
    model = keras.Sequential([keras.Input((512,)), layer])
    model.compile(optimizer, "mse")
    return model


def checkpoint(path, **options):
    import keras

    weights_only = str(path).endswith(".weights.h5")
    return keras.callbacks.ModelCheckpoint(path, save_weights_only=weights_only, **options)


def best_checkpoint(path):
    return checkpoint(path, monitor="score", mode="min", save_best_only=True)


def at_epoch_end(function):
    import keras

    return keras.callbacks.LambdaCallback(on_epoch_end=function)


def fit(model, *callbacks, epochs, scores=None, before_saves=None, **settings):
    """Returns the guard, and the model's bias after each epoch."""
    guard, biases = MemGuard(**{"disk_reserve": 0, "log_dir": None, **settings}), {}

    def end_epoch(epoch, logs):
        biases[epoch] = first.model.get_weights()[1]
        logs["score"] = scores[epoch] if scores else 0
        (before_saves or {}).get(epoch, lambda: None)()

    first = at_epoch_end(end_epoch)
    model.fit(X, X, batch_size=4, epochs=epochs, verbose=0, callbacks=[first, *callbacks, guard])
    return guard, biases


def bias_in(path):
    model = build()
    model.load_weights(path)
    return model.get_weights()[1]


def holds(path, bias):
    return np.array_equal(bias_in(path), bias)


@on_stacks("jax", exhaustive("tensorflow"), exhaustive("torch"))  # JAX holds its weights apart.
def test_skips_keep_the_best_score_true(stack):
    disk, tmpdir = disk_and_tmpdir(12 * MIB)
    endings = (".keras", ".weights.h5", ".h5")
    savers = [best_checkpoint(disk / f"{{epoch}}{ending}") for ending in endings]
    guard, biases = fit(
        build(),
        *savers,
        epochs=4,
        scores=[5, 1, 6, 4],
        before_saves={1: lambda: fill(disk, MIB / 2), 2: lambda: unfill(disk)},
    )
    assert names(disk) == sorted(f"{epoch}{ending}" for epoch in (1, 4) for ending in endings)
    assert all(holds(disk / f"4{ending}", biases[3]) for ending in endings)
    assert [saver.best for saver in savers] == [4, 4, 4]
    skips = of_kind(guard, "save_skipped")
    assert [skip.details["path"] for skip in skips] == [str(disk / f"2{e}") for e in endings]
    assert skips[0].details["free_bytes"] == MIB / 2
    assert skips[0].details["needed_bytes"] == (disk / "1.keras").stat().st_size
    closing = [event.message for event in of_kind(guard, "not_on_disk")]
    assert len(closing) == 3
    assert "best weights (score 1) are not on disk" in closing[0]
    assert not [name for name in names(tmpdir) if not name.endswith(".py")]  # Not AutoGraph's.


@on_stacks("torch", exhaustive("tensorflow"), exhaustive("jax"))
def test_a_healthy_run_is_unchanged_and_leaves_no_trace(stack):
    import h5py
    import keras

    owners = (keras.Model, keras.saving, keras.callbacks.ModelCheckpoint, h5py.File)
    before = [dict(vars(owner)) for owner in owners]
    runs = []
    for check_disk in (False, True):
        model, saver = build("adam"), checkpoint(f"{check_disk}/a.weights.h5", save_freq=1)
        guard, _ = fit(model, saver, epochs=2, check_disk=check_disk)
        runs.append((bias_in(saver.filepath).tobytes(), set(vars(model)), set(vars(saver))))
    assert runs[0] == runs[1]
    assert guard.events == []
    assert names("True") == ["a.weights.h5"]
    for owner, attributes in zip(owners, before, strict=True):
        assert all(vars(owner)[name] is value for name, value in attributes.items())


@on_one_backend
def test_copies_made_in_mid_run_are_their_own(stack):
    model, saver, copies = build(), checkpoint("a.keras"), []

    def take_copies(epoch, logs):
        copies.extend([pickle.loads(pickle.dumps(saver)).model, copy.deepcopy(model)])

    _, biases = fit(model, saver, at_epoch_end(take_copies), epochs=2)
    for early_copy in copies[:2]:
        early_copy.save("copy.keras")
        assert holds("copy.keras", biases[0])


@pytest.mark.parametrize("name", ["best.keras", "best.weights.h5", "best.h5"])
@on_one_backend
def test_an_overwrite_needs_room_for_one_copy(stack, name):
    disk, tmpdir = disk_and_tmpdir(1.5 * MIB)
    guard, biases = fit(build(), checkpoint(disk / name), epochs=3)
    assert holds(disk / name, biases[2])
    assert [event.kind for event in guard.events] == ["unsafe_overwrite"]
    assert (names(disk), names(tmpdir)) == ([name], [])


@on_one_backend
def test_raise(stack):
    import keras

    disk, _ = disk_and_tmpdir(1.5 * MIB)
    saver, save = best_checkpoint(disk / "{epoch}.keras"), keras.Model.save
    with pytest.raises(OSError, match=r"2\.keras") as raised:
        fit(build(), saver, epochs=3, scores=[3, 2, 1], on_disk_full="raise")
    assert (raised.value.errno, saver.best, names(disk)) == (errno.ENOSPC, 3, ["1.keras"])
    assert keras.Model.save is save


@on_one_backend
def test_a_save_after_a_failed_fit_is_not_skipped(stack):
    disk, _ = disk_and_tmpdir(MIB / 2)
    model = build()
    model.train_step = lambda data: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(model, epochs=1)
    with pytest.raises(OSError, match="No space left"):
        model.save(disk / "a.keras")


@on_one_backend
def test_saves_from_the_users_own_callback(stack):
    import keras

    disk, _ = disk_and_tmpdir(12 * MIB)
    model, other = build(), build()

    def save(epoch, logs):
        model.save(disk / f"{epoch}.keras")
        model.save(disk / f"{epoch}-folder", zipped=False)
        model.save_weights(filepath=disk / f"{epoch}.weights.json", max_shard_size=0.000978)
        keras.saving.save_model(model, disk / f"{epoch}-api.keras")
        other.save_weights(disk / f"{epoch}-other.weights.h5")
        thread = threading.Thread(target=model.save, args=[disk / f"{epoch}-thread.keras"])
        thread.start()
        thread.join()

    guard, biases = fit(model, at_epoch_end(save), epochs=2, before_saves={1: lambda: fill(disk)})
    assert len(of_kind(guard, "save_skipped")) == 6
    assert [name for name in names(disk) if not name.startswith("0")] == []
    assert "0_00001.weights.h5" in names(disk)
    for name in ("0.keras", "0.weights.json", "0-api.keras", "0-thread.keras"):
        assert holds(disk / name, biases[0])
    assert np.array_equal(keras.saving.load_model(disk / "0-folder").get_weights()[1], biases[0])


@on_one_backend
def test_shards_with_a_name_that_is_not_ascii(stack):
    model = build()
    save = at_epoch_end(lambda *_: model.save_weights("模型.weights.json", max_shard_size=0.000978))
    _, biases = fit(model, save, epochs=1)
    assert holds("模型.weights.json", biases[0])


@on_one_backend
def test_mistakes_get_keras_own_errors(stack):
    model = build()

    def save(epoch, logs):
        with pytest.raises(ValueError, match=r"filepath=a\.txt"):
            model.save("a.txt")
        with pytest.raises(FileNotFoundError, match=r"'missing/a\.keras'"):
            model.save("missing/a.keras")
        Path("a.keras").write_text("mine")
        sys.stdin = open("answer")  # noqa: SIM115
        model.save("a.keras", overwrite=False)

    Path("answer").write_text("n\n")
    fit(model, at_epoch_end(save), epochs=1)
    assert (names("."), Path("a.keras").read_text()) == (["a.keras", "answer"], "mine")


@on_one_backend
def test_an_overestimate_refuses_no_save(stack):
    disk, _ = disk_and_tmpdir(MIB / 4)
    model = build()
    model.layers[0].save_own_variables = lambda store: store.__setitem__("0", np.ones(3))
    guard, _ = fit(model, checkpoint(disk / "{epoch}.weights.h5"), epochs=3)
    assert len(names(disk)) == 3
    assert [event.kind for event in guard.events][:1] == ["disk_low"]
    assert not of_kind(guard, "save_skipped")


def fill_the_disk_in_mid_write():
    disk, _ = disk_and_tmpdir(4 * MIB)
    import keras

    model = keras.Sequential([keras.Input((512,)), *(keras.layers.Dense(n) for n in [32] * 40)])
    model.add(keras.layers.Dense(512))
    model.compile("sgd", "mse")
    layer = model.layers[20]
    save_layer = layer.save_own_variables
    layer.save_own_variables = lambda store: (fill(disk), save_layer(store))

    guard, _ = fit(model, checkpoint(disk / "a.weights.h5"), epochs=1)
    assert (len(of_kind(guard, "save_skipped")), names(disk)) == (1, [])


@on_one_backend
def test_a_disk_that_fills_inside_hdf5_skips_the_save(stack):
    dropped = []
    sys.unraisablehook = dropped.append
    fill_the_disk_in_mid_write()
    gc.collect()
    assert dropped == []


@pytest.mark.exhaustive
@in_a_new_python
def test_a_disk_that_fills_inside_hdf5_does_not_crash_the_process_as_it_exits():
    sys.modules["tensorflow"] = None
    fill_the_disk_in_mid_write()


@pytest.mark.parametrize(
    ("room", "double"), [("ample", True), ("tight", True), ("tight", False), ("none", False)]
)
@on_one_backend
def test_a_backup_resumes_at_the_epoch_of_its_weights(stack, room, double):
    import keras

    disk, tmpdir = disk_and_tmpdir(8 * MIB)
    model = build()

    def backup():
        return keras.callbacks.BackupAndRestore(
            str(disk), double_checkpoint=double, delete_checkpoint=False
        )

    def take_room():
        if room != "ample":
            fill(disk)
        if room == "none":  # The backup outgrows the files that it replaces.
            model.layers[0].save_own_variables = lambda store: store.__setitem__("0", np.ones(MIB))

    guard, biases = fit(model, backup(), epochs=4, before_saves={2: take_room})
    epoch = 2 if room == "none" else 4
    assert len(of_kind(guard, "save_skipped")) == 4 - epoch
    assert holds(disk / "latest.weights.h5", biases[epoch - 1])
    assert (len(names(disk)), names(tmpdir)) == (4 if double else 2, [])
    if double:
        previous = json.loads((disk / "training_metadata.json.bkp").read_text())
        Path("previous.weights.h5").symlink_to(disk / "latest.weights.h5.bkp")
        assert previous["epoch"] == epoch - 1
        assert holds("previous.weights.h5", biases[epoch - 2])
    _, resumed = fit(build(), backup(), epochs=5)
    assert min(resumed) == epoch
    assert room != "none" or np.array_equal(resumed[2], biases[2])


@on_one_backend
def test_spilled_files_go_when_their_links_do(stack):
    import keras

    disk, _ = disk_and_tmpdir(MIB / 2)
    spill, model = mount("spill", 8 * MIB), build()
    (disk / "kept").mkdir()

    def rotate(epoch, logs):
        model.save(disk / f"{epoch}.keras")
        if epoch == 1:
            (disk / "0.keras").rename(disk / "kept/first.keras")
        elif epoch > 1:
            (disk / f"{epoch - 1}.keras").unlink()

    backup = keras.callbacks.BackupAndRestore(str(disk / "backup"))
    guard, biases = fit(model, at_epoch_end(rotate), backup, epochs=4, spill_dir=spill)
    assert names(disk) == ["3.keras", "kept", "kept/first.keras"]
    assert holds(disk / "3.keras", biases[3])
    assert holds(disk / "kept/first.keras", biases[0])
    assert sorted(Path(name).name for name in names(spill) if "/" in name) == ["0.keras", "3.keras"]
    assert "may not persist" in of_kind(guard, "save_spilled")[0].message
    assert not of_kind(guard, "save_skipped")


@pytest.mark.parametrize(
    ("name", "options"), [("{epoch}", {}), ("{epoch}-{batch}", {"save_freq": 1})]
)
@on_stacks("jax", exhaustive("tensorflow"))
def test_the_forecast_names_the_epoch_that_fills_the_disk(stack, name, options):
    import keras

    disk, _ = disk_and_tmpdir(14 * MIB)
    os.environ["KAGGLE_KERNEL_RUN_TYPE"] = "Batch"
    model, steps, steps_at = build("adam"), itertools.count(), {}
    guard = MemGuard(log_dir=None)

    def note(batch, logs):
        step = next(steps)
        for event in guard.events:
            steps_at.setdefault(event.kind, step)

    watch = keras.callbacks.LambdaCallback(on_train_batch_begin=note)
    saver = checkpoint(disk / f"{name}.keras", **options)
    model.fit(X, X, batch_size=4, epochs=6, verbose=0, callbacks=[saver, watch, guard])
    (warning,) = of_kind(guard, "disk_low")
    first_skipped = Path(of_kind(guard, "save_skipped")[0].details["path"]).name
    assert steps_at["disk_low"] == 0
    assert warning.details["epoch"] == int(first_skipped[0]) == (3 if options else 5)
    real_size = (disk / names(disk)[0]).stat().st_size
    assert warning.details["checkpoint_bytes"] == pytest.approx(real_size, rel=0.01)
    assert "save_best_only=True" in warning.message
    assert 'spill_dir="/tmp/spill"' in warning.message


@on_one_backend
def test_the_forecast_follows_real_sizes(stack):
    disk, _ = disk_and_tmpdir(7.5 * MIB)
    model = build()
    model.layers[0].save_own_variables = lambda store: store.__setitem__("0", np.ones(MIB // 4))
    guard, _ = fit(model, checkpoint(disk / "{epoch}.keras"), epochs=5)
    assert [event.details["epoch"] for event in of_kind(guard, "disk_low")] == [4]
    assert "the last 2 saves were skipped" in of_kind(guard, "not_on_disk")[0].message


@on_one_backend
def test_a_rerun_over_its_own_files_gets_no_forecast(stack):
    disk, _ = disk_and_tmpdir(3.5 * MIB)
    for told in ([], ["unsafe_overwrite"]):
        guard, _ = fit(build(), checkpoint(disk / "{epoch}.keras"), epochs=3)
        assert [event.kind for event in guard.events] == told
    guard, _ = fit(build(), checkpoint(disk / "{epoch}.keras"), epochs=3, disk_reserve="1MiB")
    (warning,) = of_kind(guard, "disk_low")
    assert "less than disk_reserve" in warning.message


@on_one_backend
def test_sizes_are_estimated_within_five_percent(stack):
    import keras

    from memguard_callbacks.adapters.keras.checkpoints.plans import trained_checkpoint_size
    from memguard_callbacks.adapters.keras.optimizer_state import SLOTS

    stock = keras.optimizers
    optimizers = [getattr(stock, name)() for name in SLOTS]
    optimizers += [
        stock.SGD(momentum=0.9, use_ema=True),
        stock.RMSprop(momentum=0.5, centered=True),
        stock.LossScaleOptimizer(stock.Adam(amsgrad=True, gradient_accumulation_steps=2)),
    ]
    for optimizer, form in zip(optimizers, [".keras", ".weights.h5", ".h5"] * 9, strict=False):
        start = keras.Input((4, 256))
        x = keras.layers.MultiHeadAttention(4, 32)(start, start)
        x = keras.layers.Dense(256, trainable=False, dtype="float16")(x)
        x = keras.layers.Dropout(0.1)(keras.layers.BatchNormalization()(x))
        model = keras.Model(start, keras.layers.Dense(256)(x))
        model.compile(optimizer, "mse")
        estimate = trained_checkpoint_size(model, form)
        optimizer.build(model.trainable_variables)
        (model.save_weights if form == ".weights.h5" else model.save)("a" + form)
        assert estimate == pytest.approx(os.path.getsize("a" + form), rel=0.05), (optimizer, form)


@on_stacks("tensorflow")
def test_an_unbuilt_model_is_forecast_after_its_first_step(stack):
    import keras

    disk, _ = disk_and_tmpdir(2.5 * MIB)
    model = keras.Sequential([keras.layers.Dense(512)])
    model.compile(type("Unknown", (keras.optimizers.SGD,), {})(), "mse")
    guard, _ = fit(model, checkpoint(disk / "{epoch}.keras"), epochs=3)
    assert guard.events[0].details["epoch"] == 3


@on_stacks("tensorflow")
def test_remote_paths(stack):
    _, tmpdir = disk_and_tmpdir(MIB)
    import tensorflow as tf

    tf.io.gfile.makedirs("ram://run")
    savers = [checkpoint("ram://run/a.keras"), checkpoint("ram://run/a.weights.h5")]
    guard, biases = fit(build(), *savers, epochs=2, before_saves={1: lambda: fill(tmpdir, MIB / 2)})
    (skip,) = of_kind(guard, "save_skipped")
    assert "where it is staged" in skip.message
    for name, epoch in (("a.keras", 1), ("a.weights.h5", 0)):
        Path(name).write_bytes(tf.io.gfile.GFile(f"ram://run/{name}", "rb").read())
        assert holds(name, biases[epoch])


@on_one_backend
def test_the_private_names_are_there_or_the_guard_stands_down(stack):
    import keras

    from memguard_callbacks.adapters.keras.private_names import PRIVATE_NAMES

    backup = keras.callbacks.BackupAndRestore("backup")
    guard, _ = fit(build(), backup, checkpoint("a.keras"), epochs=1)
    assert guard.events == []
    PRIVATE_NAMES.features["ModelCheckpoint"]["<checkpoint>"] += " _moved"
    guard, biases = fit(build(), checkpoint("a.keras"), epochs=2)
    assert [event.kind for event in guard.events] == ["unguarded"]
    assert holds("a.keras", biases[1])


@pytest.mark.parametrize("room", [4.5, exhaustive(12)])
@on_one_backend
def test_kills_at_random_points(stack, room):
    import keras

    disk, tmpdir = disk_and_tmpdir(room * MIB)
    paths = [disk / "a.keras", disk / "a.weights.h5", disk / "a.h5"]

    def train(epochs, before_saves=None):
        backup = keras.callbacks.BackupAndRestore(str(disk / "backup"), delete_checkpoint=False)
        model = build()
        fit(model, backup, *map(checkpoint, paths), epochs=epochs, before_saves=before_saves)
        return model

    train(epochs=1)
    tidy, interrupted, rng = names(disk), 0, random.Random(0)
    for _ in range(6):
        doom = functools.partial(die_before_operation, rng.randrange(300))
        epoch = json.loads((disk / "backup/training_metadata.json").read_text())["epoch"]
        assert in_a_fork(lambda e=epoch, d=doom: train(10_000, before_saves={e: d}))
        interrupted += names(disk) != tidy
        assert all(bias_in(path).any() for path in paths)
        resumed = train(epochs=0)
        epoch = json.loads((disk / "backup/training_metadata.json").read_text())["epoch"]
        assert int(resumed.optimizer.iterations.numpy()) == 2 * epoch
        assert (names(disk), names(tmpdir)) == (tidy, [])
        assert not any(path.is_symlink() for path in disk.rglob("*"))
    assert interrupted
