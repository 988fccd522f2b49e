"""Showing the loss tracer what a Keras step does with torch's own functions."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from memguard_callbacks.adapters.keras.microbatching.terms import Readings
from memguard_callbacks.patching import Around, Function
from memguard_callbacks.recovery.microbatching.weights import Reading


class TorchTracing(TorchFunctionMode):
    """Traces one microbatch. A function mode acts on this thread alone, and patches nothing."""

    def __init__(self, skips_backward: bool) -> None:
        super().__init__()
        self._skips_backward = skips_backward
        self._arounds: dict[str, Around] = {}
        self._exported: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextmanager
    def intercepting(self, divide: Around, average: Around) -> Iterator[None]:
        self._arounds = {"div": divide, "__truediv__": divide, "mean": average}
        try:
            with self:
                yield
        finally:
            self._arounds = {}  # They lead back here, and a cycle would keep the gradients.

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "backward" and self._skips_backward:
            return None
        if name in self._arounds and not _is_checkpointed():
            return self._arounds[name](func, *args, **kwargs)
        return func(*args, **kwargs)

    def reachable(self) -> bool:
        return True

    def export(self, slot: int, value: torch.Tensor, count: torch.Tensor) -> None:
        self._exported[slot] = value, count

    def readings(self) -> Readings:
        return {slot: Reading(*map(float, pair)) for slot, pair in self._exported.items()}


def _is_checkpointed() -> bool:
    """Return whether the caller is inside `torch.utils.checkpoint`.

    Backward runs such code again without this mode, and must meet the same operations.
    """
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals is vars(torch.utils.checkpoint) for frame, _ in frames)
