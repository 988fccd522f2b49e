import subprocess
import sys

import pytest

from benchmarks.harness.figures import Figure, paired_ratio
from tests.support.children import ROOT


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)


def test_a_quick_case_prints_its_table():
    done = run("healthy", "--stack", "lightning", "--quick", "--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    heading, _, row = (line for line in done.stdout.splitlines() if line.startswith("|"))
    cells = dict(zip(heading.split(" | "), row.split(" | "), strict=True))
    assert float(cells["Time"]) > 0
    assert cells["≤ 1.01"] in ("met", "**missed**")


def test_the_guards_parts_are_switched_within_a_running_fit():
    done = run("per-step", "--stack", "lightning", "--quick", "--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| All | Callback hooks | Copy to device | Forward and backward |" in done.stdout


def test_an_unknown_case_is_refused_with_the_choices():
    done = run("helthy")
    assert done.returncode == 2
    assert "unknown case: helthy. Choose from healthy" in done.stderr


def test_a_stall_moves_no_ratio_and_a_verdict_shows_its_doubt():
    assert paired_ratio([1.1] * 9 + [50], [1] * 10) == pytest.approx(1.1)
    assert Figure([1.0, 1.02, 1.03]).at_most(1.01) == "**missed**, within noise"
    assert Figure([0.99, 1.0, 1.01]).at_most(1.01) == "met"
