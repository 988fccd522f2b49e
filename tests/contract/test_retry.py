"""A step that really runs out of memory is survived, on every stack."""

import contextlib
import itertools
import logging
import mmap
import resource

import numpy as np
import psutil
import pytest

from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.children import CONTRACT_STACKS, KERAS_STACKS, on_stacks
from tests.support.jobs import contract_job, headroom_for
from tests.support.limits import MIB, limited, prepare_device
from tests.support.outcomes import (
    approximations,
    assert_dies_unguarded,
    assert_pieces_add_up,
    assert_recovers_exactly,
    assert_refuses,
    assert_same,
    full_text,
    kinds,
    message,
    new_guard,
    piece_rows,
    run_both,
)

_QUICK = [stack for stack in CONTRACT_STACKS if stack != "tensorflow"]


def recovered(job, stack, device, **options):
    return assert_recovers_exactly(job, stack, device, headroom=headroom_for(stack), **options)


@on_stacks(*CONTRACT_STACKS, gpu_too=True)
def test_training_validation_test_and_prediction_recover_from_the_first_step(stack, device):
    job = contract_job(stack, evaluates=True, rows=32, epochs=1)
    guard = recovered(job, stack, device, runs_unguarded=True)
    splits = [event for event in guard.events if event.kind == "split"]
    phases = [event.details["phase"] for event in splits]
    others = ["prediction"] if stack == "loop" else ["validation", "test", "prediction"]
    assert phases == ["training", *others]
    resource_name = "host memory" if device == "cpu" else "device memory"
    assert f"32 rows ran out of {resource_name}" in splits[0].message
    details = splits[0].details
    assert (details["rows"], details["replicas"]) == (32, 1)
    assert details["resource"] == resource_name.replace(" ", "_")
    assert 1 <= details["piece_rows"] < 32


@pytest.mark.exhaustive_where_traced
@on_stacks(*CONTRACT_STACKS, gpu_too=True)
def test_a_failure_in_backward_with_odd_batches_is_told_once(stack, device):
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("memguard_callbacks").addHandler(handler)
    job = contract_job(stack, fails_in="backward", rows=61, batch_size=37)
    recovered(job, stack, device)
    start, fit = (line for line in lines if "a training step" in line)
    assert "Trying to run it in less" in start
    assert "it fits with" in fit
    assert "\n" not in "".join(lines)


@pytest.mark.exhaustive_where_traced
@on_stacks(*CONTRACT_STACKS, gpu_too=True)
def test_evaluation_splits_while_training_stays_whole(stack, device):
    job = contract_job(stack, fails_in="evaluation", evaluates=True, rows=32)
    expected, found, guard = run_both(job, stack, device, headroom_for(stack))
    assert "training" not in message(guard, "split")
    assert_same(expected, found)
    for wanted, weight in zip(expected.weights, found.weights, strict=True):
        np.testing.assert_array_equal(wanted, weight)


@on_stacks(*(s for s in CONTRACT_STACKS if s != "jax"), default=["lightning"], gpu_too=True)
def test_compiled_steps_recover(stack, device):
    if stack == "torch":
        _compile_without_a_cpp_compiler()
    job = contract_job(stack, jit=True, evaluates=stack != "torch", rows=32, epochs=1)
    recovered(job, stack, device)


def _compile_without_a_cpp_compiler():
    import functools

    import torch

    torch.compile = functools.partial(torch.compile, backend="aot_eager")


@pytest.mark.parametrize("jit", [pytest.param(False, marks=pytest.mark.exhaustive), True])
@on_stacks("tensorflow", gpu_too=True)
def test_tensorflow_recovers_when_memory_shrinks_in_mid_run(stack, device, jit):
    _check_memory_shrinking_in_mid_run(stack, device, jit)


@on_stacks("jax", "torch", "lightning", "transformers", "loop", gpu_too=True)
def test_memory_that_shrinks_in_mid_run_is_survived(stack, device):
    _check_memory_shrinking_in_mid_run(stack, device, None)


def _check_memory_shrinking_in_mid_run(stack, device, jit):
    rows = 32 * (4 if stack in ("tensorflow", "jax") else 5)
    options = {"fails_in": "backward", "rows": rows, "jit": jit, "epochs": 1}
    steps, limits = itertools.count(), contextlib.ExitStack()

    def shrink():
        if next(steps) == 3:
            limits.enter_context(limited(stack, device, headroom_for(stack)))

    prepare_device(stack, device)
    tighten_heap()
    expected, guard = contract_job(stack, **options)([]), new_guard()
    with limits:
        found = contract_job(stack, hook=shrink, **options)([guard])
    assert_same(expected, found)
    assert "split" in kinds(guard)
    assert not approximations(guard)


