"""Across processes nothing is retried: the guard says so, logs, and lets the failure end all."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from memguard_callbacks import explain
from tests.keras.workers import SECONDS
from tests.support.children import stack_environment

OBSTACLES = {
    "tensorflow": "under MultiWorkerMirroredStrategy",
    "jax": "several JAX processes",
    "torch": "under torch.distributed",
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("stack", OBSTACLES)
def test_a_failure_on_one_worker_ends_both(stack):
    if subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("needs a network namespace")
    environment = {k: v for k, v in stack_environment(stack).items() if "proxy" not in k.lower()}
    command = ["unshare", "-rn", sys.executable, "-m", "tests.keras.workers", stack]
    subprocess.run(command, env=environment, timeout=SECONDS + 120, check=True)
    codes = json.loads(Path("codes.json").read_text())
    assert not {0, -signal.SIGALRM} & set(codes)
    report = json.loads(Path("1.json").read_text())
    events = dict(report["events"])
    assert list(events) == ["no_retry", *["unguarded"] * (stack == "tensorflow"), "refused"]
    assert OBSTACLES[stack] in events["no_retry"]
    assert OBSTACLES[stack] in report["error"]
    assert explain(report["error"]).resource in ("host_memory", "device_memory")
    assert ["memguard/host_used_gib" in logs for logs in report["epochs"]] == [True]
