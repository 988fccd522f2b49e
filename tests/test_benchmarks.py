import functools
import importlib
import itertools
import random
import re
import subprocess
import sys

import pytest

from benchmarks.cases import CASES, STUDIES
from benchmarks.harness.figures import Figure, median_with_interval, paired_ratio
from benchmarks.harness.setting import Setting
from memguard_callbacks import MemGuard
from tests.support.children import ROOT, on_stacks


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)


def first_table(markdown):
    lines = re.search(r"(?m)(^\|.*\n?)+", markdown)[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def quick_table(case, stack="lightning"):
    done = run(case, "--stack", stack, "--quick", "--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    return first_table(done.stdout)


@on_stacks("transformers")
def test_every_benchmark_imports(stack):
    for name in (*STUDIES, "gpu.__main__"):
        importlib.import_module(f"benchmarks.{name}")
    for case in CASES.values():
        module, function = case.function.split(":")
        assert callable(getattr(importlib.import_module(f"benchmarks.cases.{module}"), function))


@pytest.mark.exhaustive
def test_a_healthy_run_has_the_unguarded_peak():
    (row,) = quick_table("healthy")
    assert list(row) == ["Stack", "Step", "Time", "A/A", "Peak memory", "Host memory"]
    assert 0.8 < float(row["Peak memory"]) < 1.25


@pytest.mark.exhaustive
def test_a_long_row_has_the_gradients_of_one_chunked_by_hand():
    (row,) = quick_table("long-row", "loop")
    assert int(row["Tokens"]) == 4 * int(row["Tokens that fit unguarded"])
    assert float(row["Gradients differ by"]) < 1e-5


@pytest.mark.exhaustive
def test_split_step_finds_the_microbatch_that_was_tuned_by_hand():
    (row,) = quick_table("too-large")
    assert row["Rows a microbatch"] == "16 against 16"


@pytest.mark.exhaustive
def test_the_resume_benchmark_resumes():
    command = [sys.executable, "-m", "benchmarks.resume", "jax-dataset", "--batches", "50"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    (row,) = first_table(done.stdout)  # It prints none unless ten steps were left.
    assert re.fullmatch(r"\d+\.\d\d s", row["Resuming"])


@on_stacks("lightning", "loop")
def test_only_the_guarded_arm_of_per_step_runs_the_guards_code(stack):
    from benchmarks.cases import per_step
    from benchmarks.training import new_training

    arms = ["guard", "plain", "guard", "empty", "guard"]
    training = new_training(Setting(stack), per_step.TINY.but(steps=2 * len(arms) + 3))
    switch, steps = functools.cache(per_step._Switch), itertools.count(-2)
    calls = [[] for _ in arms]

    def count_calls(block, frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("memguard_callbacks"):
            calls[block].append(frame.f_code.co_name)

    def before_step():
        sys.setprofile(None)
        block, is_settled = divmod(next(steps), 2)  # A switch takes a step to settle.
        if block in range(len(arms)) and is_settled:
            sys.setprofile(functools.partial(count_calls, block))
        elif block in range(len(arms)):
            switch(training).set(arms[block])

    training.fit([MemGuard(log_dir=None)], before_step)
    # The switch leaves the hook on optimizers, and the wrapper that counts the loader's batches.
    in_every_arm = {"_note_update", "_fetch", "_hand_out"}
    assert [bool({*names} - in_every_arm) for names in calls] == [arm == "guard" for arm in arms]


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
