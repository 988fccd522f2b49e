"""Runs the generated test, the benchmarks and the other tests on a GPU, within ten minutes."""

import argparse
import functools
import importlib.util
import os
import shutil
import sys
import time

import psutil

from benchmarks.gpu.parts import run_part
from benchmarks.gpu.verdicts import run_tests
from benchmarks.harness.figures import markdown
from memguard_callbacks.probes.gpu import GpuProbe
from tests.support.children import ROOT

_GIB = 1 << 30
# A test on TensorFlow reserves 6 GiB of the card, and one on JAX 8%.
_SHARD_BYTES, _MOST_SHARDS = 7 * _GIB, 10
# At their full size, the arms of `less-memory` hold about 24 GiB together.
_FULL_SIZE_BYTES = 32 * _GIB
_GENERATED = ROOT / "tests/engine/test_generated.py"
_NOT_RUN = "not run"


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="rehearse on the CPU, with small sizes")
    add("--composer-python", metavar="PATH", help="the Python of an environment with Composer")
    options = parser.parse_args()
    if not options.quick and not GpuProbe().read():
        parser.error("there is no NVIDIA GPU here. --quick rehearses on the CPU.")
    return options


def generated_test(options, budget):
    on_the_stand_in = "-m", "not exhaustive and not gpu", "-k", "a_tenth"
    return _tests([_GENERATED, *(on_the_stand_in if options.quick else ("-m", "gpu"))], budget)


def other_tests(options, budget):
    # Collecting the whole suite would import every framework in each process.
    files = [path for path in ROOT.glob("tests/*/test_*.py") if "gpu_too=True" in path.read_text()]
    return _tests([*sorted(files), "-m", "gpu"], budget)


def benchmark(case, model, options, budget):
    if not importlib.util.find_spec("transformers"):
        return f"{_NOT_RUN}: its models need transformers"
    command = [sys.executable, "-u", "-m", "benchmarks", case, "--model", model]
    return run_part([[*command, *_device_and_size(options)]], budget)


def composer(model, options, budget):
    python = shutil.which(options.composer_python or "")
    if not python:
        return f"{_NOT_RUN}: needs an environment of its own, named by --composer-python"
    command = [os.path.abspath(python), "-u", "-m", "benchmarks.gpu.in_composer", model]
    return run_part([[*command, *_device_and_size(options)]], budget)


def _tests(arguments, budget):
    room = min(_free_on_the_card(), psutil.virtual_memory().available) // _SHARD_BYTES
    shards = max(min(room, len(os.sched_getaffinity(0)), _MOST_SHARDS), 1)
    rows, outcome = run_tests(arguments, shards, budget)
    if rows:
        print(markdown(rows))
    return outcome


def _free_on_the_card():
    return next((card.total - card.used for card in GpuProbe().read()), 0)


def _device_and_size(options):
    is_small = options.quick or _free_on_the_card() < _FULL_SIZE_BYTES
    return ["--device", "cpu" if options.quick else "gpu", *["--quick"] * is_small]


# Each part's seconds. What one leaves over goes to the next.
PARTS = {
    "The generated test": (150, generated_test),
    "ResNet-50 in less memory": (120, functools.partial(benchmark, "less-memory", "ResNet-50")),
    "One long row": (80, functools.partial(benchmark, "long-row", "one row")),
    "A watched step of GPT-2": (60, functools.partial(benchmark, "watched", "GPT-2")),
    "ResNet-50 in Composer": (40, functools.partial(composer, "ResNet-50")),
    "The other GPU tests": (130, other_tests),
}


def main():
    options, deadline, rows = parse_arguments(), time.monotonic(), []
    if options.quick:
        print("A rehearsal on the CPU. It confirms nothing about a GPU.\n")
    for name, (seconds, run) in PARTS.items():
        print(f"# {name}\n", flush=True)
        began, deadline = time.monotonic(), deadline + seconds * (3 if options.quick else 1)
        outcome = run(options, deadline - began)
        took = f"{time.monotonic() - began:.0f} s"
        print(f"\nAfter {took}: {outcome}\n", flush=True)
        rows.append({"Part": name, "Took": took, "Outcome": outcome})
    print(f"# Summary\n\n{markdown(rows)}")
    fine = ("finished", _NOT_RUN, *["no test ran"] * options.quick)
    return int(not all(row["Outcome"].startswith(fine) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
