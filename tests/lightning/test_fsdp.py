"""Recovery under FSDP, on two real ranks. A hang would show as the child's timeout."""

import contextlib
import functools
import re

import pytest

from tests.support.children import on_stacks
from tests.support.limits import MIB
from tests.support.outcomes import REMEDIES, assert_same, kinds, new_guard

_COLLECTIVE = re.compile("gather|scatter|all_?reduce|broadcast|^barrier|all_?to_?all")
on_both_versions = pytest.mark.parametrize("version", [1, 2], ids=["fsdp1", "fsdp2"])
on_the_newer_by_default = pytest.mark.parametrize(
    "version", [pytest.param(1, marks=pytest.mark.exhaustive), 2], ids=["fsdp1", "fsdp2"]
)


def with_collectives(job, callbacks):
    """The outcome, and each collective's name and sizes in their order, on any group."""
    import torch

    from memguard_callbacks.patching import patch

    sent = []

    def note(name, send, group, *args, **kwargs):
        sent.append((name, [tuple(x.shape) for x in args if torch.is_tensor(x)]))
        return send(group, *args, **kwargs)

    kind = torch.distributed.ProcessGroup
    with contextlib.ExitStack() as patches:
        for name in filter(_COLLECTIVE.search, dir(kind)):
            patches.enter_context(patch(kind, name, functools.partial(note, name)))
        return job(callbacks), sent


def assert_ranks_recover(names, version, headroom=None, tolerance=1e-5):
    """Returns the remedies that the cases took. Between them, the ranks compare every shard."""
    from memguard_callbacks.recovery.malloc import tighten_heap
    from tests.lightning import fsdp_cases
    from tests.support.ranks import limited_rank, on_ranks

    def main(rank):
        tighten_heap()  # Or the heap keeps what the unlimited run took, and no limit bites.
        remedies = []
        for name in names:
            print("case", name, flush=True)
            job, guard = getattr(fsdp_cases, name)(version, rank), new_guard()
            expected, collectives = with_collectives(job, [])
            with limited_rank(headroom or fsdp_cases.HEADROOM):
                found, guarded_collectives = with_collectives(job, [guard])
            assert guarded_collectives == collectives
            assert len(collectives) > 2 * expected.steps
            assert {e.kind for e in guard.events} <= {*REMEDIES, "use_folds"}, guard.events
            assert_same(expected, found, tolerance)
            remedies.append(set(kinds(guard)))
        return remedies

    ranks = on_ranks(main)
    assert all(isinstance(remedies, list) for remedies in ranks), ranks
    by_case = [first | second for first, second in zip(*ranks, strict=True)]
    assert all(by_case), by_case
    return set().union(*by_case)


_CASES = {
    "one rank": ["forward_and_validation", "backward_on_rank_zero", "accumulation"],
    "others": [
        "both_ranks_in_different_passes",
        "dropout",
        "units_without_a_root",
        "a_unit_passed_as_an_argument",
    ],
}


@pytest.mark.parametrize(
    ("version", "cases"),
    [
        (1, "one rank"),
        (2, "others"),
        pytest.param(1, "others", marks=pytest.mark.exhaustive),
        pytest.param(2, "one rank", marks=pytest.mark.exhaustive),
    ],
)
@on_stacks("lightning")
def test_ranks_recover_with_the_same_update_and_the_same_collectives(stack, version, cases):
    assert "split" in assert_ranks_recover(_CASES[cases], version)


@on_both_versions
@on_stacks("lightning")
def test_offloading_serves_between_units(stack, version):
    from tests.lightning.fsdp_cases import Between

    names = ["offloading_in_forward", "offloading_in_backward"]
    assert "offload" in assert_ranks_recover(names, version, Between.headroom)


@pytest.mark.exhaustive
@on_both_versions
@pytest.mark.parametrize(
    "name",
    [
        "a_root_without_units",
        "weights_kept_after_forward",
        "frozen_layers",
        "a_unit_called_twice",
        "logs_to_all_ranks",
        "a_checkpoint_within_a_unit",
        "a_checkpoint_around_units",
        "a_result_that_fsdp_does_not_see",
        "compiled_units",
    ],
)
@on_stacks("lightning")
def test_other_models_and_options(stack, version, name):
    from tests.lightning.fsdp_cases import Between

    headroom = Between.headroom if name == "a_checkpoint_around_units" else None
    assert_ranks_recover([name], version, headroom)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("version", "name"),
    # Unguarded, FSDPStrategy can run neither of the last two.
    [(1, "flat_parameters"), (2, "manual_optimisation"), (2, "testing_and_prediction")],
)
@on_stacks("lightning")
def test_what_only_one_version_has(stack, version, name):
    assert_ranks_recover([name], version)


@pytest.mark.exhaustive
@on_both_versions
@on_stacks("lightning")
def test_mixed_precision_differs_only_by_rounding(stack, version):
    assert_ranks_recover(["bfloat16"], version, tolerance=2e-2)


@on_the_newer_by_default
@pytest.mark.parametrize(
    "name",
    [
        "batch_norm_and_dropout",
        pytest.param("activations", marks=pytest.mark.exhaustive),
        pytest.param("every_layer_a_unit", marks=pytest.mark.exhaustive),
    ],
)
@on_stacks("lightning")
def test_activations_that_fill_both_ranks(stack, version, name):
    assert_ranks_recover([name], version, 72 * MIB)


@on_both_versions
@on_stacks("lightning")
def test_a_healthy_run_is_the_same_and_gains_no_collective(stack, version):
    from torch import nn

    from tests.engine.models import WIDTH
    from tests.lightning import fsdp_cases
    from tests.support.ranks import on_ranks

    def network():
        return fsdp_cases.stack(None, nn.BatchNorm1d(WIDTH), nn.Dropout(0.3))

    def main(rank):
        guard = new_guard()
        units, module = (fsdp_cases.Costly,), fsdp_cases.Validating
        job = fsdp_cases.fsdp_job(version, network, units, module, accumulate_grad_batches=2)
        expected, collectives = with_collectives(job, [])
        found, guarded_collectives = with_collectives(job, [guard])
        assert guarded_collectives == collectives
        assert_same(expected, found, tolerance=0)
        return guard.events

    assert on_ranks(main) == [[], []]
