"""Generated steps under a limit give all that the unlimited run gives, or the original error."""

import functools
import gc
import itertools
import random

import pytest
import torch

from tests.engine.generated import train
from tests.engine.on_a_card import CARDS, Unlimited, UnlimitedOnGpus
from tests.support.children import on_stacks
from tests.support.outcomes import full_text, kinds, new_guard


def seeds(first, size):
    """Half a block of seeds for `make test`, and ten blocks more for `make test-all`."""
    edges = [first, *range(first + size // 2, first + 11 * size, size)]
    blocks = [range(*pair) for pair in itertools.pairwise(edges)]
    marked = [
        pytest.param(block, id=f"from {block[0]}", marks=[pytest.mark.exhaustive] * bool(n))
        for n, block in enumerate(blocks)
    ]
    return pytest.mark.parametrize("block", marked)


def unlimited(seed, kind=Unlimited):
    print(f"Seed {seed}")
    return kind(functools.partial(train, seed))


def is_recovered(run, on_start):
    try:
        guard = run.assert_same(on_start)
    except torch.OutOfMemoryError as error:
        assert "MemGuard: " in full_text(error)  # noqa: PT017
        assert "in less memory failed" not in full_text(error)  # noqa: PT017
        print(full_text(error))
        return False
    return guard


@seeds(0, 36)
@on_stacks("sim", timeout=500)
def test_at_two_fifths_of_its_need_or_more_a_step_is_recovered(stack, block):
    guards = []
    for seed in block:
        run, share = unlimited(seed), random.Random(seed).uniform(0.4, 0.9)
        guards.append(is_recovered(run, functools.partial(run.leave, share)))
    assert sum(bool(guard and kinds(guard)) for guard in guards) >= 0.97 * len(block)


@seeds(1000, 10)
@on_stacks("sim", timeout=500)
def test_down_to_a_tenth_of_its_need_a_step_is_exact_or_stopped(stack, block):
    recovered = 0
    for seed in block:
        run, share = unlimited(seed), random.Random(seed).uniform(0.1, 0.4)
        recovered += bool(is_recovered(run, functools.partial(run.leave, share)))
    assert recovered >= 0.7 * len(block)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"])
@seeds(4000, 16)
@on_stacks("loop", timeout=500)
def test_on_a_gpu_a_step_is_recovered_at_two_fifths_and_exact_or_stopped_below(
    stack, device, block
):
    train(block[0], [])  # cuBLAS keeps its workspaces, which are no part of a step's need.
    guards = []
    for seed in block:
        run, rng = unlimited(seed, UnlimitedOnGpus), random.Random(seed)
        guards.append(is_recovered(run, functools.partial(run.leave, rng.uniform(0.4, 0.9))))
        is_recovered(run, functools.partial(run.leave, rng.uniform(0.1, 0.4)))
    assert sum(bool(guard and kinds(guard)) for guard in guards) >= 0.97 * len(block)


@seeds(2000, 18)
@on_stacks("sim", timeout=500)
def test_a_run_that_just_fits_is_untouched(stack, block):
    # With a backward thread for each card, the peak depends on which of them is ahead.
    torch.autograd.set_multithreading_enabled(False)
    for seed in block:
        run = unlimited(seed)
        assert not kinds(run.assert_same(functools.partial(run.leave, 1.01), tolerance=0))


@seeds(3000, 18)
@on_stacks("sim", timeout=500)
def test_any_allocation_may_be_refused(stack, block):
    recovered = 0
    for seed in block:
        run, rng, failures = unlimited(seed), random.Random(seed), torch.sim.failures(0)
        nth, times = rng.randint(1, run.allocations - 3), rng.choice([1, 2])
        recovered += bool(
            is_recovered(run, functools.partial(torch.sim.fail_allocation, nth, times, 0))
        )
        assert torch.sim.failures(0) > failures
        torch.sim.fail_allocation(card=0)
    assert recovered >= 0.8 * len(block)  # Some allocations are the trainer's, between its steps.


@seeds(5000, 16)
@on_stacks("sim", timeout=500)
def test_a_step_that_is_refused_at_any_allocation_leaves_nothing_on_the_cards(stack, block):
    for seed in block:
        run = unlimited(seed)
        nth = random.Random(seed).randint(1, run.allocations - 3)
        with pytest.raises(torch.OutOfMemoryError):
            run.run([new_guard()], functools.partial(torch.sim.fail_allocation, nth, 10**6, 0))
        torch.sim.fail_allocation(card=0)
        while gc.collect():  # A graph's hook may be what holds the model.
            pass
        assert [torch.sim.memory_allocated(card) for card in CARDS] == [0, 0]
