"""What can't be recovered in Keras is refused with the reason, and the awkward rest recovers."""

import contextlib
import itertools
import os
import queue
import re
import sys
import types
from pathlib import Path

import numpy as np
import psutil
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.limits import MIB, limited, soon, wait_for_jax
from tests.support.outcomes import (
    KEPT_ALIVE,
    assert_pieces_add_up,
    assert_refuses,
    assert_same,
    full_text,
    kinds,
    message,
    new_guard,
    run_both,
)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"run_eagerly": True}, marks=pytest.mark.exhaustive)]
)
@on_stacks("tensorflow", pytest.param("jax", marks=pytest.mark.exhaustive))
def test_by_default_the_users_step_runs_once_and_the_refusal_names_the_way_on(stack, options):
    import keras

    from tests.support.keras_jobs import job, mlp

    if options and stack == "jax":
        pytest.skip("JAX's ballast costs nothing outside a compiled step")

    class Counted(keras.Model):
        def train_step(self, *arguments):
            calls.append(1)
            return super().train_step(*arguments)

    calls, run = [], job(lambda: mlp(cls=Counted), fit={"epochs": 1}, **options)
    run([])
    traces, calls[:] = 1 if options else len(calls), []
    error = assert_refuses(run, stack, 'pass MemGuard(split_step="last")')
    assert ("runs eagerly" if options else "no other order") in full_text(error)
    assert len(calls) <= traces
    keras.utils.set_random_seed(0)
    np.testing.assert_equal(KEPT_ALIVE[-1].get_weights(), mlp().get_weights())


@pytest.mark.exhaustive
@on_stacks("tensorflow")
def test_two_updates_that_only_a_split_would_fit_are_refused_while_evaluation_is_guarded(stack):
    import keras

    from tests.support.keras_jobs import job, mlp, table

    class Twice(keras.Model):
        def train_step(self, data):
            super().train_step(data)
            return super().train_step(data)

    assert_refuses(
        job(lambda: mlp(cls=Twice)), stack, "several optimizers or updates", split_step="last"
    )
    model, guard = KEPT_ALIVE[-1], new_guard(split_step="last")
    keras.utils.set_random_seed(0)
    np.testing.assert_array_equal(model.get_weights()[-2], mlp().get_weights()[-2])
    expected = model.evaluate(*table(), verbose=0)
    with limited(stack):
        assert model.evaluate(*table(), verbose=0, callbacks=[guard]) == pytest.approx(expected)
    assert "split" in kinds(guard)


@on_stacks("tensorflow", "torch")
def test_a_failure_inside_the_optimizer_is_refused(stack):
    import keras

    from tests.support.keras_jobs import Ballast, job, mlp

    costly = Ballast(per_row=1024 * MIB)

    class Hungry(keras.optimizers.Optimizer):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, learning_rate * gradient)
            if variable.shape == (3,):
                self.assign(variable, costly.call(keras.ops.convert_to_tensor(variable)))

    run = job(lambda: mlp(fails_in=None), optimizer=lambda: Hungry(0.1))
    error = assert_refuses(run, stack, "optimizer's update", split_step="first")
    assert ("partly updated" in full_text(error)) == (stack == "torch")
    if stack == "tensorflow":
        keras.utils.set_random_seed(0)
        np.testing.assert_equal(KEPT_ALIVE[-1].get_weights(), mlp(fails_in=None).get_weights())


def assert_dies_of_vanishing_memory(stack, guard, step, **options):
    """Memory vanishes in this step, unseen by the check before it. Returns the reason."""
    from memguard_callbacks.recovery.host_limit import HostLimit
    from tests.support.jobs import contract_job

    HostLimit.headroom = lambda self: 1 << 40
    steps = itertools.count(1)
    with contextlib.ExitStack() as limits, pytest.raises(Exception, match="destroyed") as caught:

        def hook():
            if next(steps) == step:
                wait_for_jax(stack)
                limits.enter_context(limited(stack))

        contract_job(stack, jit=True, ballast=True, hook=hook, **options)([guard])
    return full_text(caught.value)


