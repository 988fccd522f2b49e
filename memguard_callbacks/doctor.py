"""What this machine offers a training run. Imports no framework, so starts no accelerator."""

import dataclasses
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil

from memguard_callbacks.escaping import printable
from memguard_callbacks.probes.gpu import GpuProbe
from memguard_callbacks.probes.host import Cgroup, HostProbe
from memguard_callbacks.probes.sampling import open_files, shared_memory
from memguard_callbacks.sizes import GIB, format_size
from memguard_callbacks.tpu.diagnose import diagnose_tpu, installed_versions

_DISTRIBUTIONS = (
    *("memguard-callbacks", "keras", "tensorflow", "tensorflow-cpu", "tensorflow-tpu", "jax"),
    *("jaxlib", "libtpu", "torch", "torch-xla", "lightning", "pytorch-lightning"),
    *("transformers", "accelerate"),
)


class Checkup:
    """This machine's limits and versions: `str` for people, and `figures` in bytes for JSON."""

    def __init__(self) -> None:
        host, group = HostProbe().read().figures(), Cgroup().read()
        shm, files = shared_memory(), open_files()
        self._tpu = diagnose_tpu()
        self.figures: dict[str, Any] = {
            "host_memory": {
                "limit": host["host_limit"],
                "available": host["host_available"],
                "machine": psutil.virtual_memory().total,
                "cgroup_limit": group.limit if group else None,
            },
            "gpus": [dataclasses.asdict(gpu) for gpu in GpuProbe().read()],
            "disks": list(_disks()),
            "shared_memory": shm._asdict() if shm else None,
            "open_files_limit": files.limit if files else None,
            "versions": {"python": platform.python_version(), **installed_versions(_DISTRIBUTIONS)},
            "tpu": dataclasses.asdict(self._tpu),
        }
        self.figures["warnings"] = list(self._warnings())

    def __str__(self) -> str:
        return "\n".join(f"{label:13}{printable(value)}" for label, value in self._rows())

    def _rows(self) -> Iterator[tuple[str, str]]:
        figures, host = self.figures, self.figures["host_memory"]
        memory = _free(host["available"], host["limit"])
        if host["limit"] < host["machine"]:
            source = "the cgroup" if host["limit"] == host["cgroup_limit"] else "ulimit"
            memory += f" (set by {source}; the machine has {format_size(host['machine'])})"
        yield "Host memory", memory
        for gpu in figures["gpus"]:
            yield f"GPU {gpu['index']}", _free(gpu["total"] - gpu["used"], gpu["total"])
        if not figures["gpus"]:
            yield "GPU", "no NVIDIA card is visible"
        for disk in figures["disks"]:
            yield "Disk", f"{_free(disk['free'], disk['total'])} at {disk['path']} ({disk['role']})"
        if shm := figures["shared_memory"]:
            yield "/dev/shm", _free(shm["limit"] - shm["used"], shm["limit"])
        if limit := figures["open_files_limit"]:
            yield "Open files", f"at most {limit:,}"
        yield "Versions", ", ".join(map(" ".join, figures["versions"].items()))
        for number, line in enumerate(str(self._tpu).splitlines()):
            yield "" if number else "TPU", line.removeprefix("TPU: ")
        yield from (("Warning", warning) for warning in figures["warnings"])

    def _warnings(self) -> Iterator[str]:
        shm, files = self.figures["shared_memory"], self.figures["open_files_limit"]
        if shm and shm["limit"] - shm["used"] < GIB:
            yield "/dev/shm is small for loader workers: enlarge it, as with docker's --shm-size."
        if files and files <= 1024:
            yield "Loader workers can use up this few descriptors: raise the limit with ulimit -n."
        for disk in self.figures["disks"]:
            if disk["free"] < GIB:
                yield f"{disk['path']} has little room for checkpoints."


def _disks() -> Iterator[dict[str, Any]]:
    for role, find in (("working folder", os.getcwd), ("temporary folder", tempfile.gettempdir)):
        with suppress(OSError):
            usage = shutil.disk_usage(path := find())
            yield {"role": role, "path": path, "free": usage.free, "total": usage.total}


def _free(free: int, total: int) -> str:
    return f"{format_size(free)} free of {format_size(total)}"
