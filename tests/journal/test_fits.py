"""Real fits that leak, fail, are rescued, or are healthy."""

import os
import tempfile

import psutil
import pytest

from memguard_callbacks import MemGuard, explain
from memguard_callbacks.report.report import Report
from tests.journal.support import MIB, events, fit, leak, start_script
from tests.support.children import on_stacks
from tests.support.clock import Clock, guard_with


def limit_above_now(mebibytes):
    return psutil.Process().memory_info().rss + mebibytes * MIB


@on_stacks(default=["torch", "lightning"])
def test_a_healthy_fit_is_journalled_and_left_alone(stack):
    guard = MemGuard(rescue_path="rescue")
    fit(stack, guard)
    assert guard.events == []
    assert os.listdir() == ["memguard_logs"]
    for report in (guard.report(), Report.of_folder("memguard_logs")):
        (run,) = report.to_dict()["runs"]
        assert (run["status"], run["step"], run["epoch"]) == ("finished", 20, 1)
        assert not run["memory_growing"]
        assert 50 * MIB < run["peaks"]["host"]["used"] < run["peaks"]["host"]["limit"]


@pytest.mark.exhaustive_where_traced
@on_stacks()
def test_a_leaking_fit_is_warned_then_saved_and_stopped(stack):
    fit(stack, MemGuard(log_dir=None), epochs=1)
    guard = guard_with(clock := Clock(), host_limit=limit_above_now(700), rescue_path="saves/")
    grow = leak(6)
    arguments = {"epochs": 5, "steps": 200, "min_epochs": 5}
    trained = fit(stack, guard, lambda: (grow(), clock.advance(0.01)), **arguments)

    warning, rescue = (event for event in guard.events if event.kind != "relief")
    assert (warning.kind, warning.details["source"], rescue.kind) == ("leak", "main", "rescue")
    assert warning.details["growth_per_step"] == pytest.approx(6 * MIB, rel=0.3)
    assert warning.details["growth_per_epoch"] == 200 * warning.details["growth_per_step"]
    stopped_at = rescue.details["step"]
    assert 45 < stopped_at < 700 / 6
    if stack == "lightning":
        assert (trained.global_step, trained.min_epochs) == (stopped_at, 5)
        resumed = fit(stack, MemGuard(), steps=200, resume="saves/rescue.ckpt", max_steps=120)
        assert resumed.global_step == 120
    else:
        import keras

        assert int(trained.optimizer.iterations) == stopped_at
        saved = keras.saving.load_model("saves/rescue.keras")
        assert int(saved.optimizer.iterations) == stopped_at


@on_stacks("lightning")
def test_a_rescue_that_cannot_save_says_so(stack):
    open("file", "w").close()
    guard = guard_with(
        clock := Clock(), host_limit=limit_above_now(300), rescue_path="file/rescue.ckpt"
    )
    grow = leak(10)
    fit(stack, guard, lambda: (grow(), clock.advance(0.02)), steps=100)
    (rescue,) = events(guard, "rescue")
    assert rescue.details["path"] is None
    assert "No checkpoint was written" in rescue.message


@on_stacks("lightning")
def test_ranks_save_and_stop_together_when_one_leaks(stack):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def rank_main(rank):
        from pytorch_lightning.plugins.environments import LightningEnvironment

        os.environ.update(LOCAL_RANK=str(rank))
        store = "file://" + os.path.abspath("store")
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        limit = limit_above_now(400 if rank else 4000)
        guard = guard_with(clock := Clock(), host_limit=limit, rescue_path="r.ckpt")
        each_step = leak(5) if rank else lambda: None
        cluster = {"devices": 2, "strategy": "ddp", "plugins": [LightningEnvironment()]}
        trainer = fit(
            stack, guard, lambda: (each_step(), clock.advance(0.01)), steps=400, **cluster
        )
        assert trainer.global_step == events(guard, "rescue")[0].details["step"] < 80

    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
    runs = Report.of_folder("memguard_logs").to_dict()["runs"]
    assert sorted(run["rank"] for run in runs) == [0, 1]
    assert {run["step"] for run in runs} == {torch.load("r.ckpt")["global_step"]}


@on_stacks("jax", "lightning")
def test_an_escaping_error_carries_its_explanation(stack):
    def fill_the_disk():
        with open("/dev/full", "wb", buffering=0) as file:
            file.write(b"x")

    guard = MemGuard()
    with pytest.raises(OSError, match="No space") as failure:
        fit(stack, guard, fill_the_disk)
    assert "Disk space ran out" in failure.value.__notes__[0]
    assert explain(failure.value).resource == "disk"

    with pytest.raises(ZeroDivisionError) as failure:
        fit(stack, guard, lambda: 1 / 0)
    assert str(failure.value) == "division by zero"
    runs = Report.of_folder("memguard_logs").to_dict()["runs"]
    endings = [(run["status"], run["error"]["resource"]) for run in runs]
    assert endings == [("failed", "disk"), ("failed", None)]


@on_stacks("lightning")
def test_descriptors_and_shared_memory_leak_too(stack):
    kept = []

    def each_step():
        kept.append(tempfile.TemporaryFile(dir="/dev/shm"))  # noqa: SIM115
        kept[-1].write(bytes(MIB))

    guard = MemGuard()
    fit(stack, guard, each_step, epochs=4, steps=30)
    rates = {e.details["resource"]: e.details["growth_per_step"] for e in events(guard, "leak")}
    assert rates == pytest.approx({"open_files": 1, "shared_memory": MIB}, rel=0.2)


@on_stacks("lightning")
def test_growth_in_a_worker_is_blamed_on_it(stack):
    (orders, order), (answers, answer) = os.pipe(), os.pipe()
    if os.fork() == 0:
        os.close(order)
        grow = leak(4)
        while os.read(orders, 1):
            grow()
            os.write(answer, b"x")
        os._exit(0)
    guard = guard_with(clock := Clock())

    def each_step():
        os.write(order, b"x")
        os.read(answers, 1)
        clock.pass_time(0.04)

    fit(stack, guard, each_step, epochs=1, steps=120)
    (warning,) = events(guard, "leak")
    assert warning.details["source"] == "workers"
    assert "NumPy" in warning.message


def test_shared_pages_count_once_and_mapped_files_not_at_all():
    body = """
import numpy as np
from memguard_callbacks.probes.host import HostProbe

def tell():
    probe = HostProbe()
    probe.follow_workers()
    print(probe.read(quickly=True).figures()["host_used"] / MIB, flush=True)

rows = np.ones(100 * MIB, "uint8")
rows.tofile("rows")
tell()
mapped = np.memmap("rows", mode="r")
mapped.max()
wait, release = os.pipe()
for _ in range(2):
    if os.fork() == 0:
        os.close(release)
        os._exit(len(os.read(wait, 1)))
tell()
rows += 1  # The two workers now share the old pages, without their parent.
tell()
os.unlink("rows")
"""
    alone, shared, copied = map(float, start_script(body).communicate(timeout=60)[0].split())
    assert (shared, copied) == pytest.approx((alone, alone + 100), abs=20)
