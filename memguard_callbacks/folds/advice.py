"""Things said once in a process, since a plain fold loop often makes a new guard for each fit."""

import weakref
from collections.abc import Callable

import psutil

from memguard_callbacks.causes.advice import RESET, LeftBehind
from memguard_callbacks.events import EventLog
from memguard_callbacks.frameworks.memory import device_memory_in_use
from memguard_callbacks.probes.gpu import GpuProbe
from memguard_callbacks.probes.tpu import attached_chips
from memguard_callbacks.sizes import MIB

_GROWTH = 16 * MIB


class Advisor:
    def __init__(self) -> None:
        self.knows_folds = False
        self._has_suggested = False
        self._warned_of_cpu = False
        self._last_model: Callable[[], object] = lambda: None
        self._models_seen = 0
        self._at_second_fit: dict[str, int] = {}

    def warn_if_on_cpu(self, log: EventLog, platform: str | None) -> None:
        if platform != "cpu" or self._warned_of_cpu:
            return
        if attached_chips():
            idle, fix = "TPU", "Call `connect_tpu()` before building the model: it says what fails."
        elif GpuProbe().read():
            idle, fix = "GPU", "Check that the framework is a CUDA build, and is set to use it."
        else:
            return
        self._warned_of_cpu = True
        message = f"This fit runs on the CPU, although a {idle} is attached. {fix}"
        log.record("idle_accelerator", message, accelerator=idle)

    def suggest_folds(self, log: EventLog, platform: str | None, left: LeftBehind | None) -> None:
        if self.knows_folds or self._has_suggested or not (left or platform == "tpu"):
            return
        self._has_suggested = True
        reason = "A TPU keeps memory from one fit to the next." if platform == "tpu" else left
        log.record("use_folds", f"{reason} {RESET}")

    def left_behind(self, model: object) -> LeftBehind | None:
        """Return the memory growth since the second model's fit, or None if it is small.

        The first fit is left out, since it loads libraries.
        """
        if self.knows_folds or self._last_model() is model:
            return None
        self._last_model = weakref.ref(model)
        self._models_seen += 1
        now = {
            "device_memory": device_memory_in_use() or 0,
            "host_memory": psutil.Process().memory_info().rss,
        }
        if self._models_seen <= 2:
            self._at_second_fit = now
        for resource, used in now.items():
            if (growth := used - self._at_second_fit[resource]) >= _GROWTH:
                return LeftBehind(resource, growth, self._models_seen)
        return None


advisor = Advisor()
