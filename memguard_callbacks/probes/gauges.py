"""The resources that a sample measures. Gauge "x" has the keys "x_used" and "x_limit"."""

import functools
import re
from dataclasses import dataclass

from memguard_callbacks.probes.host import Figures
from memguard_callbacks.sizes import MIB, format_size

_KINDS = {
    "host": ("host_memory", "Host memory"),
    "device": ("device_memory", "Memory of device {}"),
    "gpu": ("device_memory", "GPU {}, all processes"),
    "shm": ("shared_memory", "/dev/shm"),
    "files": ("open_files", "Open files"),
}
_USED = re.compile(rf"({'|'.join(_KINDS)})(\d*)_used")


@dataclass(frozen=True)
class Gauge:
    kind: str
    index: str = ""

    @property
    def name(self) -> str:
        return self.kind + self.index

    @property
    def resource(self) -> str:
        return _KINDS[self.kind][0]

    @property
    def label(self) -> str:
        return _KINDS[self.kind][1].format(self.index)

    def limit(self, sample: Figures) -> int | None:
        return sample.get(f"{self.name}_limit")

    def room(self, sample: Figures) -> int | None:
        if (available := sample.get(f"{self.name}_available")) is not None:
            return available
        limit = self.limit(sample)
        return None if limit is None else max(limit - sample.get(f"{self.name}_used", 0), 0)

    def least_growth(self, sample: Figures) -> float:
        """Return the smallest growth of this resource that is not noise."""
        usual = 32 if self.kind == "files" else 32 * MIB
        return min(usual, (self.limit(sample) or 8 * usual) / 8)

    def show(self, amount: float) -> str:
        if self.kind != "files":
            return format_size(amount)
        return f"{amount:,.0f}" if amount >= 10 else f"{amount:.2g}"


HOST = Gauge("host")


def gauges_in(figures: Figures) -> list[Gauge]:
    return list(_gauges_among(tuple(figures)))


@functools.lru_cache(maxsize=16)
def _gauges_among(keys: tuple[str, ...]) -> tuple[Gauge, ...]:
    return tuple(Gauge(*match.groups()) for key in keys if (match := _USED.fullmatch(key)))
