from pathlib import Path

import numpy as np
import pytest

from memguard_callbacks import MemGuard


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
        ("sample_seconds", 0),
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
