"""The guard beside the callbacks and the ways of resuming that Keras users already have."""

import contextlib
import csv
import io

import pytest

from tests.keras.limits import real_limit
from tests.keras.test_logging import HOST_USED, board_tags
from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.outcomes import assert_same, kinds, largest_difference, new_guard


def wide_job(**options):
    from tests.support.keras_jobs import Wide, job, mlp

    return job(lambda: mlp(costly=Wide), **options)


def rows_of(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def assert_same_columns(expected, found):
    for wanted, row in zip(expected, found, strict=True):
        assert None not in row, "The row is longer than the header."
        for key, value in wanted.items():
            assert row[key] == value or float(row[key]) == pytest.approx(float(value), abs=1e-5)


@pytest.mark.exhaustive
@on_stacks(*KERAS_STACKS)
def test_the_usual_callbacks_do_the_same_beside_whole_and_split_steps(stack):
    import keras
    from keras import callbacks

    from tests.support.keras_jobs import table

    def train(name, *guard):
        # No epoch improves by this much, so the rate falls and the run stops early.
        usual = [
            callbacks.ReduceLROnPlateau(min_delta=9, patience=1, factor=0.5),
            callbacks.EarlyStopping(min_delta=9, patience=3, restore_best_weights=True),
            callbacks.CSVLogger(f"{name}.csv"),
            *([callbacks.TensorBoard(name, update_freq=1)] if stack == "tensorflow" else []),
        ]
        fit = {"epochs": 9, "verbose": 1, "validation_data": table(32)}
        with contextlib.redirect_stdout(io.StringIO()) as bar:
            outcome = wide_job(fit=fit)([*usual, *guard])
        assert "2/2" in bar.getvalue()
        assert "memguard" not in bar.getvalue().lower()
        tags = [tag for tag in board_tags(name) if "memguard" not in tag]
        return outcome, rows_of(f"{name}.csv"), sorted(tags)

    keras.config.enable_interactive_logging()
    expected, expected_rows, expected_tags = train("plain")
    assert expected.logs["learning_rate"] == pytest.approx([0.1, 0.1, 0.05, 0.025])
    assert ("batch_loss" in expected_tags) == (stack == "tensorflow")
    for name, limit in (("whole", contextlib.nullcontext()), ("split", real_limit(stack))):
        with limit:
            found, rows, tags = train(name, guard := new_guard())
        assert set(kinds(guard)) == ({"split"} if name == "split" else set())
        assert_same(expected, found, 1e-5 if name == "split" else 0)
        assert_same_columns(expected_rows, rows)
        assert tags == expected_tags


@pytest.mark.parametrize("validates", [True, False])
@on_stacks("torch")
def test_a_csv_file_stays_aligned_when_only_one_half_of_a_run_is_guarded(stack, validates):
    from keras.callbacks import CSVLogger

    from tests.support.keras_jobs import job, mlp, table

    def two_halves(path, *guarded):
        fit = {"epochs": 1, "validation_data": table() if validates else None}
        for has_guard in guarded:
            callbacks = [CSVLogger(path, ",", append=True), *[new_guard()] * has_guard]
            job(lambda: mlp(fails_in=None), fit=fit)(callbacks)
        return rows_of(path)

    expected = two_halves("plain.csv", False, False)
    assert_same_columns(expected, two_halves("second.csv", False, True))
    assert_same_columns(expected, two_halves("first.csv", True, False))
    assert_same_columns(expected, both := two_halves("both.csv", True, True))
    assert all(float(row[HOST_USED]) > 0 for row in both)


@pytest.mark.exhaustive
@on_stacks(*KERAS_STACKS)
def test_a_run_resumes_the_same_with_the_guard_on_either_side(stack):
    import keras

    from tests.support.keras_jobs import table

    def first_half(name, callbacks):
        backup = keras.callbacks.BackupAndRestore(name, delete_checkpoint=False)
        wide_job(fit={"epochs": 1})(
            [*callbacks, keras.callbacks.ModelCheckpoint(f"{name}.keras"), backup]
        )

    def second_halves(name, callbacks):
        model = keras.saving.load_model(f"{name}.keras")
        options = {"epochs": 2, "initial_epoch": 1, "shuffle": False, "verbose": 0}
        model.fit(*table(), callbacks=callbacks, **options)
        restored = wide_job()([*callbacks, keras.callbacks.BackupAndRestore(name)])
        assert len(restored.logs["loss"]) == 1
        return model.get_weights(), restored.weights

    expected, before, after = wide_job()([]).weights, new_guard(), new_guard()
    first_half("plain", [])
    with real_limit(stack):
        first_half("guarded", [before])
        resumed = second_halves("plain", [after])
    for weights in (*resumed, *second_halves("guarded", [])):
        assert largest_difference(expected, weights) <= 1e-5
    assert set(kinds(before)) == set(kinds(after)) == {"split"}


@on_stacks("torch")
def test_early_stopping_can_watch_a_memory_figure(stack):
    from keras.callbacks import EarlyStopping

    from tests.support.keras_jobs import job, mlp

    stopper = EarlyStopping(HOST_USED, mode="min", min_delta=9, patience=2)
    logs = job(lambda: mlp(fails_in=None), fit={"epochs": 9})([stopper, new_guard()]).logs
    assert len(logs["loss"]) == 3
