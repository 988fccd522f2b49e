"""A guard changes nothing in a healthy run, and leaves nothing behind."""

import copy
import pickle
import threading
import time

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.probes.host import HostProbe
from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.children import CONTRACT_STACKS, KERAS_STACKS, on_stacks
from tests.support.jobs import contract_job, headroom_for
from tests.support.limits import limited, prepare_device
from tests.support.outcomes import KEPT_ALIVE, kinds, new_guard


def assert_identical(expected, found):
    for wanted, array in zip(
        expected.weights + expected.predictions, found.weights + found.predictions, strict=True
    ):
        assert wanted.tobytes() == array.tobytes()
    assert {k: v for k, v in found.logs.items() if "memguard/" not in k} == expected.logs


def wait_for_no_watcher():
    deadline = time.monotonic() + 30
    while any(thread.name == "memguard" for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@on_stacks(*CONTRACT_STACKS, gpu_too=True)
def test_one_guard_leaves_two_runs_identical_bit_for_bit(stack, device):
    prepare_device(stack, device)
    job = contract_job(stack, fails_in=None, noisy=True, rows=75, evaluates=True)
    expected, guard = job([]), MemGuard(sample_seconds=0.01)
    for _ in range(2):
        found = job([guard])
        assert_identical(expected, found)
    assert kinds(guard) == []
    assert vars(found.subject).keys() == vars(expected.subject).keys()
    wait_for_no_watcher()


@on_stacks("tensorflow", gpu_too=True)
def test_xla_runs_are_identical_bit_for_bit(stack, device):
    prepare_device(stack, device)
    job = contract_job(stack, fails_in=None, noisy=True, jit=True, evaluates=True, epochs=1)
    assert_identical(job([]), job([new_guard()]))


@on_stacks("tensorflow")
def test_a_step_whose_graph_the_guard_cannot_read_runs_as_keras_built_it(stack):
    from memguard_callbacks.adapters.keras.tensorflow.graph_step import GraphStep

    GraphStep.inspect = lambda self, concrete: 1 / 0
    job = contract_job(stack, fails_in=None, noisy=True, epochs=1)
    assert_identical(job([]), job([new_guard()]))


@pytest.mark.exhaustive_where_traced
@on_stacks(*CONTRACT_STACKS)
def test_broken_probes_cost_only_their_keys(stack):
    def broken(self, quickly):
        raise OSError("no /proc here")

    HostProbe.read = broken
    job = contract_job(stack, fails_in=None)
    found = job([MemGuard(sample_seconds=0.01)])
    assert_identical(job([]), found)
    assert "memguard/host_used_gib" not in found.logs
    assert len(found.logs["memguard/disk_free_gib"]) >= 2


@pytest.mark.parametrize(
    "kind",
    [pytest.param(RuntimeError, marks=pytest.mark.exhaustive_where_traced), KeyboardInterrupt],
)
@on_stacks(*CONTRACT_STACKS)
def test_other_exceptions_pass_untouched_and_leave_no_trace(stack, kind):
    error, steps = kind("my loader is out of memory cards"), iter(range(99))

    def hook():
        if next(steps) == 1:
            raise error

    guard, job = new_guard(host_limit="64GiB"), contract_job(stack, fails_in=None)
    # Lightning turns an interrupt into an exit.
    with pytest.raises((kind, SystemExit)) as caught:
        contract_job(stack, fails_in=None, hook=hook)([guard])
    assert error in (caught.value, caught.value.__context__)
    assert str(error) == "my loader is out of memory cards"
    assert not hasattr(error, "__notes__")
    assert guard.events == []
    wait_for_no_watcher()
    if stack in KERAS_STACKS:
        model = KEPT_ALIVE[-1]
        assert model.train_function.__module__.startswith("keras")
        twin = pickle.loads(pickle.dumps(model))
        np.testing.assert_array_equal(twin.get_weights()[0], model.get_weights()[0])
    assert_identical(job([]), job([guard]))


def recovered_by(stack, *guards):
    tighten_heap()
    with limited(stack, headroom=headroom_for(stack)):
        contract_job(stack, rows=32, epochs=1)(list(guards))
    return kinds(guards[0])


@on_stacks("torch", "lightning", "transformers", "loop")
def test_a_guard_that_has_recovered_copies_and_starts_whole_again(stack):
    guard, job = new_guard(), contract_job(stack, rows=32, epochs=1)
    assert "split" in (remedies := recovered_by(stack, guard))
    expected = job([])
    for twin in (guard, copy.deepcopy(guard), pickle.loads(pickle.dumps(guard))):
        assert isinstance(twin, MemGuard)
        assert_identical(expected, job([twin]))
        assert kinds(twin) == remedies


@on_stacks("torch", "lightning")
def test_a_deep_copy_reports_to_its_original(stack):
    guard = new_guard()
    twin = copy.deepcopy(copy.deepcopy(guard))
    assert recovered_by(stack, twin) == kinds(guard) != []
    assert guard.report().to_dict()["runs"] == twin.report().to_dict()["runs"] != []


@on_stacks("torch", "lightning", "transformers")
def test_a_second_guard_in_the_list_does_nothing(stack):
    assert "split" in recovered_by(stack, new_guard(), second := new_guard())
    assert kinds(second) == []
