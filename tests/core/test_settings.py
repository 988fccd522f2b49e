from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from tests.storage.disks import MIB, drop_privileges, mount, names
from tests.support.children import on_stacks
from tests.support.jobs import contract_job
from tests.support.outcomes import new_guard


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("2GiB", 2 << 30),
        ("1.5 gb", 1_500_000_000),
        ("512Mi", 512 << 20),
        ("4096", 4096),
        (2e9, 2e9),
    ],
)
def test_sizes_are_bytes_or_text(given, size):
    assert MemGuard(host_limit=given).settings.host_limit == size


@pytest.mark.parametrize(
    "given",
    [
        *("8h30m", " 8H 30M\n", "8 hours, 30 minutes", "8\u00a0h and 30\u00a0min", "8.5h", "510m"),
        *("30600", "30600s", "08:30:00", "0-08:30:00", "00:08:30:00", "\uff18h30m"),
        *(30600, 30600.0, np.int64(30600), timedelta(hours=8, minutes=30)),
    ],
)
def test_a_time_limit_is_seconds_or_text(given):
    assert MemGuard(time_limit=given).settings.time_limit == 30600


def test_resuming_needs_a_place_to_look():
    with pytest.raises(ValueError, match="log_dir or rescue_path"):
        MemGuard(resume=True, log_dir=None)


def test_paths_and_numpy_integers_are_accepted():
    settings = MemGuard(log_dir=Path("logs"), min_batch_size=np.int64(4)).settings
    assert (settings.log_dir, settings.min_batch_size) == ("logs", 4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("min_batch_size", 0),
        ("min_batch_size", 2.5),
        ("min_batch_size", True),
        ("host_limit", "lots"),
        ("host_limit", "-1GiB"),
        ("host_limit", 0),
        ("host_limit", float("nan")),
        ("disk_reserve", [1]),
        ("retry_oom", "no"),
        ("loss_weight", 0.5),
        ("on_disk_full", "ignore"),
        ("log_dir", 3),
        ("spill_dir", ""),
        ("spill_dir", "gs://bucket/spill"),
        ("log_dir", "s3://bucket"),
        ("log_dir", "simplecache::s3://bucket"),
        ("rescue_path", Path("gs://bucket/rescue.keras")),
        *(("time_limit", text) for text in ("8h30", "8:30", "soon", "", "-1h", "0m", "8,5h")),
        *(("time_limit", value) for value in (0, True, float("inf"), timedelta(hours=-1))),
        ("time_limit", np.timedelta64(8, "h")),
        ("resume", "rescue.ckpt"),
        ("sample_seconds", 0),
        ("verbose", -1),
        ("verbose", "False"),
        ("check_disk", np.array([True, False])),
    ],
)
def test_bad_arguments_say_what_was_received(name, value):
    with pytest.raises((TypeError, ValueError)) as caught:
        MemGuard(**{name: value})
    assert str(caught.value).startswith(f"{name} must be")
    assert f"Received: {value!r}" in str(caught.value)


def test_a_users_split_needs_both_functions():
    with pytest.raises(ValueError, match="only count_rows"):
        MemGuard(count_rows=len)


def test_arguments_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        MemGuard(True)


@pytest.mark.parametrize(
    ("name", "given", "kept"),
    [
        ("verbose", 2, True),
        ("verbose", "auto", True),
        ("verbose", np.int64(0), False),
        ("retry_oom", np.False_, False),
        ("check_disk", np.True_, True),
        ("disk_reserve", None, 0),
        ("log_dir", "file:///data/logs", "/data/logs"),
        ("log_dir", "C:/logs", "C:/logs"),
        ("log_dir", "runs/12:30", "runs/12:30"),
    ],
)
def test_values_as_people_pass_them(name, given, kept):
    value = getattr(MemGuard(**{name: given}).settings, name)
    assert (value, type(value)) == (kept, type(kept))


def test_a_report_is_not_saved_in_a_folder_named_after_a_url():
    with pytest.raises(ValueError, match="not a URL"):
        MemGuard().report().save("gs://bucket/report.html")
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("given", "meant"), [(12, '"12GiB"'), ("12", '"12GiB"'), (16000, '"16000MiB"')]
)
def test_a_host_limit_of_a_few_bytes_is_questioned(given, meant, caplog):
    (event,) = MemGuard(host_limit=given).events
    assert f"Did you mean {meant}?" in event.message
    assert event.message in caplog.text
    assert MemGuard(host_limit="12GiB").events == []


@on_stacks("torch", "lightning")
def test_folders_that_take_no_files_are_reported_before_the_first_step(stack):
    disk = mount("disk", MIB)
    (disk / "input").mkdir(0o555)
    (disk / "file").touch()
    drop_privileges()
    job = contract_job(stack, fails_in=None)
    guard = new_guard(rescue_path=disk / "input/saves/rescue", spill_dir=disk / "file")
    for _ in range(2):
        job([guard])
    assert [(event.kind, event.details["argument"]) for event in guard.events] == [
        ("bad_argument", "spill_dir"),
        ("bad_argument", "rescue_path"),
    ]
    assert "Permission denied" in guard.events[1].message
    assert [event["step"] for event in guard.report().runs[0].history.events] == [0, 0]
    guard = new_guard(rescue_path=disk / "new/rescue", spill_dir=disk / "spill")
    job([guard])
    assert (guard.events, names(disk)) == ([], ["file", "input"])


@pytest.mark.parametrize(
    ("arguments", "order"),
    [
        ({}, "never"),
        ({"loss_weight": len}, "first"),
        ({"join_outputs": sum}, "first"),
        ({"count_rows": len, "take_rows": max}, "first"),
        ({"loss_weight": len, "split_step": "last"}, "last"),
        ({"loss_weight": len, "split_step": "never"}, "never"),
    ],
)
def test_arguments_for_splitting_put_it_first_unless_told_otherwise(arguments, order):
    assert MemGuard(**arguments).settings.split_step == order


@pytest.mark.parametrize("value", [True, "", "always", ["first"]])
def test_a_wrong_split_step_is_told_what_is_allowed(value):
    with pytest.raises(ValueError, match='"last", "first" or "never"'):
        MemGuard(split_step=value)
