"""`make gpu` and `python -m benchmarks.gpu`, as far as they go without a GPU."""

import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import parts, verdicts
from memguard_callbacks.probes.gpu import GpuProbe
from tests.support.children import ROOT, STACKS, _can_use_gpu, stack_environment

NO_GPU = stack_environment("lightning")
VERDICTS = """
import pytest
@pytest.fixture
def broken_teardown(stack):
    yield
    assert stack != "torch"
@pytest.mark.parametrize("stack", ["lightning", "tensorflow", "jax", "torch"])
def test_it(stack, broken_teardown):
    if stack == "tensorflow":
        pytest.skip()
    assert stack != "jax", "the weights differ"
"""
WITHOUT_KERAS = "import sys; sys.modules['keras'] = None"
ENDLESS = """
import os, pathlib, signal, subprocess
def test_first():
    pass
def test_endless():
    child = subprocess.Popen(["sleep", "600"], preexec_fn=os.setpgrp)
    pathlib.Path(__file__).with_name("child").write_text(f"{child.pid}\\n")
    signal.pause()
"""


def run_tests(shards=1, budget=120, **files):
    for name, text in files.items():
        Path(f"{name}.py").write_text(text)
    rows, outcome = verdicts.run_tests([Path.cwd()], shards, budget)
    cells = ((row["Stack"], name, count) for row in rows for name, count in list(row.items())[1:])
    return {(stack, name): count for stack, name, count in cells if count}, outcome


def program(name, text):
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    Path(name).chmod(0o755)
    return Path(name).resolve()


def test_it_refuses_without_a_gpu():
    arguments = [sys.executable, "-m", "benchmarks.gpu"]
    done = subprocess.run(arguments, env=NO_GPU, capture_output=True, text=True)
    assert done.returncode == 2
    assert "there is no NVIDIA GPU here. --quick" in done.stderr


@pytest.mark.parametrize("has_cuda", [True, False])
def test_make_installs_only_if_the_present_python_lacks_a_torch_with_cuda(has_cuda):
    program("nvidia-smi", "true")
    Path("torch.py").write_text(f"class version: cuda = {'13.0' if has_cuda else None}")
    checks = f'PYTHONPATH="{Path.cwd()}" exec "{sys.executable}" "$@"'
    python = program("python", f'test "$1" = -c && {checks}; echo python "$@"')
    environment = {**os.environ, "PATH": f"{Path.cwd()}:{os.environ['PATH']}", "MAKEFLAGS": ""}
    arguments = ["make", "-sC", ROOT, "gpu", f"PYTHON={python}", "MAKE=echo make"]
    shown = subprocess.check_output(arguments, env=environment, text=True)
    assert shown == ("python -m benchmarks.gpu\n" if has_cuda else "make gpu-installed\n")


def test_the_shards_run_each_test_once_and_show_a_failure(capfd):
    counts, outcome = run_tests(shards=2, test_some=VERDICTS)
    assert outcome == "failed"
    assert counts == {
        ("lightning", "Passed"): 1,
        ("tensorflow", "Skipped"): 1,
        ("jax", "Failed"): 1,
        ("torch", "Failed"): 1,
    }
    assert capfd.readouterr().err.count("AssertionError: the weights differ") == 1


def test_a_missing_framework_skips_its_tests_and_no_others():
    lacking = "raise ModuleNotFoundError(\"No module named 'keras'\")"
    counts, outcome = run_tests(conftest=WITHOUT_KERAS, test_some=VERDICTS, test_keras=lacking)
    skipped = {(stack, "Skipped"): 1 for stack in ("tensorflow", "jax", "torch", "other")}
    assert (counts, outcome) == ({("lightning", "Passed"): 1, **skipped}, "finished")


def test_a_broken_import_is_a_failure_and_no_test_confirms_nothing():
    assert run_tests() == ({}, "no test ran")
    assert run_tests(test_stale="import benchmarks.gone") == ({("other", "Failed"): 1}, "failed")


def test_an_overrun_is_stopped_with_its_children_and_keeps_its_results(monkeypatch):
    wait, child = subprocess.Popen.wait, Path("child")

    def out_of_time_in_the_endless_test(process, timeout=None):
        while timeout and not (child.exists() and child.read_text().endswith("\n")):
            with pytest.raises(subprocess.TimeoutExpired):
                wait(process, 0.02)
        return wait(process, timeout and 0)

    monkeypatch.setattr(subprocess.Popen, "wait", out_of_time_in_the_endless_test)
    counts, outcome = run_tests(test_endless=ENDLESS)
    assert counts == {("other", "Passed"): 1, ("other", "Not reached"): 1}
    assert outcome == parts.OVER_BUDGET
    left = [process for process in psutil.process_iter() if process.pid == int(child.read_text())]
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(left, 3)[1])


def test_a_part_whose_framework_is_missing_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    options = Namespace(quick=True, composer_python=".venv-composer/bin/python")
    assert command.benchmark("watched", "GPT-2", options, 1).startswith("not run: its models need")
    assert command.composer("GPT-2", options, 1).startswith("not run: needs an environment")


def test_a_failed_part_stops_no_other_and_passes_on_its_spare_time(monkeypatch, capsys):
    budgets = []

    def failing(options, budget):
        budgets.append(budget)
        return parts.run_part([["false"]], budget)

    assert sum(seconds for seconds, _ in command.PARTS.values()) < 590
    monkeypatch.setattr(command, "PARTS", {"First": (100, failing), "Second": (100, failing)})
    monkeypatch.setattr(sys, "argv", ["gpu", "--quick"])
    assert command.main() == 1
    assert budgets[1] > budgets[0]
    assert capsys.readouterr().out.count("| failed |") == 2


@pytest.mark.exhaustive
@pytest.mark.skipif(bool(GpuProbe().read()), reason="there is a GPU")
@pytest.mark.parametrize("stack", STACKS)
def test_a_framework_that_sees_no_gpu_is_noticed(stack, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # Or JAX looks for a TPU.
    assert _can_use_gpu(stack) is False


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_the_rehearsal_runs_to_its_end():
    arguments = [sys.executable, "-m", "benchmarks.gpu", "--quick"]
    shown = subprocess.check_output(arguments, env=NO_GPU, text=True)
    assert shown.count("| finished |") == 4
    assert shown.count("| Gradients differ by |") == 3
