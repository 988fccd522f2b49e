"""Keep Keras, PyTorch Lightning and Hugging Face runs alive when memory runs out."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memguard_callbacks.diagnosis import explain
    from memguard_callbacks.events import Event
    from memguard_callbacks.guard import MemGuard
    from memguard_callbacks.parameter_servers import parameter_server_report
    from memguard_callbacks.storage.guarded_save import guarded_save
    from memguard_callbacks.tpu import TpuError
    from memguard_callbacks.tpu.connect import connect_tpu

__version__ = "0.4.0"
__all__ = [
    "Event",
    "MemGuard",
    "TpuError",
    "connect_tpu",
    "explain",
    "guarded_save",
    "parameter_server_report",
]

# Each name loads with its first use, to keep the import quick.
_HOMES = {
    "Event": "events",
    "MemGuard": "guard",
    "TpuError": "tpu",
    "connect_tpu": "tpu.connect",
    "explain": "diagnosis",
    "guarded_save": "storage.guarded_save",
    "parameter_server_report": "parameter_servers",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A checker that saw this would accept any name.

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
