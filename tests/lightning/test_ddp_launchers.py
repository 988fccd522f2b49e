"""Lightning's own ways of starting ranks, and what comes back from them."""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.report.report import Report
from tests.support.children import on_stacks


def enter_private_machine():
    from tests.support.ranks import enter_private_network

    enter_private_network()
    os.mkdir("temporary")
    tempfile.tempdir = os.environ["TMPDIR"] = os.path.abspath("temporary")


@pytest.mark.parametrize(
    ("strategy", "log_dir"),
    [
        ("ddp", "logs"),
        pytest.param("ddp_spawn", "logs", marks=pytest.mark.exhaustive),
        ("ddp_notebook", ""),
        pytest.param("ddp_notebook", "logs", marks=pytest.mark.exhaustive),
    ],
)
@on_stacks("lightning", timeout=300)
def test_the_user_sees_what_every_rank_did(stack, strategy, log_dir):
    import torch

    from tests.lightning import launched

    enter_private_machine()
    if strategy == "ddp":
        sys.argv = [launched.__file__, strategy, log_dir]  # Rank 1 gets a new interpreter.
        runpy.run_path(launched.__file__, run_name="__main__")
        psutil.wait_procs(psutil.Process().children())
    else:
        launched.main(strategy, log_dir)

    first, second = (torch.load(f"weights{rank}.pt") for rank in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    seen = json.loads(Path("seen.json").read_text())
    assert seen["fold"] == 1
    told = {("split", 1), ("approximate", 1)}  # The failure is unforeseen.
    assert set(map(tuple, seen["events"])) == (set() if strategy == "ddp" else told)
    assert sorted(run["rank"] for run in seen["report"]["runs"]) == [0, 1]
    assert [job["fullest_rank"] for job in seen["report"]["jobs"]] == [1]
    for shown in (seen["text"], seen["html"]):
        assert shown.count("fit, fold 1, 2 ranks, Lightning") == 1
        assert "The fullest was rank 1" in shown
        assert "Rank 1: a training step" in shown
    assert len(list(Path().rglob("*.jsonl"))) == (2 if log_dir else 0)
    if log_dir:
        assert [len(job.ranks) for job in Report.of_folder(log_dir).jobs] == [2]


@on_stacks("lightning", timeout=120)
def test_a_forked_ranks_refusal_reaches_the_parent(stack):
    import torch

    from tests.lightning import launched

    enter_private_machine()
    guard = MemGuard(split_step="last", min_batch_size=16, log_dir=None)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="min_batch_size=16"):
        launched.fit("ddp_notebook", guard)
    assert {(e.kind, e.details["rank"]) for e in guard.events} == {
        ("refused", 1),
        ("rank_failed", 0),
    }, guard.events
    (job,) = guard.report().jobs
    assert [run.status for run in job.ranks] == ["failed", "failed"]
    assert job.worst.error["resource"] == "host_memory"
