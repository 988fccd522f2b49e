"""What a reset frees, and what it must leave alone."""

import gc
import platform
import sys
import weakref

import numpy as np
import psutil
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.frameworks import jax as jax_adapter
from memguard_callbacks.frameworks import tensorflow as tensorflow_adapter
from memguard_callbacks.sizes import MIB
from tests.folds.training import (
    X,
    events_of,
    fit,
    large_tensor,
    lightning_module,
    trainer,
    weights_of,
)
from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.limits import limited


def new_fold():
    guard = MemGuard(log_dir=None)
    guard.new_fold()
    assert guard.events[0].details["failures"] == []
    return guard.events[0]


@on_stacks(gpu_too=True)
def test_a_guarded_loop_trains_what_the_plain_loop_trains(stack, device):
    def train(folds, callbacks):
        if stack == "lightning":
            sys.modules["torch"].manual_seed(1)
        else:
            sys.modules["keras"].utils.set_random_seed(1)
        return [weights_of(fit(stack, callbacks, dropout=True)) for _ in folds]

    guard = MemGuard(log_dir=None)
    plain = train(range(2), [])
    assert plain[0] != plain[1]
    assert train(guard.folds(range(2)), [guard]) == plain
    assert [event.details["failures"] for event in events_of(guard, "fold")] == [[]]


@on_stacks(gpu_too=True)
def test_a_dropped_model_is_freed_and_folds_are_numbered_in_the_logs(stack, device):
    gc.disable()
    guard, earlier = MemGuard(log_dir=None), []
    for number in guard.folds([1, 2]):
        assert not any(reference() for reference in earlier)
        model = fit(stack, [guard])
        earlier.append(weakref.ref(model))
        if stack == "lightning":
            assert model.trainer.callback_metrics["memguard/fold_number"] == number
        else:
            assert model.history.history["memguard/fold_number"] == [number]
        del model
    assert [event.details["holders"] for event in events_of(guard, "fold")] == [[]]


@on_stacks("jax", "torch", "lightning", gpu_too=True)
def test_garbage_is_given_back(stack, device):
    gc.disable()
    cycle = [large_tensor(stack, mib=64)]
    cycle.append(cycle)
    assert float(cycle[0][0]) == 1
    del cycle
    details = new_fold().details
    memory = "device" if device == "gpu" else "host"
    assert details[f"{memory}_before"] - details[f"{memory}_after"] > 48 * MIB
    if device == "gpu" and stack != "jax":
        assert sys.modules["torch"].cuda.memory_reserved() == 0


@on_stacks(*KERAS_STACKS)
def test_keras_keeps_its_settings_and_seeds_and_starts_its_names_over(stack):
    import keras

    def draws(between):
        keras.utils.set_random_seed(1)
        keras.random.uniform(())
        between()
        return float(keras.random.uniform(()))

    keras.config.set_dtype_policy("mixed_bfloat16")
    keras.config.disable_interactive_logging()
    keras.config.disable_traceback_filtering()
    keras.config.enable_unsafe_deserialization()
    distribution = keras.distribution.DataParallel() if stack == "jax" else None
    keras.distribution.set_distribution(distribution)
    kept_layer, kept_metric = keras.layers.Dense(1), keras.metrics.Mean()
    keras.layers.ReLU()
    with keras.saving.custom_object_scope({"mine": len}):
        assert draws(new_fold) == draws(lambda: None)
        assert keras.saving.get_registered_object("mine") is len

    assert keras.config.dtype_policy().name == "mixed_bfloat16"
    assert not keras.config.is_interactive_logging_enabled()
    assert not keras.config.is_traceback_filtering_enabled()
    assert keras.distribution.distribution() is distribution
    assert (keras.layers.ReLU().name, keras.metrics.Mean().name) == ("re_lu", kept_metric.name)
    assert keras.layers.Dense(1).name != kept_layer.name


@on_stacks("tensorflow")
def test_tensorflows_seeded_ops_go_on_where_they_were(stack):
    import tensorflow as tf

    def draws(between):
        tf.random.set_seed(1)
        tf.random.uniform((), seed=2)
        between()
        return float(tf.random.uniform((), seed=2))

    assert draws(new_fold) == draws(lambda: None) != draws(sys.modules["keras"].utils.clear_session)


