"""Real fits on a machine that kills."""

import contextlib
import ctypes
import gc
import os

import numpy as np
import psutil
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.frameworks.jax import compiled_programs
from memguard_callbacks.watch.pressure import Relief
from tests.journal.support import PlainLoop, begin_run, events
from tests.rescue.programs import assert_same, train, warm_up
from tests.support.children import on_stacks
from tests.support.clock import Clock, guard_with
from tests.support.machine import MIB, die_if_outgrown, end_script, events_of, last_run, run_program

PR_SET_THP_DISABLE = 41
kept = []


def block(mebibytes):
    made = np.ones(int(mebibytes * MIB), "uint8")
    die_if_outgrown()
    return made


def leak(step):
    kept.append(block(8))


def make_garbage(step):
    gc.disable()  # As if few objects were made.
    cycle = [block(8)]
    cycle.append(cycle)


def checkpoints():
    return [name for name in os.listdir("memguard_logs") if not name.endswith((".jsonl", ".fit"))]


@on_stacks(default=["lightning"])
def test_a_run_whose_growth_is_garbage_finishes(stack):
    warm_up(stack)

    def program(guard):
        return lambda: train(stack, guard, make_garbage, epochs=2, steps=60)

    assert run_program(program(None), room=500).status == -9
    assert run_program(program({}), room=500).status == 0
    run = last_run()
    assert {event["kind"] for event in run["events"]} == {"relief"}
    assert run["events"][0]["details"]["freed_bytes"] > 32 * MIB
    assert (run["status"], checkpoints()) == ("finished", [])


@pytest.mark.parametrize("is_freed_between", [False, True])
@on_stacks("lightning")
def test_garbage_that_piles_up_between_two_checks_is_not_taken_for_a_steps_need(
    stack, is_freed_between
):
    warm_up(stack)
    clock = Clock()
    clock.monotonic = lambda: clock.offset

    def each_step(step):
        make_garbage(step)
        kept.append(block(0.25))
        clock.advance(2 * (step % 40 == 0))
        if is_freed_between and step % 40 == 39:  # The search for leaks does so at odd moments.
            next(each for each in gc.get_objects() if type(each) is Relief).relieve()
        if step == 250:
            raise InterruptedError

    def program():
        with contextlib.suppress(InterruptedError):
            train(stack, guard_with(clock, rescue_path="rescue"), each_step, epochs=99, steps=100)

    assert run_program(program, room=500).status == 0
    run = last_run()
    assert events_of(run, "relief")
    assert not events_of(run, "rescue")


@on_stacks("lightning")
def test_a_run_whose_growth_is_holes_in_the_heap_finishes(stack):
    def fragment(step):
        """Each step's blocks are too large for the holes that the earlier ones have left."""
        size = 80_000 + 300 * step
        blocks = [(b"x" * size, np.empty(size, "uint8")) for _ in range(40)]
        kept.extend(untouched for _, untouched in blocks)
        die_if_outgrown()

    def program(guard):
        return lambda: train(stack, guard, fragment, epochs=2, steps=70)

    # A huge page would make the untouched blocks resident too, and leave no holes.
    assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0
    assert run_program(program(None), room=250).status == -9
    assert run_program(program({}), room=250).status == 0
    assert events_of(last_run(), "relief")


@pytest.mark.exhaustive
@on_stacks("jax")
def test_compiled_programs_are_dropped_only_once_they_pile_up(stack):
    import jax

    run = begin_run(MemGuard(), trainer=type("Loop", (PlainLoop,), {"backend": "jax"})())
    relief, double = Relief(run), jax.jit(lambda x: 2 * x)
    double(np.ones(1))
    relief.note_warmed_up()
    for shapes, left in ((5, 5), (20, 0)):
        for rows in range(1, shapes + 1):
            double(np.ones(rows))
        relief.relieve()
        assert compiled_programs() == left


@on_stacks(default=["lightning"])
def test_a_leak_is_named_and_saved_before_the_kill_and_the_next_run_goes_on(stack):
    warm_up(stack)

    def program(guard, each_step=None):
        return lambda: (train(stack, guard, each_step, epochs=4, steps=25), end_script())[0]

    assert run_program(program({"resume": True}, leak), room=500).status == -9
    killed = last_run()
    (warning,), (rescue,) = events_of(killed, "leak"), events_of(killed, "rescue")
    assert "kept`, a list, has" in warning["message"]
    assert 1 <= len(events_of(killed, "relief")) <= 2
    assert (killed["status"], killed["kill_cause"]) == ("killed", "memory_limit")
    assert killed["checkpoint"] == rescue["details"]["path"]
    assert [os.path.basename(killed["checkpoint"])] == checkpoints()
    assert rescue["step"] > killed["step"] - 20

    resumed = run_program(program({"resume": True})).result
    assert resumed.steps == 100 - rescue["step"]
    assert_same(resumed, run_program(program(None)).result)
    assert (last_run()["status"], checkpoints()) == ("finished", [])


@on_stacks("lightning")
def test_a_run_that_is_saved_and_finishes_all_the_same_leaves_nothing(stack):
    def program():
        guard = MemGuard()
        train(stack, guard, lambda step: events(guard, "rescue") or leak(step), 4, 25)

    assert run_program(program, room=400).status == 0
    run = last_run()
    assert events_of(run, "rescue")[0]["details"]["path"]
    assert (run["status"], run["checkpoint"], checkpoints()) == ("finished", None, [])
    assert "was not needed" in run["story"]


