"""Recovery under DDP. A hang would show as the child's timeout."""

import contextlib
import functools

import pytest

from memguard_callbacks.recovery.malloc import tighten_heap
from tests.lightning.test_exactness import EXACT as EXACT_ALONE
from tests.support.children import on_stacks
from tests.support.limits import HEADROOM, MIB
from tests.support.outcomes import (
    REMEDIES,
    approximations,
    assert_same,
    kinds,
    largest_difference,
    message,
    new_guard,
)

# DDP itself rejects lazy layers.
NOT_FOR_DDP = ["lazy_layer_and_labels_masked_in_place"]


def counting_collectives(job, callbacks):
    import torch

    collectives_so_far = torch.distributed.group.WORLD._get_sequence_number_for_group
    before = collectives_so_far()
    return job(callbacks), collectives_so_far() - before


def with_real_activations():
    """Have the cases need 2 MiB a row, as activations, in place of their ballast."""
    from tests.support import lightning_jobs, torch_ballast

    def costly(x, fails_in, per_row, is_ballast):
        return torch_ballast.wide(x, fails_in, per_row // 32)

    lightning_jobs.costly = costly
    tighten_heap()


def assert_ranks_recover(cases, world_size, way):
    """`way` is "watched", "restarted", or the `split_step` that serves the cases' ballast."""
    from memguard_callbacks.recovery.risk import Risk
    from tests.support.ranks import limited_rank, on_ranks

    if way == "watched":
        Risk.threatens = lambda *_: True
    if is_real := way in ("watched", "restarted"):
        with_real_activations()
    order = {"watched": None, "restarted": "last"}.get(way, way)
    allowed = {"watched": set(), "restarted": {"restarted"}}.get(way, {"once_per_piece"})

    def main(rank):
        results = []
        for case in cases:
            print("case", case.__name__, flush=True)
            job, guard = case(rank), new_guard(check_disk=False, split_step=order)
            expected, collectives = counting_collectives(job, [])
            with limited_rank(56 * MIB if is_real else HEADROOM):
                found, guarded_collectives = counting_collectives(job, [guard])
            assert guarded_collectives == collectives > 0
            assert {e.kind for e in guard.events} <= {*REMEDIES, "approximate", "use_folds"}
            assert approximations(guard) <= allowed, guard.events
            assert all(event.details["rank"] == rank for event in guard.events)
            assert_same(expected, found)
            results.append((found.weights, kinds(guard)))
        return results

    ranks = on_ranks(main, world_size)
    assert all(isinstance(results, list) for results in ranks), ranks
    for case, (first, *others) in zip(cases, zip(*ranks, strict=True), strict=True):
        assert any(splits for _, splits in (first, *others)), case
        assert all(largest_difference(first[0], weights) == 0 for weights, _ in others), case


@pytest.mark.parametrize("way", ["first", pytest.param("last", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "cases", ["EXACT", pytest.param("VARIATIONS", marks=pytest.mark.exhaustive)]
)
@on_stacks("lightning")
def test_split_steps_keep_the_update_and_the_collectives(stack, cases, way):
    from tests.lightning import ddp_cases

    assert_ranks_recover(getattr(ddp_cases, cases), 2, way)


@pytest.mark.parametrize(
    ("way", "count"),
    [("watched", 3), ("restarted", 2), pytest.param("watched", None, marks=pytest.mark.exhaustive)],
)
@on_stacks("lightning", timeout=400)
def test_ranks_recover_with_the_same_update_and_the_same_collectives(stack, way, count):
    from tests.lightning.ddp_cases import WITH_ACTIVATIONS

    assert_ranks_recover(WITH_ACTIVATIONS[:count], 2, way)


@pytest.mark.exhaustive
@on_stacks("lightning")
def test_three_ranks_recover(stack):
    from tests.lightning import ddp_cases

    cases = [ddp_cases.all_at_different_sizes, ddp_cases.unused_parameters_in_backward]
    assert_ranks_recover(cases, world_size=3, way="first")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in EXACT_ALONE if name not in NOT_FOR_DDP])
@on_stacks("lightning")
def test_what_is_exact_on_one_device_is_exact_on_two(stack, name):
    from tests.lightning import cases
    from tests.support import lightning_jobs
    from tests.support.ranks import cluster, limited_rank, on_ranks

    def main(rank):
        alone, guard = lightning_jobs.new_trainer, new_guard(split_step="first")
        lightning_jobs.new_trainer = lambda callbacks, **options: alone(
            callbacks, **cluster(bucket_cap_mb=1e-6), **options
        )
        job = getattr(cases, name)()
        expected = job([])
        with limited_rank() if rank else contextlib.nullcontext():
            found = job([guard])
        assert_same(expected, found)
        return approximations(guard)

    assert on_ranks(main) == [set(), {"once_per_piece"}]


@on_stacks("lightning")
def test_a_healthy_run_is_the_same_and_gains_no_collective(stack):
    import torch

    from tests.lightning.ddp_cases import Synced, ddp_job
    from tests.support.ranks import on_ranks

    def build():
        module = Synced(fails_in=None)
        module.middle.extend([torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3)])
        return module

    def main(rank):
        job, guard = ddp_job(build, evaluates=True), new_guard()
        expected, collectives = counting_collectives(job, [])
        found, guarded_collectives = counting_collectives(job, [guard])
        assert guarded_collectives == collectives
        assert_same(expected, found, tolerance=0)
        return guard.events

    assert on_ranks(main) == [[], []]


@on_stacks("lightning")
def test_ranks_stay_identical_where_the_step_is_approximate(stack):
    import torch

    from tests.lightning.ddp_cases import Late, ddp_job, only_on
    from tests.support.ranks import limited_rank, on_ranks

    def main(rank):
        def build():
            layers = torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3)
            return Late(*layers, fails_in="backward", per_row=only_on(rank))

        guard = new_guard(split_step="first")
        with limited_rank():
            module = ddp_job(build, precision="bf16-mixed")([guard]).subject
        return [p.detach().numpy() for p in module.parameters()], message(guard, "approximate")

    (first, quiet), (second, told) = on_ranks(main)
    assert largest_difference(first, second) == 0
    assert not quiet
    assert "BatchNorm" in told
    assert "another draw" in told


@pytest.mark.parametrize("fails_in", ["forward", "backward"])
@on_stacks("lightning", timeout=90)
def test_a_network_with_sync_batch_norm_recovers_around_it(stack, fails_in):
    """torch runs it only on a GPU, and DDP checks that, so a stand-in joins the model later."""
    import torch
    from torch.distributed.nn import all_reduce

    from tests.engine.models import Module, light
    from tests.lightning.ddp_cases import ddp_job

    class OnTheCpu(torch.nn.SyncBatchNorm):
        def forward(self, x):
            return x - all_reduce(x.mean(0)) / 2

    class Synced(Module):
        def on_fit_start(self):
            norm = OnTheCpu(3, affine=False, track_running_stats=False)
            self.network = torch.nn.Sequential(self.network, norm)

    def synced(rank):
        network = functools.partial(light, fails_in if rank else None, per_row=2 * MIB)
        return ddp_job(lambda: Synced(network()), max_epochs=1)

    assert_ranks_recover([synced], 2, "watched")