@on_stacks("tensorflow")
def test_a_strategy_scope_may_be_open_around_the_loop(stack):
    import tensorflow as tf

    for strategy in (tf.distribute.MirroredStrategy(["CPU:0"]), tf.distribute.get_strategy()):
        with strategy.scope():
            new_fold()
            assert tf.distribute.get_strategy() is strategy
    graph = tf.compat.v1.get_default_graph()
    new_fold()
    assert tf.compat.v1.get_default_graph() is not graph


@on_stacks("tensorflow", "jax")
def test_a_reset_starts_no_framework(stack):
    adapter = tensorflow_adapter if stack == "tensorflow" else jax_adapter
    new_fold()
    assert not adapter.is_started()
    large_tensor(stack, mib=1)
    assert adapter.is_started()


@on_stacks("jax", "torch")
def test_compiled_functions_are_dropped_and_still_work(stack):
    compilations = []
    if stack == "jax":
        function, x = sys.modules["jax"].jit(lambda x: compilations.append(1) or x + 1), 1
    else:
        import torch

        def backend(graph, inputs):
            compilations.append(1)
            return graph

        function, x = torch.compile(lambda x: x + 1, backend=backend), torch.ones(())
    assert (function(x), function(x), len(compilations)) == (2, 2, 1)
    new_fold()
    assert (function(x), len(compilations)) == (2, 2)


@on_stacks("loop")
def test_the_last_errors_frames_let_go_of_their_variables(stack):
    def fail(array):
        sys._getframe().f_locals  # noqa: B018, as a notebook's traceback does
        raise MemoryError

    def fail_again():
        array = np.ones(1)
        references.append(weakref.ref(array))
        try:
            fail(array)
        except MemoryError as error:
            raise ValueError from error

    references = []
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        fail_again()
    sys.last_value = caught.value
    assert references[0]() is not None
    new_fold()
    assert references[0]() is None


@on_stacks("lightning")
def test_workers_left_by_a_failed_validation_are_stopped(stack):
    from torch.utils.data import DataLoader

    model = lightning_module()
    model.validation_step = lambda batch: 1 / 0
    failed = trainer(num_sanity_val_steps=0, val_check_interval=1)
    with pytest.raises(ZeroDivisionError):
        failed.fit(model, DataLoader(X, num_workers=1), DataLoader(X))
    assert len(psutil.Process().children()) == 1
    new_fold()
    assert psutil.Process().children() == []


@on_stacks("lightning")
def test_persistent_workers_are_stopped_once_only_a_trainer_holds_them(stack):
    from torch.utils.data import DataLoader

    model, loader = lightning_module(), DataLoader(X, 8, num_workers=1, persistent_workers=True)
    trainer().fit(model, DataLoader(X, 8), loader)
    batches = iter(loader)
    next(batches)
    del loader
    new_fold()
    assert len(next(batches)) == 8
    del batches
    assert len(psutil.Process().children()) == 1
    new_fold()
    assert psutil.Process().children() == []


@on_stacks("lightning")
def test_a_fold_has_the_room_under_a_limit_that_a_plain_loop_has(stack):
    guard, before = MemGuard(log_dir=None), psutil.Process().memory_info()
    for _ in guard.folds(range(2)):
        now = psutil.Process().memory_info()
    assert now.data - before.data < 16 * MIB
    assert now.vms - before.vms < 16 * MIB
    with limited(stack, headroom=200 * MIB):
        assert [len(bytes(160 * MIB)) for _ in guard.folds(range(3))] == [160 * MIB] * 3


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@on_stacks("lightning")
def test_holes_in_the_heap_are_given_back(stack):
    blocks = [np.ones(32 << 10, "uint8") for _ in range(2048)]
    del blocks[:-1]  # The last keeps the heap from shrinking by itself.
    details = new_fold().details
    assert details["host_before"] - details["host_after"] > 32 * MIB