@on_stacks("jax", pytest.param("tensorflow", marks=pytest.mark.exhaustive))
def test_a_failure_that_nothing_foretold_leaves_a_recent_step_to_save(stack):
    import keras

    from memguard_callbacks.recovery import rollback
    from tests.support.jobs import contract_job
    from tests.support.keras_jobs import table

    # A renewal falls due just before the third step, and no other.
    clock = iter([0, 0, 0, 9, 9, 9])
    rollback.time = types.SimpleNamespace(monotonic=lambda: next(clock, 9))
    reason = assert_dies_of_vanishing_memory(stack, new_guard(), 5, rows=160, epochs=1)
    assert "after training step 2: " in reason
    assert re.search("[23] steps were lost", reason)  # JAX may see the error a step late.
    KEPT_ALIVE[-1].save("saved.keras")
    saved = keras.saving.load_model("saved.keras")
    x, y = (array[:64] for array in table(160))
    expected = contract_job(stack, jit=True, ballast=True, epochs=0)([]).subject
    expected.fit(x, y, batch_size=32, shuffle=False, verbose=0)
    np.testing.assert_equal(saved.get_weights(), expected.get_weights())
    assert saved.optimizer.iterations.numpy() == 2


@pytest.mark.parametrize("rows", [192, 64], ids=["in mid-epoch", "at the epoch's end"])
@on_stacks("jax", "tensorflow")
def test_dead_weights_without_a_copy_cannot_pass_for_good_ones(stack, rows):
    from memguard_callbacks.recovery.rollback import RollbackCopy

    RollbackCopy.take = lambda *_: None
    guard = MemGuard(log_dir=None, rescue_path="rescue")
    assert "no room" in assert_dies_of_vanishing_memory(stack, guard, 2, rows=rows)
    assert not list(Path().glob("rescue/*")), "Dead weights were saved."
    assert np.isnan(KEPT_ALIVE[-1].get_weights()[0]).all()


@on_stacks("jax")
def test_a_fit_whose_last_step_fails_late_does_not_return(stack):
    assert_dies_of_vanishing_memory(stack, guard := new_guard(), 2, rows=64, epochs=1)
    assert guard.report().runs[0].status == "failed"
    assert np.isfinite(KEPT_ALIVE[-1].get_weights()[0]).all()


@on_stacks("jax")
def test_an_error_that_surfaces_at_the_end_of_an_epoch_gets_the_reason(stack):
    """JAX raises a step's error where its result is first read, which depends on timing."""
    import keras

    from tests.support.keras_jobs import job, mlp

    class Late(keras.Model):
        def get_metrics_result(self):
            if sys._getframe(1).f_code.co_name == "_get_metrics_result_or_logs":
                np.empty(2048 * MIB, "uint8")
            return super().get_metrics_result()

    before = keras.Model._get_metrics_result_or_logs
    assert_refuses(job(lambda: mlp(cls=Late, fails_in=None)), stack, "destroyed the model")
    assert keras.Model._get_metrics_result_or_logs is before


@pytest.mark.exhaustive
@on_stacks("jax")
def test_uncompiled_microbatches_need_no_cpu_platform(stack):
    import keras
    from keras import ops

    from tests.keras.cases import padded_tokens, per_row_loss
    from tests.keras.test_exactness import hide_the_cpu_platform
    from tests.support.keras_jobs import in_symbolic_scope, job

    def masked_mean(labels, logits):
        mask = ops.cast(labels > 0, "float32")
        return ops.sum(per_row_loss(labels, logits) * mask) / ops.maximum(ops.sum(mask), 1)

    def costly(x):  # Uncompiled, JAX can crash when its own allocation fails.
        bytes(0 if in_symbolic_scope() else len(x) * 64 * MIB)
        return x

    def build():
        layers = [keras.layers.Embedding(99, 9), keras.layers.Lambda(costly, lambda shape: shape)]
        return keras.Sequential([keras.Input((None,)), *layers, keras.layers.Dense(99)])

    hide_the_cpu_platform()
    assert_pieces_add_up(job(build, padded_tokens, loss=masked_mean, jit_compile=False), stack)


