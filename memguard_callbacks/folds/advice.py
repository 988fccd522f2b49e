"""Things said once in a process, since a plain fold loop often makes a new guard for each fit."""

import weakref
from typing import Any

import psutil

from memguard_callbacks.accelerators.memory import device_memory_in_use
from memguard_callbacks.events import EventLog
from memguard_callbacks.probes.gpu import GpuProbe
from memguard_callbacks.probes.tpu import attached_chips
from memguard_callbacks.sizes import MIB, format_size

_GROWTH = 16 * MIB
_USE_FOLDS = "In a fold loop, write `for fold in guard.folds(...)` to free it between folds."


class Advisor:
    def __init__(self) -> None:
        self.knows_folds = False
        self._warned_of_cpu = False
        self._last_model: Any = lambda: None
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

    def suggest_folds(self, log: EventLog, platform: str | None, model: Any) -> None:
        if self.knows_folds:
            return
        if platform == "tpu":
            reason: str | None = "A TPU keeps memory from one fit to the next."
        else:
            reason = self._growth_since_second_fit(model)
        if reason:
            self.knows_folds = True
            log.record("use_folds", f"{reason} {_USE_FOLDS}")

    def _growth_since_second_fit(self, model: Any) -> str | None:
        """The first fit always grows, as it loads libraries. Fitting a model again is no fold."""
        if self._last_model() is model:
            return None
        self._last_model = weakref.ref(model)
        self._models_seen += 1
        now = {"Device": device_memory_in_use() or 0, "Host": psutil.Process().memory_info().rss}
        if self._models_seen <= 2:
            self._at_second_fit = now
        for memory, used in now.items():
            if (growth := used - self._at_second_fit[memory]) >= _GROWTH:
                return (
                    f"{memory} memory has grown by {format_size(growth)} from the second model's "
                    f"fit to that of model {self._models_seen}."
                )
        return None


advisor = Advisor()
