"""Real architectures finish under a real limit on TensorFlow and JAX, or are refused cleanly."""

import glob
import math
import os
from collections import Counter
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from memguard_callbacks.graph_engine.stages import Schedule
from memguard_callbacks.probes.heap import trim_heap
from memguard_callbacks.recovery.malloc import tighten_heap
from tests.keras.plans import run_with
from tests.support.children import on_stacks
from tests.support.limits import MIB, limited, reset_resident_peak, resident_peak
from tests.support.outcomes import (
    KEPT_ALIVE,
    assert_refuses,
    assert_same,
    kinds,
    largest_difference,
    message,
    new_guard,
)


def job_of(stack, name, rows, size, jit=False):
    from tests.keras import backbones

    return backbones.job_of(name, rows, size, jit or stack == "jax")


def under_host_limit(job, mebibytes):
    """The room is what is left once the model has been built."""
    guard, callbacks = None, []

    def limit():
        nonlocal guard
        trim_heap()
        guard = new_guard(host_limit=psutil.Process().memory_info().rss + mebibytes * MIB)
        callbacks.append(guard)

    found = job(callbacks, compiled=limit)
    assert set(kinds(guard)) in ({"split"}, {"recompute"}, {"split", "recompute"})
    assert not [event for event in guard.events if "has grown" in event.message]
    return found


@on_stacks("tensorflow", timeout=590)
def test_a_small_backbone_finishes_exactly(stack):
    use_float64(stack)  # Its fresh BatchNorm magnifies float32's rounding to 3e-4.
    job = job_of(stack, "narrow_mobilenet", 48, 96)
    found = under_host_limit(job, 140)
    assert_same(job([]), found, tolerance=1e-7)


def rise_in_another_fit(model, fit_again):
    """Return how far resident memory rises once all is compiled, and the optimizer has state."""
    model.set_weights(model.get_weights())  # On JAX, Keras can't fit again after use_ema without.
    trim_heap()
    reset_resident_peak()
    before = psutil.Process().memory_info().rss
    fit_again()
    model.get_weights()
    return resident_peak() - before


