"""Where and how thoroughly a case is measured."""

import time
from dataclasses import dataclass

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


@dataclass(frozen=True)
class Setting:
    stack: str
    device: str = "cpu"
    clock: str = "wall"
    quick: bool = False
    rounds: int | None = None
    only: tuple[str, ...] = ()
    """The architectures to measure, if not all."""

    @property
    def backend(self):
        return "torch" if self.stack in ("lightning", "loop") else self.stack

    def size(self, full, quick):
        return quick if self.quick else full

    def round_count(self, usual):
        return self.rounds or self.size(usual, 1)
