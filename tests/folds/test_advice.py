"""What a user is told who only passes `MemGuard()`."""

import numpy as np

from memguard_callbacks import MemGuard
from memguard_callbacks.probes.gpu import GpuProbe
from memguard_callbacks.sizes import MIB
from tests.folds.training import X, events_of, fit
from tests.support.children import on_stacks
from tests.tpu.machine import Machine


def advice_in_fit(stack, kind):
    guard = MemGuard(log_dir=None)
    fit(stack, [guard])
    return [event.message for event in events_of(guard, kind)]


@on_stacks("torch", "lightning")
def test_a_plain_loop_that_grows_is_told_about_folds_once(stack):
    advice, kept = [], []
    for _ in range(4):
        advice.append(advice_in_fit(stack, "use_folds"))
        kept.append(np.ones(32 * MIB, "uint8"))
    assert list(map(len, advice)) == [0, 0, 1, 0]
    assert "Host memory has grown by 3" in advice[2][0]
    assert "guard.folds" in advice[2][0]


@on_stacks("torch")
def test_no_advice_without_growth_for_one_model_or_within_folds(stack):
    guard, kept = MemGuard(log_dir=None), []
    for _ in range(3):
        model = fit(stack, [guard])
    for _ in range(3):
        kept.append(np.ones(32 * MIB, "uint8"))
        model.fit(X, X, callbacks=[guard], verbose=0)
    for _ in guard.folds(range(1)):
        assert advice_in_fit(stack, "use_folds") == []
    assert events_of(guard, "use_folds") == []


@on_stacks()
def test_a_fit_on_the_cpu_beside_a_tpu_warns_once(stack):
    machine = Machine(".")
    assert advice_in_fit(stack, "idle_accelerator") == []
    machine.attach_chips(1)
    (warning,) = advice_in_fit(stack, "idle_accelerator")
    assert "on the CPU, although a TPU is attached" in warning
    assert advice_in_fit(stack, "idle_accelerator") == []


@on_stacks("jax", "torch", "lightning", gpu_too=True)
def test_a_fit_on_the_default_device_gets_no_warning(stack, device):
    assert bool(GpuProbe().read()) == (device == "gpu")
    assert advice_in_fit(stack, "idle_accelerator") == []


@on_stacks("torch", gpu_too=True)
def test_a_fit_on_the_cpu_warns_if_there_is_a_gpu(stack, device):
    import keras

    with keras.device("cpu"):
        warnings = advice_in_fit(stack, "idle_accelerator")
    assert ["a GPU is attached" in warning for warning in warnings] == [True] * (device == "gpu")
