"""The real torch_xla, on its CPU device."""

import gc
import os
import sys

import psutil
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.frameworks import torch_xla as adapter
from memguard_callbacks.frameworks.memory import DeviceMemory, device_memory
from memguard_callbacks.tpu import TpuError
from memguard_callbacks.tpu.__main__ import _train_with_torch
from memguard_callbacks.tpu.connect import connect_tpu
from tests.folds.training import holders_of
from tests.support.children import on_stacks
from tests.support.limits import MIB, limited
from tests.support.outcomes import new_guard
from tests.tpu.machine import Machine


def import_on_cpu():
    os.environ.update(PJRT_DEVICE="CPU", TPU_ACCELERATOR_TYPE="v5litepod-8", XLA_FLAGS="")
    import torch_xla

    return sys.modules["torch"], torch_xla


@on_stacks("lightning")
def test_pending_work_is_finished_and_the_seed_is_kept(stack):
    torch, xla = import_on_cpu()
    guard = MemGuard(log_dir=None)
    guard.new_fold()
    assert not adapter.is_started()

    def draws(between):
        xla.manual_seed(1)
        first = torch.rand(1 << 22, device=xla.device())
        between()
        (pending,) = xla._XLAC._check_tensor_need_materialization([first])
        return pending, [first[0].item(), torch.rand((), device=xla.device()).item()]

    was_pending, plain = draws(lambda: None)
    assert was_pending
    assert draws(guard.new_fold) == (False, plain)
    assert guard.events[-1].details["failures"] == []
    assert holders_of(guard.events[-1])["first"]["bytes"] == 1 << 24


@on_stacks("lightning")
def test_models_of_earlier_folds_stay_intact(stack):
    _, xla = import_on_cpu()
    guard, kept = MemGuard(log_dir=None), []
    for _ in guard.folds(range(2)):
        read = _train_with_torch(xla.device(), guard)
        kept.append((read, read()))
    assert all((read() == weights).all() for read, weights in kept)
    assert holders_of(guard.events[0])["kept"]["models"] == 1


@on_stacks("lightning")
def test_folds_leave_no_memory_and_no_programs_behind(stack):
    from tests.xla.jobs import compilations, lightning_job, start_xla

    torch, guard, readings = sys.modules["torch"], new_guard(), []
    start_xla()

    def build():
        model = torch.nn.Linear(6, 3)
        model.register_buffer("table", torch.rand(32 * MIB))
        return model

    for _ in guard.folds(range(4)):
        readings.append((psutil.Process().memory_info().rss, compilations()))
        lightning_job(build, rows=[4] * 3)([guard])
    (first, programs), _, (last, later_programs) = readings[1:]
    assert last - first < 64 * MIB  # A fold's table takes 128 MiB.
    assert first - readings[0][0] < 256 * MIB
    assert later_programs == programs


@on_stacks("lightning")
def test_garbage_that_is_too_large_to_compute_is_not_computed(stack):
    from tests.xla.jobs import HEADROOM, Wide, start_xla

    torch, xla, guard = sys.modules["torch"], start_xla(), new_guard()
    model = Wide().to(xla.device())
    gc.disable()
    cycle = [model(torch.ones(32, 6, device=xla.device()))]
    cycle.append(cycle)
    del cycle
    with limited(stack, headroom=HEADROOM):
        guard.new_fold()
    assert guard.events[-1].details["failures"] == []


@on_stacks("lightning")
def test_memory_figures(stack):
    _, xla = import_on_cpu()
    xla.device()
    assert (adapter.platform(), device_memory("torch")) == ("cpu", [])
    xla.runtime.device_type = lambda: "TPU"
    assert device_memory("torch") == []  # The CPU's runtime keeps no figures.
    figures = {"bytes_used": 1, "peak_bytes_used": 2, "bytes_limit": 3}
    assert set(figures) >= set(xla.core.xla_model.MemoryInfo.__annotations__) >= {"bytes_limit"}
    xla._XLAC._xla_memory_info = lambda device: figures
    assert device_memory("torch") == [DeviceMemory(0, 1, 2, 3)]


@on_stacks("lightning")
def test_connecting(stack):
    torch, xla = import_on_cpu()
    Machine(".").attach_chips(1)
    with pytest.raises(TpuError, match="PJRT_DEVICE='CPU' keeps torch_xla from the TPU"):
        connect_tpu()
    assert connect_tpu(fallback=True) == torch.device("cpu")
    assert not adapter.is_started()
    xla.runtime.device_type = lambda: "TPU"  # The runtime itself still reads PJRT_DEVICE.
    assert connect_tpu() == torch.device("xla:0")