def unlimited_and_in_shares(job, shares):
    """Return the unlimited outcome, and one for each `n` of `shares` in 1/n of the activations."""
    again = []
    expected = job([], fitted=again.append)
    model = expected.subject
    gradients, state = (
        sum(4 * math.prod(v.shape) for v in variables)
        for variables in (model.trainable_weights, model.optimizer.variables)
    )
    activations = rise_in_another_fit(model, *again) - gradients
    rooms = {share: (state + gradients + activations // share) // MIB for share in shares}
    print(f"activations {activations // MIB} MiB, rooms {rooms}")
    return expected, [under_host_limit(job, room) for room in rooms.values()]


def use_float64(stack):
    import keras

    if stack == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")


ARCHITECTURES = {
    "EfficientNetB0": (64, 96),  # On a CPU, XLA takes 270 MiB for any depthwise gradient.
    "ResNet50": (64, 64),
    "MobileNetV3Small": (64, 128),
    "ConvNeXtTiny": (48, 64),
    "unet": (64, 64),
    "bilstm": (512, 200),
    "transformer": (32, 400),
}


def check_shares(stack, name, jit, shares):
    tighten_heap()
    job = job_of(stack, name, *ARCHITECTURES[name], jit)
    with pytest.MonkeyPatch.context() as patches:
        plans = noting_plans(patches)
        expected, outcomes = unlimited_and_in_shares(job, shares)
    gaps = [largest_difference(expected.weights, found.weights) for found in outcomes]
    print("gaps", gaps)
    if max(gaps) <= 1e-5:
        for found in outcomes:
            assert_same(expected, found)
        return
    # A deep network with fresh BatchNorm magnifies rounding. So must it a nudge of one last bit.
    nudged = largest_difference(expected.weights, job([], compiled=nudge_the_weights).weights)
    print("nudged", nudged)
    assert max(gaps) <= 3 * nudged
    # The same kinds of plan leave no gap in float64, whose convolutions are too slow at full size.
    use_float64(stack)
    small = job_of(stack, name, 8, 32, jit)
    expected = small([])
    for recipe in {plan.recipe for plan in plans}:
        found = run_with(small, lambda planner, r=recipe: planner.follow(r, [2], 0))[0]
        assert_same(expected, found, tolerance=1e-7)


def noting_plans(patches):
    """Return a list that gets each plan which runs to its end."""
    plans, call = [], Schedule.__call__

    def noting(schedule, inputs):
        outputs = call(schedule, inputs)
        plans.append(schedule.plan)
        return outputs

    patches.setattr(Schedule, "__call__", noting)
    return plans


def nudge_the_weights():
    model = KEPT_ALIVE[-1]
    for weight in model.trainable_weights:
        weight.assign(np.nextafter(weight.numpy(), np.inf) * (weight.numpy() != 0))


@pytest.mark.exhaustive
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("jit", [False, True], ids=["graph", "xla"])
@on_stacks("tensorflow", "jax", timeout=1490)
def test_architectures_finish_exactly_in_a_share_of_their_activations(stack, jit, name):
    if stack == "jax" and not jit:
        pytest.skip("JAX traces only with jit_compile")
    check_shares(stack, name, jit, shares=(4, 2))


@pytest.mark.exhaustive
@on_stacks("tensorflow", "jax")
def test_one_long_row_is_cut_along_its_length(stack):
    job, guard = job_of(stack, "one_long_row", 1, 32768), new_guard()
    job_of(stack, "unet", 2, 8)([])  # The threads that it starts count against the limit.
    with ExitStack() as limits:
        found = job(
            [guard], compiled=lambda: limits.enter_context(limited(stack, headroom=330 * MIB))
        )
    assert "along axis 1" in message(guard, "split")
    assert_same(job([]), found)


@pytest.mark.exhaustive
@on_stacks("tensorflow", "jax")
def test_convolutions_under_a_ulimit_do_not_abort(stack):
    """Their kernels map nine times their input, and abort if they can't."""
    job, guard = job_of(stack, "unet", 96, 64), new_guard()
    job_of(stack, "unet", 2, 8)([])
    with ExitStack() as limits:
        found = job(
            [guard], compiled=lambda: limits.enter_context(limited(stack, headroom=520 * MIB))
        )
    assert kinds(guard)
    assert_same(job([]), found)


@on_stacks("jax")
def test_a_ulimit_that_leaves_no_room_to_compile_is_refused_and_does_not_abort(stack):
    from memguard_callbacks.graph_engine.jax.stages import TracedJaxStep
    from tests.support.keras_jobs import contract_job
    from tests.support.limits import WIDE_HEADROOM

    TracedJaxStep.compiler_bytes = WIDE_HEADROOM  # As if each operation were a large model.
    assert_refuses(contract_job(), stack, "too little to compile", headroom=WIDE_HEADROOM)


@on_stacks("tensorflow")
def test_xla_compiles_each_stage_once(stack):
    os.environ["XLA_FLAGS"] += " --xla_dump_to=dump"

    from tests.keras.plans import looping
    from tests.support.keras_jobs import job, mlp

    run_with(job(lambda: mlp(fails_in=None), jit_compile=True), looping(parts=4))
    programs = glob.glob("dump/*inference_function*.before_optimizations.txt")
    stages = Counter(path.split(".")[1].split("__XlaMustCompile")[0] for path in programs)
    assert set(stages.values()) == {1}


@on_stacks("jax")
def test_a_step_that_nothing_fits_is_given_up_after_a_few_plans(stack):
    from memguard_callbacks.adapters.keras import reschedule
    from memguard_callbacks.adapters.keras.engine import KerasStep
    from memguard_callbacks.graph_engine.jax.stages import TracedJaxStep
    from tests.support.keras_jobs import contract_job

    def refuse(*_):
        raise MemoryError

    def compile_all_but_the_last(traced, stage, arrays, compile_=TracedJaxStep.compile):
        plans.extend([1] * stage.is_last)
        return (refuse, 0) if stage.is_last else compile_(traced, stage, arrays)

    plans, reschedule._LEAST_NODES = [], 0
    KerasStep.run, TracedJaxStep.compile = refuse, compile_all_but_the_last
    assert_refuses(contract_job(per_row=MIB), stack, "doesn't fit even with its tensors down to")
    assert len(plans) == 2


@on_stacks("jax")
def test_a_plan_that_just_fails_is_followed_by_one_that_is_just_smaller(stack):
    """Most of each plan is one operation's own need, as with a depthwise gradient on a CPU."""
    from keras import layers

    from memguard_callbacks.adapters.keras.engine import KerasStep
    from memguard_callbacks.graph_engine.planner import Planner
    from memguard_callbacks.recovery.host_limit import DoesNotFit
    from tests.keras.plans import recomputing
    from tests.support.keras_jobs import Ballast, job, mlp

    def build():
        deep = [layers.RepeatVector(256), *(layers.Dense(32, "tanh") for _ in range(6))]
        return mlp(*deep, Ballast(per_row=MIB // 2), layers.GlobalAveragePooling1D(), fails_in=None)

    def refuse(*_):
        raise MemoryError

    def begin_by_recomputing(planner, *args, plan=Planner.plan):
        return plan(planner, *args) if peaks else recomputing(planner)

    def refuse_the_first(schedule, inputs, call=Schedule.__call__):
        peaks.append(peak := schedule.plan.peak)
        if peak >= peaks[0]:
            raise DoesNotFit(peak, 0.98 * peak)
        return call(schedule, inputs)

    run, peaks = job(build), []
    expected = run([])
    KerasStep.run, Planner.plan, Schedule.__call__ = refuse, begin_by_recomputing, refuse_the_first
    assert_same(expected, run([new_guard()]))
    assert 0.9 * peaks[0] < peaks[1] < peaks[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@on_stacks("tensorflow", "jax")
def test_16_bits_in_chunks_are_no_farther_from_float32_than_the_whole_step(stack, policy):
    import keras

    from tests.keras.plans import looping
    from tests.support.keras_jobs import job
    from tests.support.outcomes import largest_difference

    def build():
        dense = [keras.layers.Dense(32, "tanh") for _ in range(2)]
        ends = keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1, dtype="float32")
        return keras.Sequential([keras.Input((256, 4)), *dense, *ends])

    x = np.random.default_rng(0).normal(1, 1, (64, 256, 4)).astype("float32")
    run = job(build, lambda: (x, x[:, 0, :1]), loss="mse")
    exact = run([]).weights
    keras.config.set_dtype_policy(policy)
    whole, in_chunks = run([]).weights, run_with(run, looping())[0].weights
    gaps = [
        largest_difference(*pair)
        for pair in ((exact, whole), (exact, in_chunks), (whole, in_chunks))
    ]
    print(gaps)
    assert gaps[1] <= 1.5 * gaps[0]