@on_stacks("lightning")
def test_without_a_folder_nothing_is_written(stack):
    def program():
        guard = MemGuard(log_dir=None)
        train(stack, guard, lambda step: events(guard, "rescue") or leak(step), 4, 25)
        return events(guard, "rescue")[0].details["path"], os.listdir()

    assert run_program(program, room=400).result == (None, [])


@on_stacks("lightning")
def test_a_leak_of_a_few_large_steps_is_named_and_stopped(stack):
    def program():
        return train(stack, {"rescue_path": "r.ckpt"}, lambda step: kept.append(block(90)))

    assert run_program(program, room=750).status == 0
    run = last_run()
    assert "kept`, a list" in events_of(run, "leak")[0]["message"]
    assert (run["status"], run["stopped_for"]) == ("stopped", "host_memory")
    assert os.path.exists("r.ckpt")


def leak_slowly(stack, at_step, steps, **settings):
    """Leak 2 MiB a step, and call `at_step` with each step. Returns the run, as it is reported."""

    def each_step(step):
        clock.advance(1)
        kept.append(block(2))
        at_step(step)

    guard = guard_with(clock := Clock(), **settings)
    run_program(lambda: train(stack, guard, each_step, 3, steps // 3, limit_val_batches=0), 450)
    return last_run()


def all_but(mebibytes):
    return block(psutil.virtual_memory().available / MIB - mebibytes)


def alarms(run):
    return [event for event in events_of(run, "rescue") if "running out" in event["message"]]


@on_stacks("lightning")
def test_one_large_step_amid_a_slow_leak_is_no_alarm_and_the_leak_is_named(stack):
    run = leak_slowly(stack, lambda step: step == 20 and all_but(60), 300, rescue_path="r.ckpt")
    (alarm,), (warning,) = alarms(run), events_of(run, "leak")
    # A fit that is to stop keeps a fifth of the limit free.
    assert alarm["details"]["host_available"] < warning["details"]["limit"] / 5 + 16 * MIB
    assert (run["status"], run["stopped_for"]) == ("stopped", "host_memory")
    assert "kept`, a list" in warning["message"]


@on_stacks("lightning")
def test_a_fit_that_a_second_large_step_kills_has_been_saved(stack):
    sizes = []

    def twice(step):
        if step in (20, 70):
            sizes.append(psutil.virtual_memory().available / MIB - 60)
            block(sizes[0])

    run = leak_slowly(stack, twice, 300)
    assert (run["status"], run["kill_cause"], alarms(run)) == ("killed", "memory_limit", [])
    assert os.path.exists(run["checkpoint"])


@pytest.mark.parametrize("steps", [30, 300])
@on_stacks("lightning")
def test_a_step_that_keeps_much_amid_a_slow_leak_is_not_taken_for_its_rate(stack, steps):
    once = []
    run = leak_slowly(stack, lambda step: step == 20 and once.append(all_but(80)), steps)
    if steps == 30:  # The slow leak leaves room to the end.
        assert (run["status"], alarms(run)) == ("finished", [])
    else:
        (warning,) = events_of(run, "leak")
        assert alarms(run)
        assert "kept`, a list" in warning["message"]
        assert MIB < warning["details"]["growth_per_step"] < 5 * MIB  # Over 13 with that step.


@on_stacks("torch", "lightning")
def test_a_leak_in_the_last_validation_does_not_cost_the_training(stack):
    def program(in_validation):
        return lambda: train(stack, {"resume": True}, None, 1, 6, 8, in_validation, validated=100)

    assert run_program(program(leak), room=400).status == -9
    killed = last_run()
    assert killed["memory_growing"]
    assert "within one validation" in events_of(killed, "leak")[0]["message"]
    assert run_program(program(None)).result[1:] == (6, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["r.keras", "r.weights.h5", "r.ckpt"])
@on_stacks("torch")
def test_the_save_of_a_large_model_does_not_kill(stack, name):
    """The weights and Adam's state take 190 MiB, which is more than is left when it is saved."""
    stack = "lightning" if name == "r.ckpt" else stack

    def grow(step):
        kept.append(block(12))

    def program():
        return train(stack, {"rescue_path": name}, grow, epochs=9, width=1_800_000).steps

    ending = run_program(program, room=900)
    assert ending.status == 0
    assert os.path.getsize(name) > 180 * MIB


@on_stacks(default=["lightning"])
def test_healthy_runs_near_the_limit_are_left_alone(stack):
    warm_up(stack)
    clock = Clock()

    def sits_close(step):
        if step == 0:
            kept.append(block(psutil.virtual_memory().available / MIB - 250))
        if step == 20:
            kept.append(block(psutil.virtual_memory().available / MIB - 90))
        clock.advance(1)

    def has_large_steps(step):
        block(0.8 * psutil.virtual_memory().available / MIB if step % 8 == 7 else 1)

    for each_step in (sits_close, has_large_steps):
        ending = run_program(
            lambda h=each_step: train(stack, guard_with(clock), h, steps=15), room=600
        )
        assert ending.status == 0
        assert {event["kind"] for event in last_run()["events"]} <= {"relief"}
        assert checkpoints() == []
