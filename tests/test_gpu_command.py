"""`python -m benchmarks.gpu`, as far as it goes without a GPU."""

import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import verdicts, ways
from benchmarks.gpu.parts import run_part
from memguard_callbacks.probes.gpu import GpuProbe
from tests.support.children import STACKS, _can_use_gpu, stack_environment

NO_GPU = stack_environment("lightning")
QUICK = Namespace(quick=True, composer_python=None)
TESTS = """
import pytest
@pytest.fixture
def broken_teardown(stack):
    yield
    assert stack != "torch"
@pytest.mark.parametrize("stack", ["lightning", "tensorflow", "jax", "torch"])
def test_it(stack, broken_teardown):
    if stack == "tensorflow":
        pytest.skip()
    assert stack != "jax"
"""
OVERRUN = """
import os, subprocess, time
from benchmarks.gpu.parts import report
child = subprocess.Popen(["sleep", "60"], preexec_fn=os.setpgrp)
report(way="no cap", outcome="confirmed", seconds=0.5, child=child.pid)
time.sleep(60)
"""


@pytest.fixture(autouse=True)
def _time_for_a_busy_machine(monkeypatch):
    monkeypatch.setitem(command._BUDGETS, "Lightning", 250)


def outcomes(rows, key):
    return {row[key]: row["Outcome"] for row in rows}


def test_it_refuses_without_a_gpu():
    arguments = [sys.executable, "-m", "benchmarks.gpu"]
    done = subprocess.run(arguments, env=NO_GPU, capture_output=True, text=True)
    assert done.returncode == 2
    assert "there is no NVIDIA GPU here. --quick" in done.stderr


def test_each_way_gets_its_own_remedy_under_a_cap_that_ends_an_unguarded_fit():
    rows = list(ways.table("GPT-2", "Lightning", command.time_ways("GPT-2", "Lightning", QUICK)))
    remedies = {row["Way"]: row["Remedies"] for row in rows}
    assert "split" in remedies["guard: split"]
    assert "recompute" in remedies["guard: recompute"]
    assert remedies["guard: offload"] == "offload"
    assert [row["Outcome"] for row in rows] == [*["confirmed"] * 5, "confirmed: runs out of memory"]


def test_a_missing_composer_keeps_its_rows():
    rows = ways.table("GPT-2", "Composer", command.time_ways("GPT-2", "Composer", QUICK))
    assert outcomes(rows, "Way")["microbatching"].startswith("not confirmed: needs an environment")


def test_only_a_pass_confirms_a_test():
    Path("test_some.py").write_text(TESTS)
    arguments = [sys.executable, "-m", verdicts.__name__, Path("test_some.py").resolve(), "-n1"]
    assert outcomes(verdicts.table(run_part(arguments, 120, NO_GPU)), "Stack") == {
        "lightning": "confirmed",
        "tensorflow": "not confirmed: skipped",
        "jax": "failed",
        "torch": "failed",
    }


def test_an_overrun_is_stopped_with_its_children_and_keeps_its_results():
    part = run_part([sys.executable, "-c", OVERRUN], 5, NO_GPU)
    assert outcomes(ways.table("GPT-2", "Composer", part), "Way") == {
        "no cap": "confirmed",
        "microbatching": "over budget: stopped after 5 s",
    }
    child = part.reports[0]["child"]
    left = [p for p in psutil.process_iter() if p.pid == child]
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(left, 3)[1])


@pytest.mark.exhaustive
@pytest.mark.skipif(bool(GpuProbe().read()), reason="there is a GPU")
@pytest.mark.parametrize("stack", STACKS)
def test_a_framework_that_sees_no_gpu_is_noticed(stack, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # Or JAX looks for a TPU.
    assert _can_use_gpu(stack) is False


@pytest.mark.exhaustive
def test_the_rehearsal_runs_to_its_end(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu", "--quick"])
    assert command.main() == 0
    tables = capsys.readouterr().out
    assert "| tensorflow | 0 | 0 | 1 | 0 | not confirmed: skipped |" in tables
    assert tables.count("| guard: offload | offload |") == len(ways.MODELS)
