"""Where a step's memory goes: its parts, against the limit of one device or of the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from memguard_callbacks.probes.sampling import HOST, Gauge
from memguard_callbacks.sizes import format_size

WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS = "weights", "gradients", "optimizer", "activations"
OUTPUTS, VARIABLES, GROWTH, WORKERS = "outputs", "variables", "growth", "workers"
FRAGMENTS, OTHERS, REST = "fragments", "other_processes", "rest"
LABELS = {
    WEIGHTS: "weights",
    GRADIENTS: "gradients",
    OPTIMIZER: "optimizer state",
    ACTIVATIONS: "activations",
    OUTPUTS: "gathered predictions",
    VARIABLES: "your variables",
    GROWTH: "other growth since the first step",
    WORKERS: "loader workers",
    FRAGMENTS: "the allocator's fragments",
    OTHERS: "other processes",
    REST: "libraries and the rest",
}
_LEAST_SHARE = 0.01


class Part(NamedTuple):
    """One use of memory.

    Attributes:
        kind: A key of `LABELS`.
        largest: The modules or variables that hold most of it, with their bytes.
        is_floor: The step failed before all of it was allocated, so it may be far larger.
    """

    kind: str
    size: int
    largest: tuple[tuple[str, int], ...] = ()
    is_floor: bool = False

    @property
    def label(self) -> str:
        return LABELS[self.kind]

    @property
    def amount(self) -> str:
        return "over " * self.is_floor + format_size(self.size)

    @property
    def detail(self) -> str:
        large = (pair for pair in self.largest if pair[1] > _LEAST_SHARE * self.size / 10)
        return ", ".join(f"{name} {format_size(size)}" for name, size in large)


@dataclass(frozen=True)
class Breakdown:
    """The parts of one step's memory.

    Attributes:
        step: Which step, such as "the training step that failed".
        device: The accelerator's index, or None for the host.
    """

    step: str
    device: int | None
    limit: int | None
    parts: tuple[Part, ...]

    @property
    def total(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def title(self) -> str:
        total = "over " * any(part.is_floor for part in self.parts) + format_size(self.total)
        limit = f", against a limit of {format_size(self.limit)}" if self.limit else ""
        return f"{gauge_of(self.device).label} in {self.step}: {total}{limit}"

    @property
    def large_parts(self) -> list[Part]:
        """Return the parts that are over 1% of the total, largest first."""
        large = (part for part in self.parts if part.size > _LEAST_SHARE * self.total)
        return sorted(large, key=lambda part: -part.size)

    @property
    def footnote(self) -> str:
        small = [part.label for part in self.parts if part not in self.large_parts]
        return f"Under 1% each: {', '.join(small)}." if small else ""

    def size_of(self, kind: str) -> int:
        return sum(part.size for part in self.parts if part.kind == kind)

    def lines(self) -> Iterator[str]:
        """Yield the title, and an indented table."""
        yield f"{self.title}."
        width = max((len(part.label) for part in self.large_parts), default=0)
        for part in self.large_parts:
            yield f"  {part.label:{width}}  {part.amount:>15}  {part.detail}".rstrip()
        if self.footnote:
            yield f"  {self.footnote}"

    def to_record(self) -> dict[str, Any]:
        parts = {
            part.kind: {"bytes": part.size, "largest": dict(part.largest), "floor": part.is_floor}
            for part in self.parts
        }
        return {"of": self.step, "device": self.device, "limit": self.limit, "parts": parts}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Breakdown | None":
        """Rebuild a breakdown from `to_record`'s output, or return None if that is damaged."""
        try:
            parts = tuple(
                Part(
                    kind,
                    _size(part["bytes"]),
                    tuple((name, _size(size)) for name, size in part["largest"].items()),
                    bool(part["floor"]),
                )
                for kind, part in record["parts"].items()
                if kind in LABELS
            )
            device = None if record["device"] is None else _size(record["device"])
            return cls(str(record["of"]), device, _size(record["limit"] or 0) or None, parts)
        except (LookupError, TypeError, AttributeError, ValueError):
            return None


def gauge_of(device: int | None) -> Gauge:
    return HOST if device is None else Gauge("device", str(device))


def _size(number: object) -> int:
    if type(number) is not int or not 0 <= number < 1 << 64:
        raise ValueError(number)
    return number
