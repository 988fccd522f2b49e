"""Keep Keras and PyTorch Lightning runs alive when memory runs out."""

from memguard_callbacks.diagnosis import explain
from memguard_callbacks.events import Event
from memguard_callbacks.guard import MemGuard
from memguard_callbacks.storage.helper import guarded_save
from memguard_callbacks.tpu.connect import connect_tpu
from memguard_callbacks.tpu.errors import TpuError

__version__ = "0.1.0"
__all__ = ["Event", "MemGuard", "TpuError", "connect_tpu", "explain", "guarded_save"]
