"""What `explain` answers."""

import os
import shutil
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from memguard_callbacks.diagnosis.advice import ADVICE, HEADLINES
from memguard_callbacks.events import contained
from memguard_callbacks.probes.descriptors import open_files
from memguard_callbacks.probes.gpu import GpuProbe
from memguard_callbacks.probes.host import HostProbe
from memguard_callbacks.probes.shm import shared_memory
from memguard_callbacks.sizes import format_size

NOT_KNOWN = "This is not a known error about memory, disk space, open files or a TPU."


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. It prints as the error's cause and its remedies.

    Attributes:
        resource: "device_memory", "host_memory", "shared_memory", "disk", "open_files" or "tpu";
            None for an error of another kind.
        requested_bytes: What was asked for, where the error says.
        cause: A short name, such as "batch", "model", "data_set" or "fragmentation".
        certain: False where other faults can produce the same words.
        allocation_failed: The exception itself is an allocation refused in this process, so the
            same work in smaller pieces may succeed. Always False for text.
        evidence: The error's figures that point to the cause. Without a resource, what was found
            in its place.
    """

    resource: str | None = None
    requested_bytes: int | None = None
    cause: str | None = None
    certain: bool = True
    allocation_failed: bool = False
    evidence: str = ""
    live: bool = field(default=False, repr=False)
    idle_bytes: int = field(default=0, repr=False)
    path: str | None = field(default=None, repr=False)

    @property
    def remedies(self) -> tuple[str, ...]:
        """Return what to try, best first."""
        return ADVICE[self.cause].remedies if self.cause else ()

    @property
    def headline(self) -> str:
        """Return one sentence that says what ran out, and on how large a request."""
        headline = HEADLINES[str(self.resource)]
        if not self.certain:
            headline = headline.replace("ran out", "probably ran out")
        if self.requested_bytes is not None:
            headline += f" on a request for {format_size(self.requested_bytes)}"
        return f"{headline}."

    @property
    def summary(self) -> str:
        if not (self.resource and self.cause):
            return self.evidence or NOT_KNOWN
        return f"{self.headline} {ADVICE[self.cause].cause} {self.evidence}".rstrip()

    @cached_property
    def figures(self) -> str | None:
        """Return this machine's figures when first asked, for a live exception; else None."""
        if self.live and self.resource:
            with contained("reading the machine's figures"):
                return _present_figures(self.resource, self.path)
        return None

    def to_dict(self) -> dict[str, Any]:
        names = ("resource", "requested_bytes", "cause", "certain", "summary", "figures")
        return {**{name: getattr(self, name) for name in names}, "remedies": list(self.remedies)}

    def __str__(self) -> str:
        lines = [self.summary, *([f"Now: {self.figures}"] if self.figures else [])]
        lines += [f"{number}. {remedy}" for number, remedy in enumerate(self.remedies, 1)]
        return "\n  ".join(lines)


def _present_figures(resource: str, path: str | None) -> str | None:
    """Say in a sentence how much of a resource this machine has now."""
    if resource == "host_memory":
        host = HostProbe().read()
        held = f"this process and its workers hold {format_size(host.used)}"
        free = f"{held}; {_share(host.available, host.limit)} is available"
        if (room := host.figures()["host_available"]) < host.available:
            return f"{free}, but ulimit leaves this process only {format_size(room)}."
        return f"{free}."
    if resource == "device_memory" and (cards := GpuProbe().read()):
        uses = (f"GPU {c.index} has {_share(c.used, c.total)} in use" for c in cards)
        return "; ".join(uses) + "."
    if resource == "shared_memory" and (shm := shared_memory()):
        return f"/dev/shm has {_share(shm.used, shm.limit)} in use."
    if resource == "open_files" and (files := open_files()):
        return f"{files.used} descriptors are open; the limit is {files.limit}."
    if resource == "disk":
        folder = os.path.abspath(path or ".")
        while not os.path.isdir(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        disk = shutil.disk_usage(folder)
        place = repr(folder) if path else "the working folder"
        return f"the filesystem of {place} has {_share(disk.free, disk.total)} free."
    return None


def _share(part: int, whole: int) -> str:
    return f"{format_size(part)} of {format_size(whole)}"
