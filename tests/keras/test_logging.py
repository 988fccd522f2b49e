import contextlib
import csv
import io
from pathlib import Path

import pytest

from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.clock import Clock, guard_with
from tests.support.jobs import contract_job
from tests.support.outcomes import new_guard

HOST_USED = "memguard/host_used_gib"


def board_tags(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = Path(folder).rglob("events.*")
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return [value.tag for event in events for value in event.summary.value]


@pytest.mark.parametrize("position", [pytest.param(0, marks=pytest.mark.exhaustive), 2])
@on_stacks("tensorflow")
def test_history_csv_and_tensorboard_get_memory_wherever_the_guard_stands(stack, position):
    import keras

    callbacks = [keras.callbacks.CSVLogger("log.csv"), keras.callbacks.TensorBoard("board")]
    callbacks.insert(position, guard_with(clock := Clock(), log_dir=None))
    logs = contract_job(stack, fails_in=None, rows=96, hook=lambda: clock.pass_time(11))(
        callbacks
    ).logs
    assert 0 < logs[HOST_USED][1] <= logs["memguard/host_peak_gib"][1]
    assert logs[HOST_USED][1] < logs["memguard/host_limit_gib"][1]
    with open("log.csv") as file:
        assert [float(row[HOST_USED]) for row in csv.DictReader(file)] == logs[HOST_USED]
    tags = board_tags("board")
    assert tags.count(f"epoch_{HOST_USED}") == 2
    assert tags.count(HOST_USED) > 2  # Within the epochs


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS, gpu_too=True)
def test_figures_are_logged_and_stay_out_of_the_progress_bar(stack, device):
    from tests.support.keras_jobs import job, mlp

    with contextlib.redirect_stdout(io.StringIO()) as shown:
        logs = job(lambda: mlp(fails_in=None), fit={"verbose": 2})([new_guard()]).logs
    assert "loss" in shown.getvalue()
    assert "memguard" not in shown.getvalue()
    assert len(logs[HOST_USED]) == len(logs["memguard/disk_free_gib"]) == 2
    for key in ("gpu0_used", "gpu0_total", "device0_used", "device0_peak"):
        assert (logs.get(f"memguard/{key}_gib", [0])[0] > 0) == (device == "gpu")


@on_stacks("tensorflow", "jax")
def test_each_local_device_has_its_own_figures(stack):
    """CPU devices keep no figures, so the allocators' reports are stand-ins."""
    import types

    from tests.support.keras_jobs import job, mlp

    used = [1 << 30, 3 << 30]
    if stack == "jax":
        import jax

        figures = [{"bytes_in_use": size, "peak_bytes_in_use": 2 * size} for size in used]
        devices = [types.SimpleNamespace(memory_stats=own.copy) for own in figures]
        jax.local_devices = lambda: devices
    else:
        import tensorflow as tf

        real = tf.config.experimental.get_memory_info
        names = ["/job:worker/task:1/device:GPU:0", "/device:GPU:0", "/device:GPU:1"]
        tf.config.list_logical_devices = lambda *_: [
            tf.config.LogicalDevice(n, "GPU") for n in names
        ]
        sizes = dict(zip(names[1:], used, strict=True))
        tf.config.experimental.get_memory_info = lambda name: (
            {"current": sizes[name], "peak": 2 * sizes[name]} if name in sizes else real(name)
        )
    logs = job(lambda: mlp(fails_in=None), fit={"epochs": 1})([new_guard()]).logs
    assert {key: value for key, value in logs.items() if "/device" in key} == {
        "memguard/device0_used_gib": [1],
        "memguard/device0_peak_gib": [2],
        "memguard/device1_used_gib": [3],
        "memguard/device1_peak_gib": [6],
    }
