"""One reading gives the logged keys and the journal's figures, each with its own meaning."""

import subprocess
import sys

import psutil
import pytest

from memguard_callbacks.frameworks import DeviceMemory
from memguard_callbacks.probes.host import HostProbe, own_memory
from memguard_callbacks.probes.sampling import Sampler
from memguard_callbacks.sizes import GIB, MIB
from memguard_callbacks.trainer_view import FitLength
from tests.journal.support import PlainLoop, begin_run, events
from tests.support.clock import Clock, guard_with


def test_host_limit_binds_the_journals_figures_and_not_the_logged_keys():
    limit = own_memory().resident + 100 * MIB
    sample = Sampler("none", limit).read()
    logs, figures = sample.logs(), sample.figures()
    assert figures["host_limit"] == limit < logs["memguard/host_limit_gib"] * GIB
    assert figures["host_available"] == limit - sample.host.own.resident
    assert figures["disk_free"] == logs["memguard/disk_free_gib"] * GIB
    assert figures["host_used"] < logs["memguard/host_used_gib"] * GIB  # Mapped files.


def test_following_the_workers_measures_them_for_both():
    holding = "held = b'x' * (64 << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holding], **pipes) as worker:
        worker.stdout.readline()
        probe = HostProbe()
        assert probe.read(quickly=True).workers == (0, 0)
        probe.follow_workers()
        workers = probe.read(quickly=True).workers
        children = psutil.Process().children(recursive=True)
        children = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
        private = sum(child.memory_full_info().uss for child in children)
        worker.communicate(b"\n")
    assert workers.held >= 64 * MIB
    assert workers.private == pytest.approx(private, rel=0.25)


def test_a_run_judges_the_samples_that_it_is_given():
    class Leaking(Sampler):
        def read(self, quickly=False):
            sample = super().read(quickly)
            sample.devices = [DeviceMemory(0, GIB + steps * 16 * MIB, None, 16 * GIB)]
            return sample

    steps, clock = 0, Clock()
    guard = guard_with(clock, Leaking("none"), log_dir=None)
    run = begin_run(guard, trainer=PlainLoop(FitLength(2000, 1)))
    for steps in range(400):  # noqa: B007
        clock.advance(1)
        run.begin_step()
    run.close()
    (leak,) = events(guard, "leak")
    assert leak.details["resource"] == "device_memory"
    assert leak.details["growth_per_step"] == pytest.approx(16 * MIB, rel=0.05)
    assert leak.details["growth_per_second"] == pytest.approx(16 * MIB, rel=0.05)