@pytest.mark.exhaustive_where_traced
@on_stacks(*CONTRACT_STACKS, gpu_too=True)
def test_batch_norm_and_dropout_are_exact(stack, device):
    job = contract_job(stack, noisy=True, epochs=1)
    recovered(job, stack, device)


@on_stacks(*CONTRACT_STACKS, default=_QUICK)
def test_a_step_that_only_pieces_would_help_is_refused_with_the_argument_that_allows_them(stack):
    job = contract_job(stack, ballast=True, epochs=1)
    assert_refuses(job, stack, 'MemGuard(split_step="last")')
    assert_pieces_add_up(job, stack)


@pytest.mark.exhaustive_where_traced
@on_stacks(*CONTRACT_STACKS, gpu_too=True)
def test_in_a_split_step_batch_norm_is_named_and_never_gets_one_row(stack, device):
    job = contract_job(
        stack, noisy=True, fails_in="backward", rows=21, batch_size=21, epochs=1, ballast=True
    )
    _, found, guard = run_both(job, stack, device, split_step="first")
    assert kinds(guard) == ["split", "approximate"]
    assert "BatchNorm" in message(guard, "approximate")
    assert "norm)" in message(guard, "approximate")
    assert "Dropout" in message(guard, "split")
    assert all(np.isfinite(weight).all() for weight in found.weights)
    one_row_fits = contract_job(
        stack, noisy=True, per_row=500 * MIB, rows=8, batch_size=8, ballast=True
    )
    assert_refuses(one_row_fits, stack, "BatchNorm needs two", device, split_step="last")


@pytest.mark.exhaustive_where_traced
@on_stacks(*CONTRACT_STACKS)
def test_halving_goes_down_to_one_row(stack):
    job = contract_job(
        stack, fails_in="backward", per_row=450 * MIB, rows=6, batch_size=6, ballast=True
    )
    guard = assert_pieces_add_up(job, stack)
    assert piece_rows(guard) == 1


@pytest.mark.exhaustive_where_traced
@on_stacks(*CONTRACT_STACKS, gpu_too=True)
def test_the_original_error_is_raised_when_the_smallest_piece_fails(stack, device):
    settings = {"min_batch_size": 16, "split_step": "last"}
    assert_refuses(
        contract_job(stack, ballast=True), stack, "min_batch_size=16", device, **settings
    )
    hopeless = contract_job(stack, per_row=1000 * MIB, rows=4, batch_size=4, ballast=True)
    assert_refuses(hopeless, stack, "it ran out even with a single row", device, split_step="last")


@on_stacks(*CONTRACT_STACKS)
def test_retry_can_be_turned_off(stack):
    guard = new_guard(retry_oom=False)
    assert_dies_unguarded(lambda _: contract_job(stack, ballast=True)([guard]), stack)
    assert kinds(guard) == []


@on_stacks(*CONTRACT_STACKS, default=_QUICK)
def test_host_limit_gives_the_retry_and_does_not_outlive_the_run(stack):
    job, before = contract_job(stack, rows=32, epochs=1), resource.getrlimit(resource.RLIMIT_DATA)
    tighten_heap()
    expected = job([])
    limit = psutil.Process().memory_info().rss + headroom_for(stack)
    guard = new_guard(host_limit=limit)
    assert_same(expected, job([guard]))
    assert "split" in kinds(guard)
    assert resource.getrlimit(resource.RLIMIT_DATA) == before
    with pytest.raises(Exception) as caught:  # noqa: PT011
        job([new_guard(host_limit=limit, min_batch_size=32)])
    assert "min_batch_size=32" in full_text(caught.value)
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


@on_stacks("jax", "lightning")
def test_what_is_mapped_between_steps_and_never_written_does_not_count_against_host_limit(stack):
    shards = []

    def open_or_close_a_shard():
        shards.pop().close() if shards else shards.append(mmap.mmap(-1, 4 << 30, mmap.MAP_PRIVATE))

    guard = new_guard(host_limit=psutil.Process().memory_info().rss + (3 << 30))
    contract_job(stack, hook=open_or_close_a_shard, per_row=4 * MIB, ballast=True)([guard])
    assert guard.events == []


@on_stacks(*KERAS_STACKS)
def test_a_refused_fit_leaves_a_model_that_saves_and_trains(stack):
    import keras

    from tests.support.keras_jobs import table
    from tests.support.outcomes import KEPT_ALIVE

    job = contract_job(stack, jit=stack != "torch", ballast=True)
    assert_refuses(job, stack, "split_step")
    model = KEPT_ALIVE[-1]
    model.save("model.keras")
    assert keras.models.load_model("model.keras").count_params() == model.count_params()
    model.fit(*table(), batch_size=32, epochs=2, shuffle=False, verbose=0)
    for wanted, weight in zip(job([]).weights, model.get_weights(), strict=True):
        np.testing.assert_array_equal(wanted, weight)
