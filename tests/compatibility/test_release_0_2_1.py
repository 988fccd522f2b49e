"""The documented interface, and journals that 0.2.1 wrote for two folds whose steps were split."""

import ast
import inspect
import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import memguard_callbacks
from memguard_callbacks import MemGuard
from tests.support.children import on_stacks, stack_environment

STORED = Path(__file__).with_name("release_0_2_1")
REQUIRED = inspect.Parameter.empty

# The arguments that can be given by position, in order, and then those that need their name.
ARGUMENTS = {
    "MemGuard": (
        {},
        {
            "retry_oom": True,
            "min_batch_size": 1,
            "loss_weight": None,
            "count_rows": None,
            "take_rows": None,
            "join_outputs": None,
            "host_limit": None,
            "check_disk": True,
            "disk_reserve": "256MiB",
            "on_disk_full": "skip",
            "spill_dir": None,
            "log_dir": "memguard_logs",
            "rescue_path": None,
            "sample_seconds": 10.0,
            "verbose": True,
        },
    ),
    "connect_tpu": ({"stack": None}, {"name": None, "fallback": False, "timeout": None}),
    "explain": ({"error": REQUIRED}, {}),
    "guarded_save": (
        {"path": REQUIRED, "write": REQUIRED},
        {"size": None, "on_disk_full": "raise", "spill_dir": None},
    ),
    "parameter_server_report": ({"model_or_variables": REQUIRED}, {}),
}
# The details that are named where the event is recorded. The tests of each feature read the rest.
# The details of `split` are checked on real recoveries, in tests/contract/test_retry.py.
EVENTS = {
    "approximate": "phase causes layers",
    "checkpoint_kept": "path",
    "checkpoint_lost": "path",
    "disk_low": "path epoch checkpoint_bytes needed_bytes free_bytes",
    "disk_ok": "path",
    "fold": "fold tpu_restarted held_bytes holders failures",
    "idle_accelerator": "accelerator",
    "imbalance": "server_bytes imbalance variables partitioner",
    "journal_unwritable": "log_dir",
    "killed_predecessor": "files memory_growing kill_cause",
    "leak": "resource source step growth_per_step growth_per_epoch growth_per_second limit"
    " steps_left seconds_left variable bytes",
    "no_retry": "",
    "not_on_disk": "monitor path",
    "rank_failed": "",
    "refused": "",
    "rescue": "path step host_available",
    "restored": "path",
    "save_skipped": "",
    "save_spilled": "path spilled_to",
    "unguarded": "",
    "use_folds": "",
}
HOST_KEYS = "host_used host_workers host_peak host_limit host_available disk_free"


def command(*arguments, module="memguard_callbacks", text=""):
    return subprocess.run(
        [sys.executable, "-m", module, *arguments],
        input=text,
        capture_output=True,
        text=True,
        check=True,
        cwd=STORED,
        env=stack_environment("torch"),
        timeout=60,
    ).stdout


def within(now, before):
    """`now` without the keys that `before` lacks, at any depth."""
    if isinstance(before, dict):
        return {key: within(now[key], value) for key, value in before.items()}
    if isinstance(before, list):
        return [within(*pair) for pair in zip(now, before, strict=True)]
    return now


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_keep_their_places_and_defaults(name):
    by_position, by_name = ARGUMENTS[name]
    signature = inspect.signature(getattr(memguard_callbacks, name))
    bound = signature.bind(*by_position, **by_name).arguments
    assert [bound[argument] for argument in by_position] == list(by_position)
    defaults = {**by_position, **by_name}
    assert {argument: signature.parameters[argument].default for argument in defaults} == defaults


def test_every_kind_of_event_is_still_recorded_with_its_details():
    recorded = {}
    for source in Path(memguard_callbacks.__file__).parent.rglob("*.py"):
        text = source.read_text()
        for call in ast.walk(ast.parse(text)) if ".record" in text else ():
            if getattr(getattr(call, "func", None), "attr", "") in ("record", "record_once"):
                kind = getattr(call.args[call.func.attr == "record_once"], "value", None)
                recorded.setdefault(kind, set()).update(word.arg for word in call.keywords)
    missing = {kind: set(details.split()) - recorded[kind] for kind, details in EVENTS.items()}
    assert not any(missing.values()), missing


@on_stacks("torch")
def test_logged_keys_events_and_the_loggers_name(stack):
    import keras

    told = []
    logging.getLogger("memguard_callbacks").addFilter(told.append)
    guard, x = MemGuard(disk_reserve="1000TB"), np.ones((4, 2), "float32")
    for _ in guard.folds(range(2)):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
        callbacks = [guard, keras.callbacks.ModelCheckpoint("a.keras")]
        logs = model.fit(x, x, verbose=0, callbacks=callbacks).history
        del model, callbacks
    assert {f"memguard/{key}_gib" for key in HOST_KEYS.split()} <= set(logs)
    assert logs["memguard/fold_number"] == [2]
    first = guard.events[0]
    assert (first.kind, first.details["free_bytes"] > 0, first.time > 0) == ("disk_low", True, True)
    assert first.message in told[0].getMessage()
    assert len(list(Path("memguard_logs").glob("*.jsonl"))) == 2


def test_stored_journals_give_the_same_figures(tmp_path):
    before = json.loads((STORED / "report.json").read_text())
    del before["advice"]  # Wording may improve.
    for run in before["runs"]:
        del run["story"], run["advice"]
    page = tmp_path / "report.html"
    assert within(json.loads(command("report", "logs", "--json", "--html", page)), before) == before
    assert "<svg" in page.read_text()


def test_commands():
    error = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"
    explained = json.loads(command("explain", "--json", text=error))
    assert (explained["resource"], explained["requested_bytes"]) == ("device_memory", 2 << 30)
    assert json.loads(command("doctor", "--json"))
    assert command("--version").strip() == memguard_callbacks.__version__
    assert "--name" in command("--help", module="memguard_callbacks.tpu")
