"""Measures what the guard costs, and prints the figures as Markdown tables."""

import argparse
import os
import platform
import re
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.cases import CASES, STUDIES
from benchmarks.harness.figures import markdown
from benchmarks.harness.lanes import Lane, run_all
from benchmarks.harness.setting import CLOCKS, Setting
from memguard_callbacks.probes.gpu import GpuProbe

_STACK_NAMES = {
    "tensorflow": "TensorFlow",
    "jax": "JAX",
    "torch": "Keras on torch",
    "lightning": "Lightning",
    "loop": "Plain loop",
}
_PACKAGES = ("keras", "tensorflow", "jax", "torch", "pytorch-lightning", "accelerate", "toma")


def parse_arguments():
    titles = {**{name: case.title for name, case in CASES.items()}, **STUDIES}
    listing = "\n".join(f"  {name:15}{title}" for name, title in titles.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"cases (the last {len(STUDIES)} run only when named):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE")
    add("--stack", action="append", choices=_STACK_NAMES, help="may be repeated; default: all")
    add("--model", action="append", default=[], help="an architecture; may be repeated")
    add("--quick", action="store_true", help="small sizes and one round: shows that a case runs")
    add("--rounds", type=_count, help="repeat each comparison this often, in new processes")
    add("--device", choices=["cpu", "gpu"], help="default: a GPU if there is one")
    add("--clock", choices=CLOCKS, default="wall", help="cpu is steadier on a busy machine")
    add("--lanes", type=_count, default=2, help="cases measured at once on a CPU, a core each")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in titles]:
        parser.error(f"unknown case: {', '.join(unknown)}. Choose from {', '.join(titles)}.")
    options.device = options.device or ("gpu" if GpuProbe().read() else "cpu")
    return options


def _count(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more. Received: {text!r}")
    return int(text)


def plan(options):
    """(name, function, setting) for each case on each of its stacks."""
    for name in dict.fromkeys(options.cases or CASES):
        case = CASES.get(name)
        if case is None or (case.needs_cpu and options.device == "gpu"):
            continue
        chosen = [stack for stack in case.stacks if stack in (options.stack or _STACK_NAMES)]
        for stack in chosen if case.stacks else [None]:
            how = options.device, options.clock, options.quick, options.rounds
            setting = Setting(stack, *how, tuple(options.model))
            yield name, case.function, setting


def measure(tasks, options):
    cores = sorted(os.sched_getaffinity(0))[: options.lanes if options.device == "cpu" else 1]
    alone = [task for task in tasks if CASES[task[0]].needs_machine]
    shared = [task for task in tasks if task not in alone]
    with ExitStack() as stack:
        lanes = [stack.enter_context(closing(Lane(core))) for core in cores]
        results = [*run_all(lanes, shared), *run_all(lanes[:1], alone)]
    return dict(zip([*shared, *alone], results, strict=True))


def print_case(name, results):
    rows, failures = [], []
    for (case, _, setting), result in results.items():
        label = {"Stack": _STACK_NAMES[setting.stack]} if len(CASES[case].stacks) > 1 else {}
        if case == name and isinstance(result, Exception):
            failures.append(f"**Failed** on {setting.stack or 'import'}:\n\n```\n{result}\n```")
        elif case == name:
            rows += [{**label, **row} for row in result]
    tables = [markdown(rows)] if rows else []
    print(f"\n## {CASES[name].title} (`{name}`)", *tables, *failures, sep="\n\n")


def run_study(name, options):
    print(f"\n## {STUDIES[name]} (`{name}`)\n\n```", flush=True)
    stacks = [] if name in ("leaks", "hugging_face") else options.stack or []
    status = subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *stacks]).returncode
    print("```")
    return status == 0


def describe_machine(options):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return (
        f"Measured on the {options.device.upper()}, in {options.clock} time. Host:"
        f" {os.cpu_count()} cores ({model[1] if model else platform.machine()}),"
        f" {psutil.virtual_memory().total / 2**30:.0f} GiB. {', '.join(versions)}."
        + (" With --quick, the figures are mostly noise." if options.quick else "")
    )


def main():
    options = parse_arguments()
    tasks = list(plan(options))
    studies = [name for name in options.cases if name in STUDIES]
    if not tasks and not studies:
        sys.exit("None of these cases runs on these stacks and this device.")
    results = measure(tasks, options)
    print(describe_machine(options))
    for name in dict.fromkeys(name for name, *_ in tasks):
        print_case(name, results)
    passed = [run_study(name, options) for name in studies]
    return int(not all(passed) or any(isinstance(r, Exception) for r in results.values()))


if __name__ == "__main__":
    sys.exit(main())
