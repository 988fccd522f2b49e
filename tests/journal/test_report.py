"""Reports on stored journals. Those in version_1 must open in every release: never edit them."""

import json
import random
import shutil
from html.parser import HTMLParser
from pathlib import Path

import psutil
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.report.report import Report
from tests.journal.support import MIB, begin_run

VERSION_1 = Path(__file__).with_name("version_1")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_version_1_still_opens():
    report = Report.of_folder(VERSION_1)
    first, second, third = report.to_dict()["runs"]
    assert report.notes == []
    assert (first["status"], first["fold"], first["split_steps"]) == ("finished", 1, {"train": 4})
    assert (second["status"], second["error"]["resource"]) == ("failed", "disk")
    assert second["event_counts"] == {"fold": 1, "save_skipped": 3}
    assert second["peaks"]["host"]["used"] == 300 * MIB
    assert (third["status"], third["kill_cause"]) == ("killed", "memory_limit")
    assert third["growth"]["host"]["per_step"] == pytest.approx(9 * MIB, rel=0.05)
    for words in (
        "epoch 4, step 65",
        "point to the memory limit",
        "A batch of 16 in train",
        "(81%)",
    ):
        assert words in str(report)


def test_the_page_has_a_marked_timeline_and_needs_no_other_file():
    page = Page(Report.of_folder(VERSION_1).to_html())
    assert {"svg", "polyline"} <= page.tags
    assert not page.attributes & {"src", "href"}
    assert {"fold 2", "epoch", "leak", "killed", "limit 1000.4 MiB"} <= set(page.texts)


def test_users_text_stays_text():
    guard = MemGuard(verbose=False)
    run = begin_run(guard)
    run.log.record("<img>", '"><script>alert(1)</script>\x1b[2J\nforged')
    run.close(ValueError("<iframe>"))
    report = guard.report()
    assert not Page(report._repr_html_()).tags & {"img", "script", "iframe"}
    assert "</script>\\x1b[2J\\nforged" in str(report)


def test_torn_foreign_and_newer_files_are_named_and_the_rest_is_reported():
    logs = Path(shutil.copytree(VERSION_1, "logs"))
    (logs / "fold-3.jsonl").write_bytes((logs / "fold-3.jsonl").read_bytes()[:-40])
    (logs / "empty.jsonl").touch()
    (logs / "metrics.jsonl").write_text('{"loss": 1}\n')
    (logs / "new.jsonl").write_text('{"format": "memguard-journal", "version": 2}\n')
    report = Report.of_folder(logs)
    assert [run.status for run in report.runs] == ["finished", "failed", "killed"]
    for note, words in zip(report.notes, ("empty", "torn", "not a MemGuard", "newer"), strict=True):
        assert words in note


def test_no_damaged_value_breaks_a_report():
    generator = random.Random(0)
    values = [None, "x", -1, 0, 1e300, 1 << 63, [], {}, True, 0.5]
    for path in sorted(VERSION_1.iterdir()) * 120:
        records = [json.loads(line) for line in path.read_text().splitlines()]
        record = records[generator.choice([0, -1, generator.randrange(len(records))])]
        key = generator.choice(list(record))
        record[key] = generator.choice(values)
        if generator.random() < 0.2:
            del record[key]
        Path("run.jsonl").write_text("\n".join(map(json.dumps, records)))
        report = Report.of_folder("run.jsonl")
        assert report.runs or "left out" in str(report)
        assert all((str(report), report.to_html(), json.dumps(report.to_dict(), allow_nan=False)))


def test_saving_goes_by_the_name():
    report = Report.of_folder(VERSION_1)
    assert report.save("out/r.html").read_text().startswith("<!doctype html>")
    assert len(json.loads(report.save("r.json").read_text())["runs"]) == 3
    assert report.save("r.txt").read_text().strip() == str(report)
    with pytest.raises(ValueError, match=r"\.html, \.json or \.txt\. Received: 'r\.pdf'"):
        report.save("r.pdf")


def test_predictions_in_a_loop_neither_pile_up_nor_bury_the_fit():
    guard = MemGuard(log_dir=None)
    for task in ("fit", *["predict"] * 150):
        begin_run(guard, task).close()
    report = guard.report()
    assert len(report.runs) == 101
    assert (str(report).count("  fit,"), str(report).count("  predict,")) == (1, 5)
    assert "50 earlier runs" in str(report)


def test_events_between_runs_go_with_the_next_and_growth_between_fits_is_named():
    guard, kept = MemGuard(verbose=False), []
    for fold in range(4):
        begin_run(guard).close()
        guard._log.record("fold", f"reset {fold}")
        kept.append(b"x" * 40 * MIB)
    stored = Report.of_folder("memguard_logs")
    assert [run.history.event_counts["fold"] for run in stored.runs] == [0, 1, 1, 1]
    assert "guard.folds" in stored.advice[0]
    assert "Since then: reset 3" in str(guard.report())


def test_advice_after_a_split_fits_its_phase_and_blames_no_loader():
    guard = MemGuard(log_dir=None, host_limit=psutil.Process().memory_info().rss // 4)
    run = begin_run(guard)
    assert "close to its limit" in " ".join(guard.report().advice)
    run.recovered_steps["validation"] = 1
    run.log.record("split", "", phase="validation", piece_rows=8)
    run.close()
    (advice,) = guard.report().advice
    assert "A batch of 8 in validation would fit whole" in advice
    assert "accumulation" not in advice
