"""TPU chips and the processes that hold them, from sysfs and proc. Nothing is opened."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")

_GOOGLE = "0x1ae0"  # Also the vendor of Google Cloud's network and disk controllers.
_GENERATIONS = {
    "0x0027": "v2/v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}
_CHIP_FILE = re.compile(r"/dev/(?:accel\d+|vfio/(?P<group>\d+))")


@dataclass(frozen=True)
class ChipHolder:
    pid: int
    command: str
    """The program and its script. Other arguments may be secrets."""


def attached_chips() -> list[str]:
    """Return the generation of each attached TPU chip, such as "v5e"."""
    return [generation for _, generation in _chips()]


def chip_holders() -> list[ChipHolder]:
    """List the other processes that have a TPU chip open, as far as this user may see them."""
    groups = {_link(folder / "iommu_group").rpartition("/")[2] for folder, _ in _chips()}
    if not groups:
        return []

    def is_chip(path: str) -> bool:
        match = _CHIP_FILE.fullmatch(path)
        # Other passed-through devices have files under /dev/vfio too.
        return match is not None and (match["group"] in (None, *groups) or "" in groups)

    def chips_open_in(process: Path) -> set[str]:
        return set(filter(is_chip, map(_link, _entries(process / "fd"))))

    # Forked workers inherit this process's own.
    ours = chips_open_in(ROOT / f"proc/{os.getpid()}")
    return [
        ChipHolder(int(process.name), _command(process))
        for process in _entries(ROOT / "proc")
        if process.name.isdecimal() and chips_open_in(process) - ours
    ]


def _chips() -> Iterator[tuple[Path, str]]:
    for folder in _entries(ROOT / "sys/bus/pci/devices"):
        if _text(folder / "vendor") == _GOOGLE and _text(folder / "device") in _GENERATIONS:
            yield folder, _GENERATIONS[_text(folder / "device")]


def _command(process: Path) -> str:
    program, *arguments = _text(process / "cmdline").split("\0")
    script = arguments[:2] if arguments[:1] == ["-m"] else arguments[:1]
    return " ".join([os.path.basename(program), *script]).strip() or "unknown"


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _link(file: Path) -> str:
    try:
        return os.readlink(file)
    except OSError:
        return ""
