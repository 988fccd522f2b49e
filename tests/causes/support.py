"""Runs whose memory is limited from some point on."""

import contextlib
import gc

import pytest

from memguard_callbacks import MemGuard
from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.limits import MIB, host_headroom
from tests.support.outcomes import full_text

ADVICE_FOR_A_STEP = ("Use a smaller batch", "split_step=", "larger than the others")


class Squeeze(contextlib.ExitStack):
    """`squeeze(mib)` leaves that much free until the block ends. Only the first call counts."""

    is_on = False

    def __call__(self, mebibytes):
        if not self.is_on:
            self.is_on = True
            gc.collect()
            self.enter_context(host_headroom(mebibytes * MIB))


def survives(job, guard=None):
    """`job(guard, squeeze)`'s result."""
    with Squeeze() as squeeze:
        return job(guard or MemGuard(), squeeze)


def dies(job, *causes, **settings):
    """Return what the guard adds to the error, whose first causes must be these in the report."""
    guard = MemGuard(**settings)
    with pytest.raises(Exception) as caught:  # noqa: PT011
        survives(job, guard)
    text = full_text(caught.value)
    print(text)
    words = text.partition("MemGuard: ")[2]
    report = guard.report().to_dict()
    error = report["runs"][-1]["error"]
    assert report["runs"][-1]["status"] == "failed"
    assert (error["resource"], error["causes"][: len(causes)]) == ("host_memory", [*causes]), text
    assert words.count(error["summary"]) == words.count("Host memory (RAM)") == 1
    if "activations" not in causes:
        assert not [x for x in ADVICE_FOR_A_STEP if x in f"{words} {report['advice']}"]
    if "kept" not in causes:
        assert "has grown" not in words
    del caught
    gc.collect()
    return words


def on_keras(*usual):
    """Keras 3 on each backend, and tf-keras. The test takes `stack` and `library`.

    All but the `usual` ones, which are backends or "tf_keras", are exhaustive.
    """
    cases = {stack: (stack, "keras") for stack in KERAS_STACKS}
    cases["tf_keras"] = ("tensorflow", "tf_keras")
    marked = [
        pytest.param(*case, marks=() if name in usual else pytest.mark.exhaustive)
        for name, case in cases.items()
    ]

    def decorate(test):
        in_parent = on_stacks()(test)
        in_parent.pytestmark = []
        return pytest.mark.parametrize(("stack", "library"), marked)(in_parent)

    return decorate
