"""The calls that were under way when an error was raised."""

import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

_TRAINERS = (
    "keras",
    "tf_keras",
    "transformers",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
)
FRAMEWORKS = (*_TRAINERS, "tensorflow", "orbax", "torch", "safetensors")


class Call(NamedTuple):
    """A frame of a traceback."""

    frame: FrameType

    @property
    def name(self) -> str:
        return self.frame.f_code.co_name

    @property
    def module(self) -> str:
        return str(self.frame.f_globals.get("__name__"))

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_ours(self) -> bool:
        return self.package == "memguard_callbacks"

    @property
    def is_a_trainers(self) -> bool:
        return self.package in _TRAINERS

    @property
    def is_a_frameworks(self) -> bool:
        return self.package in FRAMEWORKS

    @property
    def owner(self) -> Any:
        """Return the frame's `self`, or None if it is not a method's."""
        return self.local("self") if self.frame.f_code.co_varnames[:1] == ("self",) else None

    def local(self, name: str) -> Any:
        return self.frame.f_locals.get(name)

    def __str__(self) -> str:
        owner = self.owner
        return self.name if owner is None else f"{type(owner).__name__}.{self.name}"


def calls_of(error: BaseException) -> list[Call]:
    """List the calls between where an error was caught and where it was raised."""
    frames: dict[FrameType, None] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        # Keras hides its own frames from a traceback, but those that it shows still lead to them.
        hidden: list[FrameType] = []
        for caller in callers(frame.f_back):
            if caller in frames:
                frames.update(dict.fromkeys(reversed(hidden)))
                break
            hidden.append(caller)
        frames[frame] = None
    return list(map(Call, frames))


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, the one that called it, and so on."""
    while frame is not None:
        yield frame
        frame = frame.f_back
