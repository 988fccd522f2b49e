"""`connect_tpu`, with a made-up machine and stand-ins for the calls that would touch a TPU."""

import functools
import inspect
import itertools
import logging
import os
import resource
import subprocess
import sys
import threading
import types

import psutil
import pytest

from memguard_callbacks import MemGuard, explain
from memguard_callbacks.sizes import GIB
from memguard_callbacks.tpu import TpuError
from memguard_callbacks.tpu import __main__ as check
from memguard_callbacks.tpu.connect import connect_tpu
from tests.folds.training import events_of, fit
from tests.support.children import on_stacks, stack_environment
from tests.tpu.machine import Machine

CONNECT = ("resolve", "connect", "initialize")


def logged():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("memguard_callbacks").addHandler(handler)
    return lines


def stand_in_for_jax(effect):
    """`jax.devices("tpu")` gives the result of `effect`."""
    import jax

    real = jax.devices

    @functools.wraps(real)
    def devices(*args, **kwargs):
        backend = inspect.signature(real).bind(*args, **kwargs).arguments.get("backend")
        return effect() if backend == "tpu" else real(backend)

    jax.devices = devices
    return jax


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stack": "keras"}, "stack must be one of .*'jax'.*Received: 'keras'"),
        ({"name": ""}, "name must be"),
        ({"stack": "jax", "name": "my-tpu"}, "Only TensorFlow takes a name"),
        ({"fallback": "cpu"}, "True or False. Received: 'cpu'"),
        ({"timeout": 0}, "above 0.*Received: 0"),
        ({"timeout": "5"}, "above 0.*Received: '5'"),
    ],
)
def test_bad_arguments(machine, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        connect_tpu(**arguments)


def test_without_a_tpu_no_framework_is_even_imported(machine):
    program = f"""
import pathlib, sys
from memguard_callbacks.probes import tpu
from memguard_callbacks.tpu.__main__ import main
tpu.ROOT = pathlib.Path({str(machine.root)!r})
assert [main([stack]) for stack in ("tensorflow", "jax", "torch_xla")] == [1, 1, 1]
assert not {{"keras", "tensorflow", "jax", "torch"}} & set(sys.modules)
"""
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, env=stack_environment("jax"), text=True)
    assert output.count("No TPU is attached") == 3
    assert output.count("or set TPU_NAME") == 1


def test_the_process_that_holds_the_chip_is_named(machine):
    machine.attach_chips(1)
    machine.run(4321, "python train.py", "/dev/vfio/1")
    with pytest.raises(TpuError, match=r"pid 4321 \('python train.py'\).*kill 4321"):
        connect_tpu("jax")


@on_stacks("tensorflow")
def test_tensorflow_connects_once_to_the_right_name(stack):
    import tensorflow as tf

    from tests.tpu.stand_in import StandInTpu

    tpu, machine = StandInTpu(), Machine(".")
    os.environ["TPU_NAME"] = "remote"
    connect_tpu()
    machine.attach_chips(1)
    strategy = connect_tpu()
    assert isinstance(strategy, tf.distribute.TPUStrategy)
    assert connect_tpu() is strategy
    connect_tpu(name="pod")
    assert tpu.calls == [(call, name) for name in ("remote", "local", "pod") for call in CONNECT]


@on_stacks("tensorflow")
def test_tensorflow_without_tpu_support_or_an_answer(stack):
    import tensorflow as tf

    from tests.tpu.stand_in import StandInTpu, raising

    tpu, lines = StandInTpu(), logged()
    Machine(".").attach_chips(1)
    text = (
        "TPUs not found in the cluster. Failed in initialization: No OpKernel was registered to "
        "support Op 'ConfigureDistributedTPU' used by {{node ConfigureDistributedTPU}}"
    )
    cause = tf.errors.NotFoundError(None, None, text)
    tpu.effects["initialize"] = raising(cause)
    with pytest.raises(TpuError, match=r"without TPU support.*Keras on JAX") as caught:
        connect_tpu()
    assert caught.value.__cause__ is cause

    tpu.effects["resolve"] = threading.Event().wait  # A metadata server that never answers.
    with pytest.raises(TpuError, match=r"(?s)could not be looked up.*no answer within 0.1 s"):
        connect_tpu(name="my-tpu", timeout=0.1)
    assert connect_tpu(name="my-tpu", timeout=0.1, fallback=True) is tf.distribute.get_strategy()
    (line,) = lines
    assert "Falling back to the CPU" in line
    assert "could not be looked up" in line


