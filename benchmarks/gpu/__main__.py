"""Runs the GPU tests, and times each remedy on ResNet-50 and GPT-2, within ten minutes."""

import argparse
import os
import shutil
import sys
import time

import psutil

from benchmarks.gpu import verdicts, ways
from benchmarks.gpu.parts import Part, run_part
from benchmarks.harness.figures import MIB, markdown
from memguard_callbacks.probes.gpu import GpuProbe
from tests.support.children import ROOT, stack_environment

_WHOLE_BUDGET = 590
# Seconds for each model. The tests come last, and get all that is left.
_BUDGETS = {"Lightning": 90, "Composer": 45}
# A test on TensorFlow reserves 6 GiB of the card, and one on JAX 8%.
_WORKER_BYTES, _MOST_WORKERS = 7168 * MIB, 10
_NO_COMPOSER = "not confirmed: needs an environment of its own, named by --composer-python"


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="rehearse on the CPU, with small models")
    add("--composer-python", metavar="PATH", help="the Python of an environment with Composer")
    options = parser.parse_args()
    if not options.quick and not GpuProbe().read():
        parser.error("there is no NVIDIA GPU here. --quick rehearses on the CPU.")
    return options


def time_ways(model, trainer, options):
    python = (
        shutil.which(options.composer_python or "") if trainer == "Composer" else sys.executable
    )
    if python is None:
        return Part([], 0, _BUDGETS[trainer], _NO_COMPOSER)
    device = "cpu" if options.quick else "gpu"
    environment = stack_environment("lightning", gpu=not options.quick)
    environment.pop("NVIDIA_TF32_OVERRIDE", None)  # The tests' exact arithmetic is not the usual.
    command = [os.path.abspath(python), "-m", ways.__name__, model, trainer, device]
    return run_part(command, _BUDGETS[trainer], environment)


def run_tests(budget, options):
    workers, tests, environment = 1, ROOT / "tests", dict(os.environ)
    if options.quick:
        tests, environment = tests / "keras/test_logging.py", stack_environment("lightning")
    else:
        card = GpuProbe().read()[0]
        room = min(card.total - card.used, psutil.virtual_memory().available) // _WORKER_BYTES
        workers = max(min(room, len(os.sched_getaffinity(0)), _MOST_WORKERS), 1)
    command = [sys.executable, "-m", verdicts.__name__, tests, "-v", "-m", "gpu", f"-n{workers}"]
    return run_part(
        [*command, "--dist=worksteal"], budget, {**environment, "PYTHONPATH": str(ROOT)}
    )


def main():
    options, deadline = parse_arguments(), time.monotonic() + _WHOLE_BUDGET
    parts, timings = {}, []
    for model in ways.MODELS:
        for trainer in ways.WAYS:
            parts[f"{model} in {trainer}"] = part = time_ways(model, trainer, options)
            timings += ways.table(model, trainer, part)
    parts["Tests"] = run_tests(deadline - time.monotonic(), options)
    tests = verdicts.table(parts["Tests"])
    spent = [
        {
            "Part": name,
            "Took": f"{part.seconds:.0f} s",
            "Budget": f"{part.budget:.0f} s",
            "Outcome": part.ending or "finished",
        }
        for name, part in parts.items()
    ]
    if options.quick:
        print("A rehearsal with small models on the CPU. It confirms nothing about a GPU.\n")
    for title, rows in {"GPU tests": tests, "Remedies": timings, "Time": spent}.items():
        print(f"## {title}\n\n{markdown(rows)}\n")
    fine = ("confirmed", "finished", *["not confirmed"] * options.quick)
    return int(not all(row["Outcome"].startswith(fine) for row in [*tests, *timings, *spent]))


if __name__ == "__main__":
    sys.exit(main())
