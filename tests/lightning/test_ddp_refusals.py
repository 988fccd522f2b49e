"""What can't be retried on several devices ends every rank, with the reason and without a hang."""

import contextlib
import os
import time
from pathlib import Path

import pytest

from memguard_callbacks import MemGuard, explain
from memguard_callbacks.report.report import Report
from tests.support.children import on_stacks
from tests.support.outcomes import full_text, message, new_guard

MAY_SPLIT = {"split_step": "last"}


def assert_all_ranks_end(make_job, reason, announced=True, failing=1, **settings):
    """`make_job(rank)` fails on one rank. The other learns why, and has logged memory."""
    from tests.support.ranks import limited_rank, on_ranks

    def main(rank):
        guard = new_guard(**settings)
        with limited_rank(), pytest.raises(RuntimeError) as caught:
            make_job(rank)([guard])
        assert guard.report().runs[0].peaks
        return full_text(caught.value), explain(caught.value).resource, message(guard, "no_retry")

    ranks = on_ranks(main)
    assert all(isinstance(result, tuple) for result in ranks), ranks
    (text, resource, _), (other_text, _, _) = ranks[failing], ranks[1 - failing]
    assert resource == "host_memory"
    assert reason in text, text
    assert f"rank {failing} has failed" in other_text
    assert reason in other_text
    assert (reason in ranks[0][2]) == announced


@pytest.mark.parametrize("fails_in", ["forward", "backward"])
@on_stacks("lightning", timeout=90)
def test_a_step_with_a_collective(stack, fails_in):
    from tests.lightning.ddp_cases import Late, ddp_job, only_on

    class Gathering(Late):
        def loss(self, batch):
            logits = self(batch[0])
            with contextlib.suppress(Exception if self.global_rank else ()):
                logits = logits - self.all_gather(logits.mean(0), sync_grads=True).mean(0)
            return logits.square().mean()

    def make_job(rank):
        return ddp_job(lambda: Gathering(fails_in=fails_in, per_row=only_on(rank)))

    assert_all_ranks_end(make_job, "communicates with the other ranks", False, **MAY_SPLIT)


@on_stacks("lightning", timeout=90)
def test_an_unforeseen_failure_with_sync_batch_norm(stack):
    """torch runs it only on a GPU, and DDP checks that, so a stand-in joins the model later."""
    import torch

    from tests.lightning.ddp_cases import Late, ddp_job, only_on

    class OnTheCpu(torch.nn.SyncBatchNorm):
        def forward(self, x):
            torch.distributed.all_reduce(total := x.detach().mean(0))
            return x - total / 2

    class Module(Late):
        def on_fit_start(self):
            self.middle.append(OnTheCpu(8, affine=False, track_running_stats=False))

    assert_all_ranks_end(
        lambda rank: ddp_job(lambda: Module(per_row=only_on(rank))),
        "with SyncBatchNorm",
        False,
        **MAY_SPLIT,
    )


@on_stacks("lightning", timeout=90)
def test_a_static_graph_failing_on_rank_zero(stack):
    from tests.lightning.ddp_cases import Late, ddp_job, only_on

    def make_job(rank):
        return ddp_job(lambda: Late(per_row=only_on(rank, 0)), ddp={"static_graph": True})

    assert_all_ranks_end(make_job, "static_graph=True", False, failing=0, **MAY_SPLIT)


@on_stacks("lightning", timeout=90)
def test_reentrant_checkpoints_failing_in_backward(stack):
    from tests.lightning.ddp_cases import Checkpointed, ddp_job, only_on

    def make_job(rank):
        return ddp_job(lambda: Checkpointed(fails_in="backward", per_row=only_on(rank)))

    assert_all_ranks_end(make_job, "use_reentrant=False", announced=False, **MAY_SPLIT)


@on_stacks("lightning", timeout=90)
def test_a_failure_within_the_reducer(stack):
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    from tests.lightning.ddp_cases import Classifier, ddp_job, only_on, with_comm_hook

    def make_job(rank):
        calls = iter(range(1000))

        def hook(group, bucket):
            torch.empty(32 * only_on(rank) * (next(calls) == 3), dtype=torch.uint8)
            return allreduce_hook(group, bucket)

        return ddp_job(lambda: with_comm_hook(Classifier(fails_in=None), hook))

    assert_all_ranks_end(make_job, "reducer can't resume", announced=False, **MAY_SPLIT)


@on_stacks("lightning", timeout=90)
def test_a_rank_that_would_wait_for_ever_is_ended(stack):
    """As under NCCL, nothing tells the waiting rank that the other has given up."""
    from memguard_callbacks.adapters.torch_shared import alarm
    from tests.lightning.ddp_cases import Late, ddp_job, only_on
    from tests.support.ranks import limited_rank, on_ranks

    alarm._GRACE_SECONDS = 0.5

    def main(rank):
        Path(f"pid{rank}").write_text(str(os.getpid()))
        job = ddp_job(lambda: Late(per_row=only_on(rank)))
        with limited_rank(), pytest.raises(RuntimeError) as caught:
            job([MemGuard(min_batch_size=16, **MAY_SPLIT)])
        while os.path.exists(f"/proc/{Path('pid0').read_text()}"):
            time.sleep(0.05)
        return caught.typename

    assert on_ranks(main) == [1, "RuntimeError"]
    report = Report.of_folder("memguard_logs")
    assert [run.status for run in report.runs] == ["failed", "failed"]
    assert report.jobs[0].worst.rank == 1
    assert "Rank 0: rank 1 has failed" in str(report)
    assert "min_batch_size=16" in str(report)


@on_stacks("lightning", timeout=90)
def test_a_rank_that_waits_for_nobody_goes_on(stack):
    from memguard_callbacks.adapters.torch_shared import alarm
    from tests.lightning.ddp_cases import Classifier, only_on
    from tests.support.lightning_jobs import loader, new_trainer, table
    from tests.support.ranks import cluster, limited_rank, on_ranks

    alarm._POLL_SECONDS, alarm._GRACE_SECONDS = 0.1, 1.5

    class Slow(Classifier):
        def on_predict_batch_end(self, *args):
            time.sleep(0.1)

    def main(rank):
        guard = new_guard(min_batch_size=32)
        with limited_rank(), contextlib.suppress(RuntimeError):
            trainer = new_trainer([guard], **cluster())
            trainer.predict(Slow(per_row=only_on(rank)), loader(*table(64 * 25)))
        return [event.kind for event in guard.events], guard.report().runs[0].status

    assert on_ranks(main) == [(["rank_failed"], "finished"), (["refused"], "failed")]


@on_stacks("lightning")
def test_strategies_that_need_other_hardware_are_known_for_what_they_are(stack):
    """DeepSpeed's and XLA's derive from DDP's, and must not be taken for it."""
    import torch
    from pytorch_lightning import strategies

    from memguard_callbacks.adapters.lightning.obstacles import obstacle
    from tests.support.lightning_jobs import Classifier, new_trainer

    trainer = new_trainer([])
    for name, device in (("DeepSpeed", "cuda"), ("XLA", "xla")):
        real = getattr(strategies, f"{name}Strategy")
        unstarted = type(real.__name__, (real,), {"root_device": torch.device(device)})
        strategy = trainer._accelerator_connector.strategy = object.__new__(unstarted)
        strategy._model = strategy._lightning_module = Classifier()
        assert obstacle(trainer) == f"under {name}Strategy"
