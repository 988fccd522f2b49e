"""Runs a test's body in a child process on one of the stacks.

Keras fixes its backend at import, and memory is only ever exhausted in a child. Importing a
framework takes seconds, so each stack has a parent process that imports it once, starts no
threads, and forks a child for each test.

    @on_stacks()
    def test_something(stack):  # runs in the child, in an empty folder, with plain asserts
        ...
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib
import importlib.metadata
import inspect
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
from packaging.version import Version

from tests.sim.build import library

KERAS_STACKS = ("tensorflow", "jax", "torch")
STACKS = (*KERAS_STACKS, "lightning")
# The contract also holds for the thin adapters.
CONTRACT_STACKS = (*STACKS, "transformers", "loop")
_MODULES = {
    "lightning": "pytorch_lightning",
    "transformers": "transformers.trainer",
    "loop": "torch",
    "sim": "tests.sim.trainers",  # Any torch trainer, on the stand-in accelerator.
}
# What every guarded run loads. The adapters are left for the guard to find, as it must for users.
_PRELOADED = ("probes", "diagnosis", "causes", "journal", "recovery", "storage", "watch", "rescue")
ROOT = Path(__file__).parents[2]

_parents = {}


def stack_environment(stack, gpu=False):
    """The environment variables for a process that runs `stack`."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "KERAS_BACKEND": stack if stack in KERAS_STACKS else "torch",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        # On Intel CPUs, oneDNN's pool keeps what an unlimited run took, and no limit would bite.
        "TF_ENABLE_ONEDNN_OPTS": "0",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        # Large blocks are mapped anew each time. Huge pages make that three times as quick.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        # Most tests compile the same few programs.
        "JAX_COMPILATION_CACHE_DIR": str(ROOT / ".pytest_cache" / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TPU_SKIP_MDS_QUERY": "1",
        "HF_HUB_OFFLINE": "1",
        "XLA_FLAGS": _xla_flags(),
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Each child would compile the package again.
    if stack == "sim":
        environment["ACCELERATE_TORCH_DEVICE"] = "sim:0"
    if gpu:
        environment.update(
            XLA_FLAGS="",
            XLA_PYTHON_CLIENT_MEM_FRACTION="0.08",
            NVIDIA_TF32_OVERRIDE="0",
            JAX_DEFAULT_MATMUL_PRECISION="highest",
        )
    else:
        environment.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    return environment


@functools.cache
def _xla_flags():
    flags = "--xla_backend_optimization_level=0"
    # The CPU's fusions make a large activation vanish. An XLA without them dies of the flag.
    for package, has_fusions in (("jaxlib", "0.10"), ("tensorflow", "2.22")):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if Version(importlib.metadata.version(package)) < Version(has_fusions):
                return flags
    return f"--xla_cpu_experimental_ynn_fusion_type= {flags}"


def run_in_child(stack, function, kwargs, folder, timeout=180, gpu=False):
    """Call a module-level function in a new child, in `folder`, and return its result."""
    if stack == "sim":
        library()
    if (stack, gpu) not in _parents or _parents[stack, gpu].poll() is not None:
        _parents[stack, gpu] = subprocess.Popen(
            [sys.executable, "-m", __name__, stack],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=stack_environment(stack, gpu),
        )
    parent = _parents[stack, gpu]
    work = Path(folder) / "work"
    work.mkdir(exist_ok=True)
    result, output = Path(folder) / "result.pickle", Path(folder) / "output.txt"
    result.unlink(missing_ok=True)
    call = pickle.dumps((function.__module__, function.__name__, kwargs))
    try:
        pickle.dump((call, work, result, output, timeout), parent.stdin)
        parent.stdin.flush()
        ending = pickle.load(parent.stdout)
    except BaseException:
        parent.kill()
        raise
    print(output.read_text(errors="replace")[-20_000:])
    if not result.exists():
        pytest.fail(f"The child {ending} without a result.", pytrace=False)
    outcome, value = pickle.loads(result.read_bytes())
    if outcome == "skipped":
        pytest.skip(value)
    if outcome == "failed":
        pytest.fail(value, pytrace=False)
    return value


def on_stacks(*stacks, default=None, gpu_too=False, timeout=180):
    """Run a test in a child on each stack, or on all `STACKS`. It takes `stack`, no fixtures.

    If `default` names some of the stacks, the test is `exhaustive` on the others.
    With `gpu_too` it also takes `device`, "cpu" or "gpu"; the latter is skipped without a GPU.
    """

    def decorate(test):
        @functools.wraps(test)
        def in_parent(tmp_path, **kwargs):
            stack, gpu = kwargs["stack"], kwargs.get("device") == "gpu"
            if gpu and not _can_use_gpu(stack):  # Or the test might pass on the CPU.
                pytest.skip(f"{stack} can't use the GPU; its CUDA libraries may be missing")
            run_in_child(stack, test, kwargs, tmp_path, timeout, gpu)

        names = ["tmp_path", *inspect.signature(test).parameters]
        in_parent.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        if gpu_too:
            devices = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
            in_parent = pytest.mark.parametrize("device", devices)(in_parent)
        cases = [
            pytest.param(stack, marks=pytest.mark.exhaustive)
            if default and stack not in default
            else stack
            for stack in stacks or STACKS
        ]
        return pytest.mark.parametrize("stack", cases)(in_parent)

    return decorate


@functools.cache
def _can_use_gpu(stack):
    """Asked in a child of its own, since a test may have to configure the device first."""
    with tempfile.TemporaryDirectory() as folder:
        return run_in_child(stack, _finds_gpu, {"stack": stack}, folder, gpu=True)


def _finds_gpu(stack):
    if stack == "tensorflow":
        return bool(importlib.import_module("tensorflow").config.list_physical_devices("GPU"))
    if stack == "jax":
        return importlib.import_module("jax").default_backend() == "gpu"
    return importlib.import_module("torch").cuda.is_available()


@atexit.register
def _stop_parents():
    for parent in _parents.values():
        parent.stdin.close()
        parent.wait()


def _serve(stack):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if stack != "tensorflow":
        sys.modules["tensorflow"] = None  # Keras and TensorBoard would import it, which is slow.
    sys.modules["gcsfs"] = None  # Lightning would import it for each checkpoint callback.
    framework = _MODULES.get(stack, "keras")
    # Keras asks torch for its GPUs as it is imported, and CUDA doesn't survive a fork.
    if stack != "torch" or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        importlib.import_module(framework)
    if stack in ("torch", "loop"):
        importlib.import_module("torch._dynamo")
    if stack == "transformers":
        importlib.import_module("tests.transformers.models")
    _preload_guard()
    gc.freeze()  # Collecting would walk, and so copy, all that the import made.
    while True:
        try:
            call, work, result, output, timeout = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        child = os.fork()
        if child == 0:
            _be_child(framework, call, work, result, output)
        pickle.dump(_wait_for(child, timeout), replies)
        replies.flush()


def _preload_guard():
    """Import the guard's core once, which would take longer than most tests do."""
    for name in (*_PRELOADED, "folds", *["torch_engine"] * ("torch" in sys.modules)):
        package = importlib.import_module(f"memguard_callbacks.{name}")
        for found in pkgutil.iter_modules(getattr(package, "__path__", ()), f"{package.__name__}."):
            with contextlib.suppress(ModuleNotFoundError):  # It needs an optional library.
                importlib.import_module(found.name)
    importlib.import_module("tests.support.outcomes")


def _be_child(framework, call, work, result, output):
    try:
        os.setpgrp()
        os.chdir(work)
        log = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        faulthandler.enable()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        try:
            importlib.import_module(framework)
            module, name, kwargs = pickle.loads(call)
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            reply = pickle.dumps(("passed", function(**kwargs)))
        except pytest.skip.Exception as skip:
            reply = pickle.dumps(("skipped", str(skip)))
        except BaseException:
            reply = pickle.dumps(("failed", traceback.format_exc()))
        result.write_bytes(reply)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)


def _wait_for(child, timeout):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        finished, status = os.waitpid(child, os.WNOHANG)
        if finished:
            return f"ended with status {os.waitstatus_to_exitcode(status)}"
        time.sleep(0.005)
    os.killpg(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return f"was killed after {timeout} s"


if __name__ == "__main__":
    _serve(sys.argv[1])
    os._exit(0)  # Tearing a framework down takes seconds.