@pytest.mark.exhaustive
@on_stacks("jax")
def test_a_loss_that_is_mapped_over_the_rows_is_split(stack):
    import jax

    from tests.support.keras_jobs import job

    def row_loss(label, logits):
        return jax.nn.logsumexp(logits) / (1 + label)

    assert_pieces_add_up(job(loss=lambda *rows: jax.vmap(row_loss)(*rows)), stack)


@pytest.mark.parametrize(
    "layout", [pytest.param("one device", marks=pytest.mark.exhaustive), "replicated", "sharded"]
)
@on_stacks("jax")
def test_a_rollback_copy_on_disk_leaves_none_in_host_memory(stack, layout):
    """The CPU fetches a packed type by copying it, as an accelerator does every type."""
    import tempfile

    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from memguard_callbacks.graph_engine.jax.devices import on_host
    from memguard_callbacks.recovery.rollback import RollbackCopy

    tighten_heap()  # Or malloc would keep the shards that have been freed.
    jax.config.update("jax_num_cpu_devices", 2)
    spec = PartitionSpec("rows" if layout == "sharded" else None)
    place = NamedSharding(Mesh(jax.devices(), ["rows"]), spec) if layout != "one device" else None
    values = np.repeat(np.array([1, 2], jax.numpy.int4), 20 * MIB)
    state = jax.block_until_ready([jax.device_put(values, place) for _ in range(4)])
    before = psutil.Process().memory_info().rss
    with tempfile.TemporaryFile() as spool:
        copy = RollbackCopy(map(on_host, state), spool)
        # JAX's threads let go of their buffers in the background.
        assert soon(lambda: psutil.Process().memory_info().rss - before < values.nbytes)
        assert [array.tobytes() == values.tobytes() for array in copy] == [True] * 4


@on_stacks("jax")
def test_a_failed_copy_to_the_device_is_retried_in_microbatches(stack):
    from traceback import walk_stack

    import jax

    from tests.support.keras_jobs import job, mlp

    plain_put = jax.device_put

    def costly_put(array, *args, **kwargs):  # On the CPU, the real one copies nothing.
        # Keras 3.13 also copies a batch to build the model, before any callback can act.
        is_building = any(f.f_code.co_name == "_symbolic_build" for f, _ in walk_stack(None))
        if isinstance(array, np.ndarray) and array.shape == (32, 6) and not is_building:
            np.empty(2048 * MIB, "uint8")
        return plain_put(array, *args, **kwargs)

    jax.device_put = costly_put
    run = job(lambda: mlp(per_row=32 * MIB), fit={"epochs": 1})
    assert_pieces_add_up(run, stack, split_step="first")


@on_stacks("torch")
def test_a_batch_that_keras_loader_cannot_copy_stays_on_the_host(stack):
    from traceback import walk_stack

    import torch
    from keras.src.backend.common.global_state import get_global_attribute

    from tests.support.keras_jobs import job, mlp

    def costly(array, *args, plain=torch.as_tensor, **kwargs):  # The CPU's copies nothing.
        callers = {frame.f_code.co_name for frame, _ in walk_stack(None)}
        to_host = get_global_attribute("torch_device") is not None
        if "slice_and_convert" in callers and "_symbolic_build" not in callers and not to_host:
            np.empty(2048 * MIB, "uint8")
        return plain(array, *args, **kwargs)

    torch.as_tensor = costly
    assert_pieces_add_up(job(lambda: mlp(per_row=32 * MIB)), stack, split_step="first")


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_the_last_resort_names_the_users_own_code(stack):
    from keras import ops

    from tests.keras.cases import net
    from tests.support.keras_jobs import job

    def batch_score(labels, logits):
        return ops.max(logits)

    run = job(net(), fit={"epochs": 1}, metrics=["accuracy", batch_score])
    with limited(stack):
        run([guard := new_guard(split_step="first")])
    (event,) = (event for event in guard.events if event.kind == "approximate")
    assert "the metric batch_score" in event.message
    assert "accuracy" not in event.message


