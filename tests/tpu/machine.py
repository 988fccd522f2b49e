"""A made-up sysfs and proc tree."""

from pathlib import Path

from memguard_callbacks.probes import tpu


class Machine:
    """Takes the place of the real one. Outside a child process, use the `machine` fixture."""

    def __init__(self, folder):
        self.root = tpu.ROOT = Path(folder).resolve() / "machine"
        self._devices = 0
        self.attach("0x1ae0", "0x0042")  # Google Cloud's network controller

    def attach(self, vendor, device):
        folder = self.root / f"sys/bus/pci/devices/0000:00:{self._devices:02}.0"
        folder.mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "device").write_text(f"{device}\n")
        (folder / "iommu_group").symlink_to(f"../../kernel/iommu_groups/{self._devices}")
        self._devices += 1

    def attach_chips(self, count):
        """The first is /dev/vfio/1."""
        for _ in range(count):
            self.attach("0x1ae0", "0x0063")

    def run(self, pid, command, *open_files):
        folder = self.root / f"proc/{pid}"
        (folder / "fd").mkdir(parents=True)
        (folder / "cmdline").write_text(command.replace(" ", "\0") + "\0")
        for number, file in enumerate(open_files):
            (folder / f"fd/{number}").symlink_to(file)
