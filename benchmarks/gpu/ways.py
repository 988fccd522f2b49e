"""The ways to train a model under a cap. As a part, it times one model in one trainer.

They follow each other in one process, since starting CUDA for each would take most of the budget.
"""

import gc
import importlib
import itertools
import statistics
import sys
import time
import traceback
from dataclasses import replace

from benchmarks.gpu import parts
from benchmarks.harness import devices
from benchmarks.harness.figures import milliseconds
from benchmarks.harness.setting import Setting
from memguard_callbacks import explain

MODELS = ("ResNet-50", "GPT-2")
_BASELINE, _CONTROL = "no cap", "unguarded"
# For each trainer, how each way differs from the model's `Fit`.
WAYS = {
    "Lightning": {
        _BASELINE: {"way": "plain", "headroom": None},
        "checkpoints by hand": {"way": "by hand"},
        "guard: split": {"split_step": "first"},
        "guard: recompute": {},
        "guard: offload": {"way": "unrepeatable"},
        _CONTROL: {"way": "plain"},
    },
    "Composer": {_BASELINE: {"headroom": None}, "microbatching": {}},
}


class _Stopwatch:
    """In place of `Turns`, for an arm that runs alone."""

    def __init__(self, setting):
        self.setting = setting
        self._ends = []

    def end(self):
        devices.wait_for_steps(self.setting)
        self._ends.append(time.perf_counter())

    def later_steps(self):
        """The first is the one that fails."""
        return [end - start for start, end in itertools.pairwise(self._ends)]


def table(model, trainer, part):
    """A row for each way, whether or not the part has reached it."""
    reports = {report.pop("way"): report for report in map(dict, part.reports)}
    baseline = reports.get(_BASELINE, {}).get("seconds")
    for way in WAYS[trainer]:
        report = reports.get(way, {"outcome": part.ending})
        seconds = report.get("seconds")
        yield {
            "Model": model,
            "Trainer": trainer,
            "torch": report.get("torch", ""),
            "Way": way,
            "Remedies": report.get("remedies") or "",
            "Step": milliseconds([seconds]) if seconds else "",
            "÷ no cap": f"{seconds / baseline:.2f}" if seconds and baseline else "",
            "Outcome": report["outcome"],
        }


def _measure(way, train, fit, setting):
    stopwatch = _Stopwatch(setting)
    try:
        remedies = train(fit, stopwatch)
    except Exception as error:
        ran_out = explain(error).resource in ("host_memory", "device_memory")
        if ran_out and way == _CONTROL:
            return {"outcome": "confirmed: runs out of memory"}
        traceback.print_exc()
        return {"outcome": f"failed: {'out of memory' if ran_out else type(error).__name__}"}
    outcome, wanted = "confirmed", way.partition("guard: ")[2]
    if way == _CONTROL:
        outcome = "failed: it fits, so the cap is too high"
    elif wanted and wanted not in remedies:
        outcome = f"failed: no {wanted} event"
    seconds = statistics.median(stopwatch.later_steps())
    return {"outcome": outcome, "remedies": remedies, "seconds": seconds}


def main(model, trainer, device):
    setting = Setting("lightning", device, quick=device == "cpu")
    devices.start(setting)
    if device == "cpu":
        devices.map_blocks_above(64 << 10)  # Or the heap keeps what the uncapped fit took.
    # The command's own process imports this module, and no framework.
    models = importlib.import_module("benchmarks.gpu.models")
    fit, train = setting.size(models.FITS, models.QUICK_FITS)[model], models.Fit.__call__
    if trainer == "Composer":
        train = importlib.import_module("benchmarks.gpu.in_composer").train
    for way, changes in WAYS[trainer].items():
        gc.collect()
        result = _measure(way, train, replace(fit, **changes), setting)
        parts.report(way=way, torch=sys.modules["torch"].__version__, **result)


if __name__ == "__main__":
    main(*sys.argv[1:])
