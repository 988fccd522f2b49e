"""Runs tests in several pytest processes, and counts each stack's verdicts as they come.

python -m benchmarks.gpu.verdicts VERDICTS_FILE SHARD SHARDS [pytest's arguments]
"""

import importlib.util
import json
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from benchmarks.gpu.parts import run_part
from tests.support.children import CONTRACT_STACKS

_VERDICTS = ("passed", "failed", "skipped", "not reached")
_NEEDS = {
    "tensorflow": ("keras", "tensorflow"),
    "jax": ("keras", "jax"),
    "torch": ("keras",),
    "lightning": ("pytorch_lightning",),
    "transformers": ("transformers", "accelerate", "peft"),
}
_FRAMEWORKS = "|".join({name for names in _NEEDS.values() for name in names})
_LACKS_FRAMEWORK = re.compile(rf"ModuleNotFoundError: No module named '({_FRAMEWORKS})'")


def run_tests(arguments, shards, budget):
    """Return a table's rows, and the outcome. Only a pass confirms a test.

    Args:
        arguments: pytest's, which choose the tests.
        shards: The number of processes among which they are shared out.
        budget: The seconds after which the tests that are left count as not reached.
    """
    with tempfile.TemporaryDirectory(prefix="memguard-gpu-") as folder:
        path = Path(folder, "verdicts.jsonl")
        path.touch()
        # pytest's own report comes at its end, which an overrun never reaches.
        options = "-qq", "--no-summary", "--continue-on-collection-errors"
        commands = [
            [sys.executable, "-m", __name__, path, str(shard), str(shards), *options, *arguments]
            for shard in range(shards)
        ]
        ending = run_part(commands, budget, {**os.environ, "TMPDIR": folder})
        verdicts = dict(map(json.loads, path.read_text().split("\n")[:-1]))
    counts = defaultdict(Counter)
    for test, verdict in verdicts.items():
        counts[_stack_of(test)][verdict] += 1
    rows = [
        {"Stack": stack, **{verdict.capitalize(): count[verdict] for verdict in _VERDICTS}}
        for stack, count in sorted(counts.items())
    ]
    if "failed" in verdicts.values():
        return rows, "failed"
    if ending == "finished" and "passed" not in verdicts.values():
        return rows, "no test ran"
    return rows, ending


def _stack_of(test):
    words = re.split(r"[-\]]", test.partition("[")[2])
    return next((word for word in words if word in CONTRACT_STACKS), "other")


class _Shard:
    """A pytest plugin that keeps its share of the tests, and writes each verdict at once."""

    def __init__(self, path, shard, shards):
        self._path, self._share = path, slice(int(shard), None, int(shards))

    @pytest.hookimpl(trylast=True)  # After `-m` has selected.
    def pytest_collection_modifyitems(self, items):
        items[:] = items[self._share]
        for item in items:
            self._write(item.nodeid, "not reached")
            if not all(map(importlib.util.find_spec, _NEEDS.get(_stack_of(item.nodeid), ()))):
                item.add_marker(pytest.mark.skip(reason="its framework is not installed"))

    def pytest_collectreport(self, report):
        if not report.passed:
            self._note(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._note(report)

    def _note(self, report):
        verdict = "skipped" if _LACKS_FRAMEWORK.search(report.longreprtext) else report.outcome
        self._write(report.nodeid, verdict)
        details = f"\n{report.longreprtext}\n{report.capstdout[-2000:]}" * (verdict == "failed")
        print(f"{verdict}: {report.nodeid}{details}", file=sys.stderr, flush=True)

    def _write(self, test, verdict):
        with open(self._path, "a") as file:
            file.write(json.dumps([test, verdict]) + "\n")


if __name__ == "__main__":
    os.dup2(2, 1)  # The standard output is for the tables.
    status = pytest.main(sys.argv[4:], [_Shard(*sys.argv[1:4])])
    codes = pytest.ExitCode  # With these three, the verdicts say the rest.
    sys.exit(status not in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED))
