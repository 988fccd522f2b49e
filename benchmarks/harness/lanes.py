"""Shares the cases out among the cores. A lane is one core, with a process for each stack."""

import importlib
import multiprocessing
import os
import queue
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks.harness.figures import markdown
from tests.support.children import stack_environment


class Lane:
    """Everything in it runs on one core, so the guard's own threads take time from its steps."""

    def __init__(self, core):
        self._core = core
        self._workers = {}

    def measure(self, function, setting):
        if setting.stack not in self._workers:
            self._workers[setting.stack] = ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), _load_stack, (setting, self._core)
            )
        return self._workers[setting.stack].submit(_call, function, setting).result()

    def close(self):
        for worker in self._workers.values():
            worker.shutdown(cancel_futures=True)


def run_all(lanes, tasks):
    """Tasks are (name, "module:function", setting). Returns each one's rows, or its error."""
    free = queue.SimpleQueue()
    for lane in lanes:
        free.put(lane)

    def run(task):
        (name, function, setting), lane, began = task, free.get(), time.monotonic()
        try:
            result = lane.measure(function, setting)
        except Exception as error:
            result = error
        free.put(lane)
        # So that an interrupted run loses nothing.
        heading = f"{name} {setting.stack or ''} ({time.monotonic() - began:.0f} s)"
        shown = markdown(result) if isinstance(result, list) else result
        print(f"{heading}\n{shown}\n", file=sys.stderr)
        return result

    with ThreadPoolExecutor(len(lanes)) as threads:
        return list(threads.map(run, tasks))


def _load_stack(setting, core):
    """Imports the framework once, and starts no threads, so that arms can be forked."""
    environment = stack_environment(setting.stack, gpu=setting.device == "gpu")
    # The tests' short cuts through compilation would flatter whoever compiles most.
    for_tests = ("XLA_FLAGS", "JAX_COMPILATION_CACHE_DIR")
    os.environ.update({key: value for key, value in environment.items() if key not in for_tests})
    os.dup2(2, 1)  # The standard output is for the tables.
    if setting.device == "gpu" or setting.stack is None:
        return
    os.sched_setaffinity(0, {core})
    if setting.stack != "tensorflow":
        sys.modules["tensorflow"] = None
    if setting.backend == "torch":
        importlib.import_module("torch._dynamo")
    importlib.import_module("benchmarks.training").stack_module(setting.stack)


def _call(function, setting):
    module, name = function.split(":")
    return getattr(importlib.import_module(f"benchmarks.cases.{module}"), name)(setting)
