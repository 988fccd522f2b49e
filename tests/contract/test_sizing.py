"""One real failure is enough to find the pieces, and they are as few as fit."""

import contextlib

import pytest

from memguard_callbacks.patching import patch
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.children import CONTRACT_STACKS, on_stacks
from tests.support.jobs import contract_job
from tests.support.limits import MIB, limited
from tests.support.outcomes import assert_same, kinds, new_guard, piece_rows

# So much that what a framework takes to compile changes no count of rows. None of it is touched.
ROOM = 4096 * MIB
ORDERS = pytest.mark.parametrize("order", [None, "first"])


@contextlib.contextmanager
def refusals():
    """The allocations that are refused within it."""
    errors = []

    def note(ran_out, attempts, error):
        resource = ran_out(attempts, error)
        if resource and error not in errors:
            errors.append(error)
        return resource

    with patch(Attempts, "ran_out", note):
        yield errors


def recovered(stack, job, order, room=ROOM, reference=None):
    expected, guard = (reference or job)([]), new_guard(split_step=order)
    with limited(stack, headroom=room), refusals() as errors:
        assert_same(expected, job([guard]))
    assert "split" in kinds(guard)
    return guard, len(errors)


def with_ballast(stack, order, **options):
    reference = contract_job(stack, **{**options, "fails_in": None})
    return recovered(stack, contract_job(stack, **options), order, reference=reference)


@ORDERS
@pytest.mark.parametrize("fails_in", ["forward", "backward"])
@on_stacks(*CONTRACT_STACKS)
def test_three_pieces_are_found_at_once(stack, order, fails_in):
    size = {"rows": 96, "batch_size": 48, "per_row": ROOM // 21}
    guard, failures = with_ballast(stack, order, fails_in=fails_in, **size)
    assert (failures, piece_rows(guard)) == (1, 16)


@ORDERS
@pytest.mark.exhaustive_where_traced
@on_stacks(*CONTRACT_STACKS)
def test_a_batch_sixteen_times_too_large_fails_once(stack, order):
    guard, failures = with_ballast(stack, order, rows=152, batch_size=152, per_row=ROOM * 2 // 19)
    assert (failures, piece_rows(guard)) == (1, 8)


@ORDERS
@on_stacks(*CONTRACT_STACKS)
def test_a_smaller_batch_that_is_sure_not_to_fit_does_not_fail(stack, order):
    _, failures = with_ballast(stack, order, rows=84, batch_size=48, per_row=ROOM // 14, epochs=1)
    assert failures == 1


@on_stacks("lightning")
def test_activations_that_fill_the_room_bit_by_bit_settle_on_the_fewest_pieces(stack):
    from tests.below.models import Module, Network, rows, training

    sizes = []

    class Counted(Module):
        def training_step(self, batch, batch_idx):
            sizes.append((batch_idx, len(batch[0])))
            return self.loss(self, *batch)

    tighten_heap()  # Or what the unlimited run has freed would be room for the next.
    job = training(lambda: Counted(Network()), lambda: rows(5 * 36, 36))
    guard, failures = recovered(stack, job, "first", room=230 * MIB)
    assert (failures, piece_rows(guard)) == (2, 9)
    assert sizes[-4:] == [(3, 12), (4, 12), (4, 12), (4, 12)]


@ORDERS
@on_stacks("lightning")
def test_a_cards_figures_serve_as_the_hosts_do(stack, order):
    """The card is a stand-in: it reports its memory, and refuses ballast in CUDA's words."""
    import torch

    from memguard_callbacks.frameworks import DeviceMemory
    from memguard_callbacks.frameworks import torch as torch_figures

    refused, empty = [], torch.empty

    def on_the_card(*size, **options):
        if options.get("dtype") is not torch.uint8:
            return empty(*size, **options)
        if size[0] > ROOM:
            refused.append(size[0])
            words = f"CUDA out of memory. Tried to allocate {size[0] / MIB:.2f} MiB."
            raise torch.OutOfMemoryError(words)
        return None

    size = {"rows": 96, "batch_size": 48, "per_row": ROOM // 21}
    expected, guard = contract_job(stack, fails_in=None, **size)([]), new_guard(split_step=order)
    torch.empty = on_the_card
    torch_figures.memory = lambda: [DeviceMemory(0, ROOM, ROOM, 2 * ROOM)]
    assert_same(expected, contract_job(stack, **size)([guard]))
    assert (len(refused), piece_rows(guard)) == (1, 16)