@pytest.mark.exhaustive
@on_stacks(*KERAS_STACKS)
def test_host_limit_catches_real_activations_with_default_flags(stack):
    os.environ["XLA_FLAGS"] = ""

    from tests.support.keras_jobs import job, table, wide_model

    run = job(wide_model, lambda: table(128), fit={"batch_size": 128, "epochs": 1})
    job(wide_model, lambda: table(2))([])
    guard = new_guard(host_limit=psutil.Process().memory_info().rss + 300 * MIB)
    found = run([guard])
    assert kinds(guard)
    assert "approximate" not in kinds(guard)
    assert_same(run([]), found, tolerance=1e-4)


@on_stacks("torch")
def test_the_failed_attempts_activations_are_freed_before_the_microbatches_run(stack):
    import weakref

    import keras

    from tests.support.keras_jobs import Ballast, job

    whole, alive_in_microbatches = queue.Queue(), queue.Queue()  # The guard would rewind a list.

    def spy(x):
        if len(x) == 32 and x.device.type != "meta":
            whole.put(weakref.ref(x))
        elif whole.queue:
            alive_in_microbatches.put(whole.queue[-1]() is not None)
        return x * 2

    def build():
        layers = [keras.layers.Dense(8), keras.layers.Lambda(spy, (8,)), keras.layers.Dense(8)]
        return keras.Sequential([keras.Input((6,)), *layers, Ballast(), keras.layers.Dense(3)])

    with limited(stack):
        job(build, fit={"epochs": 1})([new_guard(split_step="first")])
    assert set(alive_in_microbatches.queue) == {False}


@on_stacks("torch")
def test_loss_weight_overrides_what_the_guard_cannot_see(stack):
    from keras import ops

    from tests.keras.cases import padded_tokens, per_row_loss, tagger
    from tests.support.keras_jobs import job

    def hidden_mean(labels, logits):
        mask = ops.cast(labels > 0, "float32")
        return ops.sum(per_row_loss(labels, logits) * mask) * ops.maximum(ops.sum(mask), 1) ** -1

    run = job(tagger(False), padded_tokens, loss=hidden_mean)
    assert "hidden_mean" in message(run_both(run, stack, split_step="first")[2], "approximate")
    assert_pieces_add_up(
        run, stack, split_step="first", loss_weight=lambda microbatch: (microbatch[1] > 0).sum()
    )
    assert_refuses(
        run, stack, "Received: -1", split_step="first", loss_weight=lambda microbatch: -1
    )


@pytest.mark.exhaustive_where_traced
@on_stacks("tensorflow", "torch")
def test_a_teacher_that_the_step_updates_is_named(stack):
    import keras

    from tests.support.keras_jobs import job, mlp

    class WithTeacher(keras.Model):
        def __init__(self, *args):
            super().__init__(*args)
            self.teacher = self.add_weight((3,), "zeros", trainable=False, name="teacher")

        def train_step(self, data):
            logs = super().train_step(data)
            self.teacher.assign(0.5 * self.teacher + 0.5 * self.layers[-1].bias)
            return logs

    _, _, guard = run_both(job(lambda: mlp(cls=WithTeacher)), stack, split_step="first")
    assert "teacher" in message(guard, "approximate")


@on_stacks("torch")
def test_a_run_that_fails_in_its_data_ends_by_itself(stack):
    from tests.contract.test_harmless import wait_for_no_watcher
    from tests.support.keras_jobs import job, mlp, table

    def batches():
        yield from [table(4)] * 6
        raise OSError("the network drive is gone")

    with pytest.raises(OSError, match="network drive"):
        job(lambda: mlp(fails_in=None), batches)([new_guard()])
    wait_for_no_watcher()
    assert KEPT_ALIVE[-1].train_function.__module__.startswith("keras")
