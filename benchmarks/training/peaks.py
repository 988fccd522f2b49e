"""An arm that reads the most memory that training a `Job` takes."""

import itertools
from dataclasses import dataclass
from unittest import mock

from benchmarks.harness import devices
from benchmarks.training import Job, new_training
from benchmarks.training.paced import memory_limit
from memguard_callbacks import MemGuard
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.probes.host import own_memory
from tests.support.limits import reset_resident_peak, resident_peak

# These updates are past compiling, and hold neither a check nor a try at larger pieces.
_FIRST, _LAST = 5, 8
UPDATES = _LAST + 1
_MAPPED_ABOVE = 16 << 10


@dataclass(frozen=True)
class Peak:
    size: int
    gradient_bytes: int


@dataclass(frozen=True)
class PeakFit:
    """On a GPU it reads the allocator's own peak. A CPU's resident memory also holds code and
    compilers, so there it is the model's state plus the rise during a few updates.
    """

    job: Job
    guarded: bool
    headroom: int | None = None

    def __call__(self, turns):
        setting, counter, marks = turns.setting, itertools.count(), []
        on_cpu = setting.device == "cpu"

        def before_step():
            update = next(counter) / self.job.accumulate
            devices.wait_for_steps(setting)
            if update == _FIRST and on_cpu:
                marks.append(_reset_host_peak() - training.state_bytes())
            elif update == _LAST:
                marks.append(resident_peak() if on_cpu else device_memory(setting.backend)[0].peak)

        # With a mapping for each tensor, no hole in the heap passes for memory in use.
        keeps_setting = mock.patch("memguard_callbacks.recovery.malloc._apply")
        with memory_limit(setting, self.headroom), keeps_setting:
            devices.map_blocks_above(_MAPPED_ABOVE)
            if not on_cpu:
                marks.append(device_memory(setting.backend)[0].used)
            training = new_training(setting, self.job)
            training.fit(
                [MemGuard(split_step="first" if self.headroom else None)] if self.guarded else [],
                before_step,
            )
        base, peak = marks
        return Peak(peak - base, training.gradient_bytes())


def _reset_host_peak():
    devices.host_memory()
    reset_resident_peak()
    return own_memory().resident
