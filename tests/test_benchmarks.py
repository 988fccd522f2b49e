import random
import re
import subprocess
import sys

import pytest

from benchmarks.harness.figures import Figure, median_with_interval, paired_ratio
from tests.support.children import ROOT


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)


def first_table(markdown):
    lines = re.search(r"(?m)(^\|.*\n?)+", markdown)[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def quick_table(case):
    done = run(case, "--stack", "lightning", "--quick", "--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    return first_table(done.stdout)


def test_a_quick_case_prints_the_table_that_the_manual_shows():
    (row,) = quick_table("healthy")
    documented = first_table((ROOT / "docs/benchmarks.md").read_text())
    assert list(row) == list(documented[0])
    assert row["Stack"] == "Lightning"
    assert 0.8 < float(row["Peak memory"]) < 1.25


def test_the_resume_benchmark_resumes():
    command = [sys.executable, "-m", "benchmarks.resume", "jax-dataset", "--batches", "50"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    (row,) = first_table(done.stdout)  # It prints none unless ten steps were left.
    assert re.fullmatch(r"\d+\.\d\d s", row["Resuming"])


def test_the_guard_is_switched_within_a_running_fit():
    rows = quick_table("per-step")
    assert [row["Model"] for row in rows] == ["Tiny", "Ordinary"]
    for column in ("Time", "A/A"):
        median, low, high = map(float, re.findall(r"[\d.]+", rows[0][column]))
        assert 0 < low <= median <= high


def test_the_interval_holds_the_true_median_19_times_in_20():
    draw = random.Random(0)
    shown = (
        median_with_interval([draw.lognormvariate(0, 1) for _ in range(200)]) for _ in range(500)
    )
    bounds = [list(map(float, re.findall(r"[\d.]+", text)))[1:] for text in shown]
    assert 0.93 < sum(low <= 1 <= high for low, high in bounds) / len(bounds) < 0.99


def test_an_unknown_case_is_refused_with_the_choices():
    done = run("helthy")
    assert done.returncode == 2
    assert "unknown case: helthy. Choose from healthy" in done.stderr


def test_a_stall_moves_no_ratio():
    assert paired_ratio([1.1] * 9 + [50], [1] * 10) == pytest.approx(1.1)


def test_a_figure_is_the_median_of_its_rounds_with_their_spread():
    assert str(Figure([1.5, 1.0, 1.02])) == "1.020 (1.000 to 1.500)"
    assert str(Figure([4.01, 4.02], "{:+.1f}", " MiB")) == "+4.0 MiB"
