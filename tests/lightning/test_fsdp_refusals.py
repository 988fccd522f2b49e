"""What can't be recovered under FSDP ends every rank, with the reason and without a hang."""

import contextlib
import os
import time
from pathlib import Path

import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.report.report import Report
from tests.lightning.test_ddp_refusals import assert_all_ranks_end
from tests.lightning.test_fsdp import on_both_versions, on_the_newer_by_default
from tests.support.children import on_stacks
from tests.support.limits import BALLAST_PER_ROW, MIB
from tests.support.outcomes import full_text, new_guard

UNWATCHED = "the guard was not watching it"
IN_FSDP = "while FSDP gathered weights or reduced gradients"


def too_much(x, fails_in):
    """For `assert_all_ranks_end`, whose limit is wider than that of the recoveries."""
    from tests.support.torch_ballast import ballast

    return ballast(x, fails_in, BALLAST_PER_ROW)


def unforeseen(version, is_failing):
    """The third batch is no larger than the others, and needs more."""
    from tests.lightning.ddp_cases import Unwatched
    from tests.lightning.fsdp_cases import Module, light_job

    class Late(Unwatched, Module):
        from_batch = 2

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
    ],
    ids=["gathering", "backward"],
)
@on_stacks("lightning", timeout=90)
def test_weights_that_do_not_fit(stack, version, hook, reason):
    import torch

    from tests.engine.models import WIDTH
    from tests.lightning import fsdp_cases
    from tests.support.limits import host_headroom

    class Heavy(fsdp_cases.Costly):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.zeros(96 * MIB // 4 // WIDTH, WIDTH))

        def forward(self, x):
            return super().forward(x) * self.table[0].exp()

    def network():
        return torch.nn.Sequential(torch.nn.Linear(6, WIDTH), Heavy())

    limits = contextlib.ExitStack()

    def make_job(rank):
        def tighten(*_):
            with torch.enable_grad():  # A first backward pass may start threads, with their stacks.
                torch.ones((), requires_grad=True).backward()
            limits.enter_context(host_headroom(40 * MIB))

        module = type("Module", (fsdp_cases.Module,), {hook: tighten} if rank else {})
        return fsdp_cases.fsdp_job(version, network, (Heavy,), module)

    assert_all_ranks_end(make_job, reason, announced=False)


@on_the_newer_by_default
@on_stacks("lightning", timeout=90)
def test_an_unforeseen_failure(stack, version):
    assert_all_ranks_end(lambda rank: unforeseen(version, rank == 0), UNWATCHED, False, failing=0)


@on_both_versions
@on_stacks("lightning", timeout=90)
def test_both_ranks_fail_and_no_rescue_waits_for_them(stack, version):
    from tests.support.ranks import limited_rank, on_ranks

    def main(rank):
        with limited_rank(), pytest.raises(RuntimeError, match="allocate") as caught:
            unforeseen(version, True)([new_guard(rescue_path="rescue.ckpt")])
        return UNWATCHED in full_text(caught.value)

    assert on_ranks(main) == [True, True]


@on_stacks("lightning", timeout=90)
def test_a_rank_that_would_wait_for_ever_is_ended(stack):
    """As under NCCL, nothing tells the rank in the all-gather that the other has given up."""
    from memguard_callbacks.adapters.torch_shared import alarm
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
    assert UNWATCHED in report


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
