"""Comparing a guarded run under a limit with the same run without either."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from memguard_callbacks import MemGuard, explain
from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.limits import HEADROOM, limited, prepare_device

# A model whose XLA step failed unguarded holds freed buffers, and must not be collected.
KEPT_ALIVE = []
REMEDIES = ("split", "recompute", "offload")


@dataclass
class Outcome:
    weights: list = field(default_factory=list)
    logs: dict = field(default_factory=dict)
    steps: int = 0
    predictions: list = field(default_factory=list)
    subject: object = None


def new_guard(**settings):
    return MemGuard(log_dir=None, **settings)


def kinds(guard):
    return [event.kind for event in guard.events if event.kind in (*REMEDIES, "approximate")]


def message(guard, kind):
    return " ".join(event.message for event in guard.events if event.kind == kind)


def approximations(guard):
    """The causes of the `approximate` events."""
    events = (event for event in guard.events if event.kind == "approximate")
    return {cause for event in events for cause in event.details["causes"]}


def piece_rows(guard):
    return next(event.details["piece_rows"] for event in guard.events if event.kind == "split")


def full_text(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def largest_difference(expected, found):
    assert [np.shape(x) for x in expected] == [np.shape(x) for x in found]
    gaps = [
        np.abs(np.float64(a) - np.float64(b)).max() for a, b in zip(expected, found, strict=True)
    ]
    return float(np.max(gaps, initial=0.0))


def assert_dies_unguarded(job, stack, device="cpu", headroom=HEADROOM):
    with limited(stack, device, headroom), pytest.raises(Exception) as caught:  # noqa: PT011
        job([])
    KEPT_ALIVE.append(caught)
    assert explain(caught.value).resource in ("host_memory", "device_memory"), caught.value


def run_both(job, stack, device="cpu", headroom=HEADROOM, runs_unguarded=False, **settings):
    """Run `job(callbacks) -> Outcome` unlimited, and then guarded with a limit that needs a remedy.

    With `runs_unguarded`, also see it die under that limit without the guard.
    """
    prepare_device(stack, device)
    tighten_heap()  # Or the heap keeps what the unlimited run took, and no limit bites.
    expected, guard = job([]), new_guard(**settings)
    with limited(stack, device, headroom):
        found = job([guard])
    assert set(REMEDIES) & set(kinds(guard))
    if runs_unguarded:
        assert_dies_unguarded(job, stack, device, headroom)
    return expected, found, guard


def assert_same(expected, found, tolerance=1e-5):
    assert found.steps == expected.steps
    assert (gap := largest_difference(expected.weights, found.weights)) <= tolerance, gap
    assert largest_difference(expected.predictions, found.predictions) <= tolerance
    logs = {key: value for key, value in found.logs.items() if "memguard/" not in key}
    assert logs.keys() == expected.logs.keys()
    for key, value in expected.logs.items():
        np.testing.assert_allclose(logs[key], value, rtol=tolerance, atol=tolerance, err_msg=key)


def assert_recovers_exactly(job, stack, device="cpu", tolerance=1e-5, **settings):
    """No step has run twice or on pieces, and all that the user sees is the same."""
    expected, found, guard = run_both(job, stack, device, **settings)
    assert "approximate" not in kinds(guard), message(guard, "approximate")
    assert_same(expected, found, tolerance)
    return guard


def assert_pieces_add_up(job, stack, device="cpu", tolerance=1e-5, split_step="last", **settings):
    """The user has asked for the step itself to be split, and this step comes out the same."""
    expected, found, guard = run_both(job, stack, device, split_step=split_step, **settings)
    assert "step" in [event.details["scope"] for event in guard.events if event.kind == "split"]
    assert approximations(guard) <= {"once_per_piece"}, message(guard, "approximate")
    assert_same(expected, found, tolerance)
    return guard


def assert_refuses(job, stack, reason, device="cpu", headroom=HEADROOM, **settings):
    """The framework's own error comes out, with the reason."""
    prepare_device(stack, device)
    with limited(stack, device, headroom), pytest.raises(Exception) as caught:  # noqa: PT011
        job([new_guard(**settings)])
    error = caught.value
    assert not type(error).__module__.startswith("memguard_callbacks")
    assert explain(error).resource in ("host_memory", "device_memory"), error
    assert reason in full_text(error), full_text(error)
    return error
