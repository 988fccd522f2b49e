"""The memory limit of the control group this process runs in (v1, v2 or hybrid)."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from memguard_callbacks.probes import kernel_files

# v1 writes "no limit" as a number just under 2**63.
_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class CgroupMemory:
    limit: int
    """The smallest among the group and its ancestors."""
    used: int
    """What of that can't be had, in the group or because its neighbours fill an ancestor."""


@dataclass(frozen=True)
class _Layout:
    limit_file: str
    usage_file: str
    reclaimable: tuple[bytes, ...]
    """What the kernel frees before it kills. v1 doesn't say how much of its slab that is."""


_V1 = _Layout(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    (b"total_active_file ", b"total_inactive_file "),
)
_V2 = _Layout(
    "memory.max",
    "memory.current",
    (b"active_file ", b"inactive_file ", b"slab_reclaimable "),
)


class Cgroup:
    """Finds the process's memory cgroup once; `read` is then cheap."""

    def __init__(self, root: Path = Path("/")) -> None:
        try:
            self._layout, self._folders = _locate(root)
        except (OSError, ValueError):
            self._layout, self._folders = _V2, []

    def read(self) -> CgroupMemory | None:
        """Return the cgroup's limit and use, or None if neither it nor an ancestor has a limit."""
        limits = [(limit, f) for f in self._folders if (limit := self._limit(f)) is not None]
        if not limits:
            return None
        smallest = least_room = min(limits)[0]
        for limit, folder in limits:
            room = limit - self._usage(folder)
            if room < least_room:  # The statistics of a large ancestor are slow to read.
                least_room = min(least_room, room + self._reclaimable(folder))
        return CgroupMemory(smallest, smallest - least_room)

    def _usage(self, folder: str) -> int:
        try:
            return int(kernel_files.read(f"{folder}/{self._layout.usage_file}"))
        except (OSError, ValueError):
            return 0

    def _limit(self, folder: str) -> int | None:
        try:
            limit = int(kernel_files.read(f"{folder}/{self._layout.limit_file}"))
        except (OSError, ValueError):  # v2 writes "max"
            return None
        return limit if 0 < limit < _UNLIMITED else None

    def _reclaimable(self, folder: str) -> int:
        try:
            stat = kernel_files.read(f"{folder}/memory.stat")
            return sum(kernel_files.figure(stat, name, 0) for name in self._layout.reclaimable)
        except (OSError, ValueError):
            return 0


def _locate(root: Path) -> tuple[_Layout, list[str]]:
    groups = {}
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), group))
    is_v1 = "memory" in groups
    for line in (root / "proc/self/mountinfo").read_text().splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        if (kind == "cgroup" and "memory" in options.split(",")) if is_v1 else kind == "cgroup2":
            mounted_group, mount_point = mount.split()[3:5]
            own = PurePosixPath(groups.get("memory" if is_v1 else "", "/"))
            # A container may see only its own group, mounted as the top.
            inside = own.is_relative_to(mounted_group)
            below = own.relative_to(mounted_group) if inside else PurePosixPath()
            top = root / mount_point.lstrip("/")
            return (_V1 if is_v1 else _V2), [str(top / part) for part in (below, *below.parents)]
    return _V2, []
