"""TensorFlow's stock partitioners as arithmetic, and the search for the one that balances."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from memguard_callbacks.parameter_servers.layout import BALANCED, Layout, Variable, imbalance

USUAL_SHARD_BYTES = 256 << 10
# Aiming below the limit leaves room for variables that the report didn't see.
_AIM = 1.05
_WORTH_A_CHANGE = 0.95


@dataclass(frozen=True)
class Partitioner:
    """A class in `tf.distribute.experimental.partitioners`, and its keyword arguments."""

    name: str
    arguments: dict[str, int]

    def shards(self, variable: Variable) -> int:
        if not variable.size:
            return 1
        if self.name == "MinSizePartitioner":
            wanted = math.ceil(variable.size / self.arguments["min_shard_bytes"])
        else:
            row_size = variable.size // variable.rows
            rows_each = max(self.arguments["max_shard_bytes"] // row_size, 1)
            wanted = math.ceil(variable.rows / rows_each)
        return min(wanted, self.arguments["max_shards"], variable.rows)

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        return f"tf.distribute.experimental.partitioners.{self.name}({arguments})"


@dataclass(frozen=True)
class Advice:
    """A partitioner, and the bytes that it would put on each server."""

    partitioner: Partitioner
    server_bytes: tuple[int, ...]

    @property
    def code(self) -> str:
        """Return the Python expression to pass as `variable_partitioner`."""
        return str(self.partitioner)

    @property
    def imbalance(self) -> float:
        return imbalance(self.server_bytes)

    @property
    def balanced(self) -> bool:
        return self.imbalance <= BALANCED


def advise(layout: Layout) -> Advice | None:
    """Return the simplest partitioner that balances, else the best; None if none would help."""
    best: Advice | None = None
    tried = set()
    # No setting can go below the largest row.
    floor = max(map(_row_size, layout.placed), default=0)
    is_hopeless = floor * layout.servers > BALANCED * sum(layout.loads())
    for partitioner in _candidates(layout):
        counts = tuple(map(partitioner.shards, layout.placed))
        if counts in tried:
            continue
        tried.add(counts)
        advice = Advice(partitioner, layout.predict(counts))
        if best is None or _is_clearly_better(advice.server_bytes, best.server_bytes):
            best = advice
        if best.imbalance <= _AIM or (is_hopeless and max(best.server_bytes) <= _AIM * floor):
            break
    return best if best and _is_clearly_better(best.server_bytes, layout.loads()) else None


def _row_size(variable: Variable) -> int:
    slots = variable.slot_size if variable.slots_follow_shards else 0
    return (variable.size + slots) // max(variable.rows, 1)


def _is_clearly_better(loads: tuple[int, ...], than: tuple[int, ...]) -> bool:
    for limit in (_AIM, BALANCED):
        if (imbalance(loads) <= limit) != (imbalance(than) <= limit):
            return imbalance(loads) <= limit
    return max(loads) < _WORTH_A_CHANGE * max(than)


def _candidates(layout: Layout) -> Iterator[Partitioner]:
    """Yield the partitioners to try, large shards first: each shard costs a request a step."""
    servers = layout.servers
    sizes = [USUAL_SHARD_BYTES >> shift for shift in range(0, 17, 2)]
    # Where first axes are short, other counts can make the variables interlock.
    largest = max((variable.size for variable in layout.placed), default=0)
    coarse = [size for shift in range(1, 12) if (size := largest >> shift)]
    for most in (servers, 2 * servers, 4 * servers, *range(min(servers - 1, 8), 0, -1)):
        for size in sizes + coarse:
            yield Partitioner("MinSizePartitioner", {"min_shard_bytes": size, "max_shards": most})
    for size in coarse:
        arguments = {"max_shard_bytes": size, "max_shards": 4 * servers}
        yield Partitioner("MaxSizePartitioner", arguments)
