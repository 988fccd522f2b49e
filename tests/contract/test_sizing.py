"""With `split_step`, one real failure is enough to find the pieces, and they are as few as fit."""

import contextlib

import pytest

from memguard_callbacks.patching import patch
from memguard_callbacks.recovery.attempts import Attempts
from tests.support.children import CONTRACT_STACKS, on_stacks
from tests.support.jobs import contract_job
from tests.support.limits import MIB, limited
from tests.support.outcomes import assert_same, kinds, new_guard, piece_rows

# So much that what a framework takes to compile changes no count of rows. None of it is touched.
ROOM = 4096 * MIB


@contextlib.contextmanager
def refusals():
    """The allocations that are refused within it."""
    errors = []

    def note(oom_resource, attempts, error):
        resource = oom_resource(attempts, error)
        if resource and error not in errors:
            errors.append(error)
        return resource

    with patch(Attempts, "oom_resource", note):
        yield errors


def recovered(stack, job, room=ROOM, reference=None):
    expected, guard = (reference or job)([]), new_guard(split_step="first")
    with limited(stack, headroom=room), refusals() as errors:
        assert_same(expected, job([guard]))
    assert "split" in kinds(guard)
    return guard, len(errors)


def with_ballast(stack, **options):
    reference = contract_job(stack, **{**options, "fails_in": None}, ballast=True)
    return recovered(stack, contract_job(stack, ballast=True, **options), reference=reference)


@pytest.mark.parametrize(
    "fails_in", [pytest.param("forward", marks=pytest.mark.exhaustive_where_traced), "backward"]
)
@on_stacks(*CONTRACT_STACKS)
def test_three_pieces_are_found_at_once(stack, fails_in):
    size = {"rows": 96, "batch_size": 48, "per_row": ROOM // 21}
    guard, failures = with_ballast(stack, fails_in=fails_in, **size)
    assert (failures, piece_rows(guard)) == (1, 16)


@pytest.mark.exhaustive_where_traced
@on_stacks(*CONTRACT_STACKS)
def test_a_batch_sixteen_times_too_large_fails_once(stack):
    guard, failures = with_ballast(stack, rows=152, batch_size=152, per_row=ROOM * 2 // 19)
    assert (failures, piece_rows(guard)) == (1, 8)


@pytest.mark.exhaustive_where_traced
@on_stacks(*CONTRACT_STACKS)
def test_a_smaller_batch_that_is_sure_not_to_fit_does_not_fail(stack):
    _, failures = with_ballast(stack, rows=84, batch_size=48, per_row=ROOM // 14, epochs=1)
    assert failures == 1


@on_stacks("sim")
def test_activations_that_fill_the_room_bit_by_bit_settle_on_the_fewest_pieces(stack):
    """A third of the batch fits, and half doesn't. Only a card's limit is exact enough for that."""
    import torch

    from tests.engine.models import Module, Network, rows
    from tests.engine.on_a_card import Unlimited, in_lightning

    sizes = []

    class Counted(Module):
        def training_step(self, batch, batch_idx):
            sizes.append((batch_idx, len(batch[0])))
            return self.loss(self, *batch)

    job = in_lightning(lambda: Counted(Network(length=256)), lambda: rows(5 * 36, 36), max_epochs=1)
    unlimited = Unlimited(job)
    with refusals() as errors:
        guard = new_guard(split_step="first")
        found = unlimited.run([guard], lambda: unlimited.leave(0.45))
    torch.testing.assert_close(found["weights"], unlimited.outcome["weights"])
    assert (len(errors), piece_rows(guard)) == (2, 9)
    assert sizes[-4:] == [(3, 12), (4, 12), (4, 12), (4, 12)]


@on_stacks("sim")
def test_a_cards_figures_serve_as_the_hosts_do(stack):
    import torch

    from tests.engine.on_a_card import Unlimited, in_a_loop
    from tests.support.torch_ballast import ballast

    def step(model, x):
        return ballast(model(x), per_row=MIB).mean()

    run = Unlimited(
        in_a_loop(
            lambda: torch.nn.Linear(4, 1), step, lambda: torch.ones(2, 48, 4).double().to("sim")
        )
    )
    guard = new_guard(split_step="first")
    torch.testing.assert_close(run.run([guard], lambda: run.leave(21 / 48)), run.outcome)
    assert (torch.sim.failures(), piece_rows(guard)) == (1, 16)