@on_stacks("jax")
def test_jax_failures_get_their_cause(stack):
    Machine(".").attach_chips(1)
    for text, cause in {
        "ABORTED: The TPU is already in use by process with pid 27": "Another process holds",
        "Invalid worker addresses. Expected 4 worker addresses, got 1.": "Unset TPU_PROCESS_ADD",
        "Mismatched PJRT plugin PJRT API version (0.23) and framework": r"pip install .jax\[tpu\]",
        "Unknown backend tpu": "JAX_PLATFORMS='cpu' keeps JAX from the TPU",
    }.items():

        def fail(text=text):
            raise RuntimeError(text)

        stand_in_for_jax(fail)
        with pytest.raises(TpuError, match=cause) as caught:
            connect_tpu()
        assert text in str(caught.value)

    stand_in_for_jax(threading.Event().wait)
    with pytest.raises(TpuError, match=r"did not start in time.*TPU_SKIP_MDS_QUERY"):
        connect_tpu(timeout=0.1, fallback=True)


@on_stacks("torch")
def test_jax_is_refused_once_keras_runs_on_another_backend(stack):
    Machine(".").attach_chips(1)
    stand_in_for_jax(list)
    with pytest.raises(TpuError, match=r"already running on torch.*KERAS_BACKEND"):
        connect_tpu("jax")


@on_stacks("jax", "torch", gpu_too=True)
def test_the_fallback_says_why_and_trains(stack, device):
    import keras

    Machine(".")
    lines = logged()
    if stack == "jax" and device == "cpu":  # As on a TPU VM, where JAX accepts nothing else.
        sys.modules["jax"].config.update("jax_platforms", "absent,cpu")
    result = connect_tpu(fallback=True)
    (line,) = lines
    assert f"Falling back to the {device.upper()}" in line
    assert "No TPU is attached" in line
    if stack == "jax":
        assert result is keras.distribution.distribution()
        assert fit(stack).optimizer.iterations == 2
    else:
        assert result.type == {"cpu": "cpu", "gpu": "cuda"}[device]


@on_stacks("jax")
def test_on_a_jax_tpu_memory_is_logged_and_folds_are_suggested(stack):
    import jax
    import keras

    Machine(".").attach_chips(1)
    stand_in_for_jax(lambda: jax.devices("cpu"))
    assert connect_tpu() is keras.distribution.distribution() is not None
    keras.distribution.set_distribution(None)
    figures = {"bytes_in_use": GIB, "peak_bytes_in_use": 2 * GIB, "bytes_limit": 16 * GIB}
    jax.local_devices = lambda: [types.SimpleNamespace(memory_stats=lambda: figures)]
    jax.default_backend = lambda: "tpu"
    guard = MemGuard(log_dir=None)
    logs = fit(stack, [guard]).history.history
    guard.new_fold()
    assert [logs[f"memguard/device0_{key}_gib"] for key in ("used", "limit")] == [[1], [16]]
    assert [event.kind for event in guard.events] == ["use_folds", "fold"]
    assert events_of(guard, "fold")[0].details["device_after"] == GIB


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError(
            "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory "
            "space hbm. Used 21.90G of 7.48G hbm. Exceeded hbm capacity by 14.42G."
        ),
        ValueError(
            "RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 2.00G. "
            "That was not possible. There are 1.20G free.; (0x0x0_HBM0)"
        ),
        RuntimeError(
            "RESOURCE_EXHAUSTED: Error loading program: Attempting to reserve 10.51G at the "
            "bottom of memory. That was not possible. There are 8.97G free, 0B reserved."
        ),
    ],
    ids=["compiling", "allocating", "loading"],
)
def test_tpu_out_of_memory_errors_are_of_the_kind_that_is_retried(error):
    assert explain(error).resource == "device_memory"


@on_stacks("tensorflow")
def test_the_check_command_passes_only_what_holds(stack):
    from tests.tpu.stand_in import StandInTpu

    strategy = StandInTpu().trainable_strategy()
    results = dict(itertools.islice(check.checks(stack, strategy), 4))
    assert list(results.values()) == [True, True, True, False]
    assert not results["the TPU's memory can be read"]


@on_stacks("jax")
def test_the_check_command_provokes_a_real_allocation_failure(stack):
    sys.modules["jax"].numpy.ones(1).block_until_ready()
    limit = psutil.Process().memory_info().data + GIB
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    assert check._overflow(stack, None) in ("device_memory", "host_memory")
