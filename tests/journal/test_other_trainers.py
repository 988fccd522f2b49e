"""A further trainer needs only a `TrainerView` to be named and watched."""

import json

from memguard_callbacks import MemGuard
from memguard_callbacks.report.report import Report
from tests.journal.support import begin_run


def test_a_journal_without_the_trainers_name_is_named_by_its_framework(tmp_path):
    begin_run(MemGuard(log_dir=tmp_path)).close()
    (path,) = tmp_path.glob("*.jsonl")
    start = json.loads(path.read_text().splitlines()[0])
    del start["trainer"]
    for framework, name in {"keras": "Keras on numpy", "lightning": "Lightning", "x": "x"}.items():
        path.write_text(json.dumps({**start, "framework": framework}))
        assert Report.of_folder(tmp_path).runs[0].title == f"fit, {name}"
