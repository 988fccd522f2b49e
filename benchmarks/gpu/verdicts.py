"""Runs pytest as a part, and counts each stack's verdicts. Only a pass confirms a test."""

import re
import sys
from collections import Counter, defaultdict

import pytest

from benchmarks.gpu import parts
from tests.support.children import CONTRACT_STACKS

_VERDICTS = ("passed", "failed", "skipped", "not reached")


class _Reporter:
    def pytest_xdist_node_collection_finished(self, ids):
        parts.report(**dict.fromkeys(ids, "not reached"))

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            parts.report(**{report.nodeid: report.outcome})

    def pytest_collectreport(self, report):
        if not report.passed:
            parts.report(**{report.nodeid: report.outcome})


def table(part):
    verdicts = {test: verdict for report in part.reports for test, verdict in report.items()}
    counts = defaultdict(Counter)
    for test, verdict in verdicts.items():
        words = re.split(r"[-\]]", test.partition("[")[2])
        counts[next((word for word in words if word in CONTRACT_STACKS), "other")][verdict] += 1
    return [
        {
            "Stack": stack,
            **{verdict.capitalize(): count[verdict] for verdict in _VERDICTS},
            "Outcome": _outcome(count, part),
        }
        for stack, count in counts.items()
    ] or [{"Stack": "all", "Outcome": part.ending or "failed: no test was collected"}]


def _outcome(count, part):
    if count["failed"]:
        return "failed"
    if count["not reached"]:
        return part.ending or "failed: pytest ended early"
    return "not confirmed: skipped" if count["skipped"] else "confirmed"


if __name__ == "__main__":
    sys.exit(pytest.main(sys.argv[1:], [_Reporter()]))
