"""What can't be recovered under FSDP ends every rank, with the reason and without a hang."""

import contextlib
import os
import time
from pathlib import Path

import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.report.report import Report
from tests.lightning.test_ddp_refusals import assert_all_ranks_end
from tests.lightning.test_fsdp import on_both_versions
from tests.support.children import on_stacks
from tests.support.limits import BALLAST_PER_ROW, MIB
from tests.support.outcomes import assert_same, full_text, new_guard

UNDER_FSDP = "under FSDP, whose ranks exchange weights"
IN_FSDP = "while FSDP gathered weights or reduced gradients"


def too_much(x, fails_in):
    """For `assert_all_ranks_end`, whose limit is wider than that of the recoveries."""
    from tests.support.torch_ballast import ballast

    return ballast(x, fails_in, BALLAST_PER_ROW)


def unforeseen(version, is_failing):
    """The third batch is no larger than the others, and needs more."""
    from tests.lightning.fsdp_cases import Module, light_job

    class Late(Module):
        def training_step(self, batch, batch_idx):
            too_much(batch[0], "forward" if is_failing and batch_idx == 2 else None)
            return super().training_step(batch, batch_idx)

    return light_job(version, None, module=Late)


@on_both_versions
@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        ("on_train_start", IN_FSDP),
        ("on_before_backward", IN_FSDP),
        ("on_before_optimizer_step", "in the optimizer's update"),
    ],
    ids=["gathering", "backward", "update"],
)
@on_stacks("lightning", timeout=90)
def test_weights_that_do_not_fit(stack, version, hook, reason):
    import torch

    from tests.below.models import WIDTH
    from tests.lightning import fsdp_cases
    from tests.support.limits import host_headroom

    class Heavy(fsdp_cases.Costly):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.zeros(96 * MIB // 4 // WIDTH, WIDTH))

        def forward(self, x):
            return super().forward(x) * self.table[0].exp()

    class WithAdam(fsdp_cases.Module):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def network():
        return torch.nn.Sequential(torch.nn.Linear(6, WIDTH), Heavy())

    limits = contextlib.ExitStack()

    def make_job(rank):
        def tighten(*_):
            with torch.enable_grad():  # A first backward pass may start threads, with their stacks.
                torch.ones((), requires_grad=True).backward()
            limits.enter_context(host_headroom(40 * MIB))

        module = type("Module", (WithAdam,), {hook: tighten} if rank else {})
        return fsdp_cases.fsdp_job(version, network, (Heavy,), module)

    assert_all_ranks_end(make_job, reason, announced=False)


@on_both_versions
@on_stacks("lightning", timeout=90)
def test_an_unforeseen_failure(stack, version):
    assert_all_ranks_end(lambda rank: unforeseen(version, rank == 0), UNDER_FSDP, False, failing=0)


@on_both_versions
@on_stacks("lightning", timeout=90)
def test_both_ranks_fail_and_no_rescue_waits_for_them(stack, version):
    from tests.support.ranks import limited_rank, on_ranks

    def main(rank):
        with limited_rank(), pytest.raises(RuntimeError, match="allocate") as caught:
            unforeseen(version, True)([new_guard(rescue_path="rescue.ckpt")])
        return UNDER_FSDP in full_text(caught.value)

    assert on_ranks(main) == [True, True]


@on_stacks("lightning", timeout=90)
def test_a_rank_that_would_wait_for_ever_is_ended(stack):
    """As under NCCL, nothing tells the rank in the all-gather that the other has given up."""
    from memguard_callbacks.torch_engine.distributed import alarm
    from tests.support.ranks import limited_rank, on_ranks

    alarm._GRACE_SECONDS = 0.5

    def main(rank):
        Path(f"pid{rank}").write_text(str(os.getpid()))
        with limited_rank(), pytest.raises(RuntimeError) as caught:
            unforeseen(2, rank == 1)([MemGuard(rescue_path="rescue.ckpt")])
        while os.path.exists(f"/proc/{Path('pid0').read_text()}"):
            time.sleep(0.05)
        return caught.typename

    assert on_ranks(main) == [1, "RuntimeError"]
    report = str(Report.of_folder("memguard_logs"))
    assert "Rank 0: rank 1 has failed" in report
    assert UNDER_FSDP in report


@on_both_versions
@on_stacks("lightning", timeout=90)
def test_backward_through_a_checkpoint_around_units(stack, version):
    """Offloading would serve, but the resumed pass would recompute, and so gather, again."""
    from torch.utils.checkpoint import checkpoint

    from tests.below.models import ROWS
    from tests.lightning.fsdp_cases import Between, light_job, on_one
    from tests.support.limits import HEADROOM

    class Checkpointing(Between):
        per_row = (HEADROOM - 80 * MIB) // ROWS

        def later_units(self, hidden):
            return checkpoint(super().later_units, hidden, use_reentrant=False)

    assert_all_ranks_end(
        lambda rank: light_job(version, on_one(rank, "backward"), Checkpointing), UNDER_FSDP, False
    )


@on_both_versions
@on_stacks("lightning", timeout=90)
def test_a_result_that_is_recomputed_before_its_weights_are_gathered(stack, version):
    """FSDP sees only what a unit returns. Reading weights that it has freed would crash."""
    from torch import nn

    from tests.below.models import WIDTH, Ballast
    from tests.lightning import fsdp_cases
    from tests.support.ranks import limited_rank, on_ranks

    class Keeping(nn.Module):
        def __init__(self, fails_in=None):
            super().__init__()
            self.inner = fsdp_cases.Costly()
            self.probe = nn.Sequential(Ballast(fails_in), nn.Linear(WIDTH, 1))

        def forward(self, x):
            output = self.inner(x)
            self.penalty = self.probe(x.detach()).square().mean()
            return output

    class Penalised(fsdp_cases.Module):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.network[2].penalty

    def network(fails_in):
        return fsdp_cases.stack(fails_in, kind=Keeping)

    def main(rank):
        fails_in = fsdp_cases.on_one(rank, "forward")
        units = Keeping, fsdp_cases.Costly
        job = fsdp_cases.light_job(version, fails_in, network, units, module=Penalised)
        expected = job([])
        with limited_rank(fsdp_cases.HEADROOM):
            if version == 1:  # It has gathered them by then.
                return assert_same(expected, job([new_guard()])) is None
            with pytest.raises(RuntimeError) as caught:
                job([new_guard()])
        return "before FSDP has gathered its weights" in full_text(caught.value)

    assert on_ranks(main) == [True, True]


@pytest.mark.exhaustive
@on_both_versions
@pytest.mark.parametrize("fails_in", ["forward", "backward"])
@on_stacks("lightning")
def test_compiled_units(stack, version, fails_in):
    from tests.lightning.fsdp_cases import HEADROOM, compiled_units
    from tests.support.ranks import limited_rank, on_ranks

    def main(rank):
        job = compiled_units(version, rank, fails_in)
        job([])
        with limited_rank(HEADROOM), pytest.raises(RuntimeError) as caught:
            job([new_guard()])
        return UNDER_FSDP in full_text(caught.value)

    assert on_ranks(main) == [True, True]


@pytest.mark.parametrize("also_sharded", [False, True])
@on_stacks("lightning", timeout=90)
def test_tensor_parallelism(stack, also_sharded):
    from pytorch_lightning.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    from tests.lightning.ddp_cases import Classifier, only_on
    from tests.support.lightning_jobs import job

    class Divided(Classifier):
        def configure_model(self):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.last, self.device_mesh["tensor_parallel"], plan)
            if also_sharded:
                fully_shard(self.last, mesh=self.device_mesh["data_parallel"])

    def make_job(rank):
        options = {"strategy": ModelParallelStrategy(1, 2), "devices": 2}
        return job(lambda: Divided(per_row=only_on(rank)), **options)

    assert_all_ranks_end(make_job, "under tensor parallelism")
