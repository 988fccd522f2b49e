"""Python drops a Ctrl-C that lands in a finalizer, and the guard runs many as it frees memory."""

import gc
import signal
import sys

import pytest

from memguard_callbacks.interrupts import interrupts_kept
from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.children import CONTRACT_STACKS, on_stacks
from tests.support.jobs import contract_job, headroom_for
from tests.support.limits import HEADROOM, limited
from tests.support.outcomes import new_guard

PACKAGE = "memguard_callbacks."


def interrupt_in_a_collection_under(function):
    """Press Ctrl-C once, in a callback of the collector such as JAX has.

    Name the function with its module if another one that the job calls has the same name.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    presses = [signal.SIGINT]

    def press(phase, _):
        frame = sys._getframe() if presses and phase == "start" else None
        while frame:
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
            if name.startswith(PACKAGE) and name.endswith(f".{function}"):
                return signal.raise_signal(presses.pop())
            frame = frame.f_back
        return None

    gc.callbacks.append(press)


def assert_is_interrupted(stack, guard, ballast=False):
    hook, headroom = sys.unraisablehook, HEADROOM if ballast else headroom_for(stack)
    tighten_heap()
    # Lightning turns an interrupt into an exit.
    with limited(stack, headroom=headroom), pytest.raises((KeyboardInterrupt, SystemExit)):
        contract_job(stack, ballast=ballast)([guard])
    assert sys.unraisablehook is hook


@on_stacks(*CONTRACT_STACKS)
def test_an_interrupt_while_a_failed_step_is_freed_ends_the_run(stack):
    interrupt_in_a_collection_under("errors.release")
    assert_is_interrupted(stack, guard := new_guard())
    assert [run.status for run in guard.report().runs] == ["interrupted"]


@pytest.mark.parametrize("function", ["run_microbatch", "ladder.recover"])
@on_stacks("torch", "lightning")
def test_an_interrupt_in_a_finalizer_among_the_pieces_ends_the_run(stack, function):
    interrupt_in_a_collection_under(function)
    gc.set_threshold(50)
    assert_is_interrupted(stack, new_guard(split_step="first"), ballast=True)


@pytest.mark.parametrize("function", ["_forget", "make_room", "_run_in_parts"])
@on_stacks("lightning")
def test_an_interrupt_within_the_torch_engine_ends_the_run(stack, function):
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def press(frame, event, _):
        if event == "call" and frame.f_code.co_name == function:
            raise KeyboardInterrupt  # That also ends the tracing.

    sys.settrace(press)
    assert_is_interrupted(stack, new_guard())


@on_stacks("jax")
def test_an_interrupt_while_a_rollback_copy_is_taken_ends_the_run(stack):
    interrupt_in_a_collection_under("on_host")
    assert_is_interrupted(stack, new_guard())


@on_stacks("jax")
def test_weights_are_put_back_before_an_interrupt_takes_effect(stack):
    import keras
    import numpy as np

    from tests.support.keras_jobs import mlp
    from tests.support.outcomes import KEPT_ALIVE

    interrupt_in_a_collection_under("undo_attempt")
    gc.set_threshold(1, 10**6)
    assert_is_interrupted(stack, new_guard())
    keras.utils.set_random_seed(0)
    np.testing.assert_equal(KEPT_ALIVE[-1].get_weights(), mlp().get_weights())


@pytest.mark.parametrize("function", ["collect_garbage", "_models_and_tensors"])
@on_stacks("lightning")
def test_an_interrupt_between_folds_ends_the_loop(stack, function):
    begun, folds = [], iter(new_guard().folds(range(3)))
    next(folds)
    interrupt_in_a_collection_under(function)
    gc.set_threshold(1, 10**6)
    with pytest.raises(KeyboardInterrupt):
        begun.extend(folds)
    assert begun == []


def test_other_errors_in_finalizers_are_reported_as_ever(monkeypatch):
    class Faulty:
        def __del__(self):
            raise ValueError

    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda dropped: reported.append(dropped.exc_type))
    with interrupts_kept():
        Faulty()
    assert reported == [ValueError]
