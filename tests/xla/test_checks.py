"""The checks for a TPU's owner, on torch_xla's CPU device, whose memory really runs out."""

import functools

import pytest

from memguard_callbacks.tpu import torch_xla_checks
from tests.support.children import on_stacks
from tests.support.limits import MIB, limited
from tests.support.outcomes import new_guard


def failed(room, **settings):
    """Ballast makes the batch too large: near a limit, the CPU's products abort the process."""
    from tests.xla.jobs import HEADROOM, start_xla

    start_xla()
    from tests.xla.ballast import ballast

    loss = torch_xla_checks._loss
    torch_xla_checks._loss = lambda model, batch: loss(model, ballast(batch))
    with limited("lightning", headroom=HEADROOM):
        guard = functools.partial(new_guard, split_step="last", **settings)
        results = dict(torch_xla_checks.checks(guard, room))
    return [claim for claim, holds in results.items() if not holds]


@on_stacks("lightning", timeout=400)
def test_all_hold(stack):
    assert not (claims := failed(MIB)), claims


@pytest.mark.parametrize(
    ("room", "retries", "claim"),
    [(MIB // 2, True, "runs out, and is recovered"), (MIB, False, "too large is recovered")],
)
@on_stacks("lightning")
def test_a_batch_that_fits_or_is_not_recovered_fails(stack, room, retries, claim):
    loop, lightning = failed(room, retry_oom=retries)
    assert claim in loop
    assert claim in lightning
