"""A healthy step runs little of the guard's code, since each call finds the caches cold."""

import os
import statistics
import sys

import memguard_callbacks
from tests.support.children import CONTRACT_STACKS, on_stacks
from tests.support.jobs import contract_job
from tests.support.outcomes import new_guard

_PACKAGE = os.path.dirname(memguard_callbacks.__file__)
_MOST_CALLS = {"tensorflow": 45, "jax": 40, "torch": 50}
_MOST_IN_TORCHS_TRAINERS = 75


@on_stacks(*CONTRACT_STACKS)
def test_a_routine_step_stays_within_its_budget_of_calls(stack):
    if stack not in ("tensorflow", "jax"):
        from memguard_callbacks.recovery import risk

        risk._READING_SHARE = 1e-9  # Or a busy machine's slow steps would each read the room.
    calls = []

    def count(frame, event, _):
        calls[-1] += event == "call" and frame.f_code.co_filename.startswith(_PACKAGE)

    def before_step():
        calls.append(0)
        sys.setprofile(count)

    job = contract_job(stack, hook=before_step, fails_in=None, rows=32 * 30, epochs=1)
    job([new_guard()])
    sys.setprofile(None)
    # Some steps also take a sample.
    assert 0 < statistics.median(calls[5:29]) <= _MOST_CALLS.get(stack, _MOST_IN_TORCHS_TRAINERS)
