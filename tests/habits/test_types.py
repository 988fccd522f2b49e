"""What mypy makes of a user's script."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.children import ROOT

LIGHTNINGS = [
    package
    for package in ("pytorch_lightning", "lightning.pytorch")
    if importlib.util.find_spec(package.partition(".")[0])
]
SCRIPT = """
import keras
import memguard_callbacks
from memguard_callbacks import MemGuard, explain

guard = MemGuard(host_limit="2GiB", on_disk_full="raise")
for_keras: list[keras.callbacks.Callback] = [guard]
folds: list[int] = list(guard.folds(range(3)))
kind: str = guard.events[0].kind
size: int | None = explain("Killed").requested_bytes
MemGuard(min_batch_size="two")  # arg-type
MemGuard(on_disk_full="ignore")  # arg-type
MemGuard(retry=True)  # call-arg
memguard_callbacks.Memguard  # attr-defined
"""
FOR_LIGHTNING = """
import {0}
{0}.Trainer(callbacks=[guard, {0}.callbacks.EarlyStopping("loss")])
{0}.Trainer(callbacks=guard)
{0}.Trainer(callbacks=[explain("Killed")])  # list-item
"""
# As for an installed package, the guard's own errors are silent. Skipping the rest saves a minute.
CONFIG = """
[mypy]
mypy_path = {root}
follow_imports = skip
ignore_missing_imports = True
[mypy-memguard_callbacks.*,{followed}]
follow_imports = silent
"""


def slow(packages):
    return pytest.param(packages, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "packages", [LIGHTNINGS[:1], slow(LIGHTNINGS[-1:]), slow(LIGHTNINGS)], ids="+".join
)
def test_mypy_checks_the_arguments_and_accepts_the_guard_in_each_list(packages):
    script = SCRIPT + "".join(map(FOR_LIGHTNING.format, packages))
    Path("script.py").write_text(script)
    followed = ",".join(f"{package.partition('.')[0]}.*" for package in packages)
    Path("mypy.ini").write_text(CONFIG.format(root=ROOT, followed=followed))
    command = [sys.executable, "-m", "mypy", "script.py"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=500, check=False).stdout
    lines = enumerate(script.splitlines(), 1)
    expected = [(str(number), line.split("# ")[1]) for number, line in lines if "# " in line]
    assert re.findall(r":(\d+): error: .*\[(.+)\]$", said, re.MULTILINE) == expected, said
