"""Which journals are deleted, and when."""

import itertools
import os
from collections import Counter

from memguard_callbacks import MemGuard
from memguard_callbacks.journal.files import KEPT
from memguard_callbacks.report.report import Report
from memguard_callbacks.watch import recorder
from tests.journal.support import begin_run


def test_predictions_in_a_loop_push_out_only_older_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_runs_begun", itertools.count())  # Earlier tests have moved it.
    guard = MemGuard(log_dir=tmp_path)
    foreign = [tmp_path / "mine.jsonl", tmp_path / "20200101T000000.000000Z-1-predict.jsonl"]
    for path in foreign:
        path.write_text("{}\n")
    begin_run(guard).close()
    begin_run(guard, "predict").close(ValueError())
    running = begin_run(guard, "predict")
    for _ in range(150):
        begin_run(guard, "predict").close()
    latest = guard.report().runs[-1].history.path

    runs = Report.of_folder(tmp_path).runs
    counts = Counter((run.history.start["task"], run.status) for run in runs)
    running.close()
    # Every tenth run prunes as it begins, and the latest to do so was the third from the end.
    assert counts.pop(("predict", "finished")) == KEPT["other finished run"] + 3
    assert counts == {("fit", "finished"): 1, ("predict", "failed"): 1, ("predict", "running"): 1}
    assert all(map(os.path.exists, [latest, *foreign]))
