"""An arm that trains a `Job`, and ends its turn every so many steps."""

import gc
import itertools
import resource
import time
from contextlib import nullcontext
from dataclasses import dataclass, field

import memguard_callbacks
from benchmarks.harness import devices
from benchmarks.training import Job, new_training
from tests.support.limits import limited


@dataclass
class Outcome:
    host: list[int] = field(default_factory=list)
    """Host memory at the end of each turn, if the arm `watches_host`, else of the last."""
    events: list = field(default_factory=list)
    page_faults: int = 0
    longest_collection: float = 0.0
    _collection_began: float = 0.0

    def note_collection(self, phase, _):
        if phase == "start":
            self._collection_began = time.perf_counter()
        else:
            seconds = time.perf_counter() - self._collection_began
            self.longest_collection = max(self.longest_collection, seconds)

    @property
    def piece_rows(self):
        return min(e.details["piece_rows"] for e in self.events if e.kind == "split")


@dataclass(frozen=True)
class PacedFit:
    """Attributes:
    callback: "guard", "monitor" or None.
    first, every, turns: The steps of the first turn and of each later one, and the number of those.
        The job needs one step more, which ends the last turn.
    headroom: The bytes that the arm may allocate; None for no limit.
    host_limit: The guard's argument.
    keeps_heap: Freed memory stays with the process, as a GPU's does.
    """

    job: Job
    callback: str | None
    first: int
    every: int
    turns: int
    headroom: int | None = None
    host_limit: str | None = None
    watches_host: bool = False
    keeps_heap: bool = False

    def __call__(self, turns):
        setting, outcome = turns.setting, Outcome()
        last = self.first + self.every * self.turns
        counter, callbacks = itertools.count(), self._callbacks()

        def read_host():
            outcome.host.append(devices.host_memory())

        def before_step():
            step = next(counter)
            if step in (self.first, last):
                faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                outcome.page_faults = faults - outcome.page_faults
            if self.first <= step <= last and (step - self.first) % self.every == 0:
                turns.end(read_host if self.watches_host or step == last else None)

        if self.keeps_heap:
            devices.keep_heap()
        if self.headroom:
            gc.callbacks.append(outcome.note_collection)
        with memory_limit(setting, self.headroom):
            new_training(setting, self.job).fit(callbacks, before_step)
        if self.callback == "guard":
            outcome.events = callbacks[0].events
        return outcome

    def _callbacks(self):
        if self.callback == "monitor":
            from pytorch_lightning.callbacks import DeviceStatsMonitor

            return [DeviceStatsMonitor()]
        order = "first" if self.headroom else None  # Nothing else serves ballast.
        guard = memguard_callbacks.MemGuard(host_limit=self.host_limit, split_step=order)
        return [guard] if self.callback else []


@dataclass(frozen=True)
class Refits:
    """Fits one model once, which compiles, and then `fits` times more. Each step is a turn."""

    job: Job
    guarded: bool
    fits: int

    def __call__(self, turns):
        training = new_training(turns.setting, self.job)
        for _ in range(1 + self.fits):
            training.fit([memguard_callbacks.MemGuard()] if self.guarded else [], turns.end)
        return training.state_bytes()


def memory_limit(setting, headroom):
    if headroom is None:
        return nullcontext()
    # The guard does this under a host limit. The limit stands in for a device's, so all arms do.
    devices.map_blocks_above()
    return limited(setting.stack, setting.device, headroom)


def steady(record):
    """The turns between the first, which compiles, and the last."""
    return record.seconds[1:-1]
