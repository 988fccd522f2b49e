"""Where a model's variables are, which make the servers uneven, and which partitioner balances."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from memguard_callbacks.sizes import format_size

BALANCED = 1.1
"""The most that the fullest server holds, relative to the mean, in a balanced cluster."""

Reason = Literal["not_partitioned", "too_few_shards", "short_first_axis", "round_robin"]

USUAL_SHARD_BYTES = 256 << 10
# Aiming below the limit leaves room for variables that the report didn't see.
_AIM = 1.05
_WORTH_A_CHANGE = 0.95


class Placement(NamedTuple):
    """Where a shard or an optimizer's slot is, and its bytes."""

    server: int | None
    """None is a device that is no parameter server, such as the chief."""
    size: int


@dataclass(frozen=True)
class Variable:
    """A whole variable, however many shards it has.

    Attributes:
        shards: In order along the first axis.
        slots: The optimizer's state for it, made or still to be made.
        slots_follow_shards: False where the slots of a sharded variable land on the chief.
    """

    name: str
    shape: tuple[int, ...]
    shards: tuple[Placement, ...]
    slots: tuple[Placement, ...] = ()
    slots_follow_shards: bool = True

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @cached_property
    def size(self) -> int:
        return sum(placement.size for placement in self.shards)

    @cached_property
    def slot_size(self) -> int:
        return sum(placement.size for placement in self.slots)

    @property
    def is_on_servers(self) -> bool:
        return all(placement.server is not None for placement in self.shards)


@dataclass(frozen=True)
class Layout:
    """A model on a cluster.

    Attributes:
        variables: In the order they were made.
        partitioner: The name of the one in use, if any.
        most_shards: The most shards that it gives a variable, where that is known.
        notes: What the figures assume or leave out.
    """

    servers: int
    variables: tuple[Variable, ...]
    partitioner: str | None = None
    most_shards: int | None = None
    notes: tuple[str, ...] = ()

    def loads(self, placements: Iterable[Placement] | None = None) -> tuple[int, ...]:
        """Return the bytes on each server, of `placements` or else of all shards and slots."""
        if placements is None:
            placements = (placement for v in self.variables for placement in (*v.shards, *v.slots))
        loads = [0] * self.servers
        for server, size in placements:
            if server is not None:
                loads[server] += size
        return tuple(loads)

    @cached_property
    def placed(self) -> tuple[Variable, ...]:
        return tuple(variable for variable in self.variables if variable.is_on_servers)

    def predict(self, shard_counts: Iterable[int]) -> tuple[int, ...]:
        """Predict the bytes on each server if the `placed` variables had these shard counts.

        Shards go to the servers in turn. Variables out of sight, such as a model's step counters,
        take turns too: the gaps in the present placement show how many.
        """
        loads = [0] * self.servers
        turn = turn_at_present = 0
        for variable, count in zip(self.placed, shard_counts, strict=True):
            turn += (variable.shards[0].server or 0) - turn_at_present
            turn_at_present = (variable.shards[-1].server or 0) + 1
            size = variable.size
            if count == 1 or variable.slots_follow_shards:
                size += variable.slot_size
            rows_each, longer = divmod(variable.rows, count)
            for shard in range(count):
                rows = rows_each + (shard < longer)
                loads[(turn + shard) % self.servers] += size * rows // max(variable.rows, 1)
            turn += count
        return tuple(loads)

    def has_short_axis(self, variable: Variable) -> bool:
        """Return whether a variable has too few rows to share evenly among the servers."""
        most_rows = math.ceil(variable.rows / self.servers)
        return most_rows * self.servers > BALANCED * variable.rows


def imbalance(loads: tuple[int, ...]) -> float:
    """Return the ratio of the fullest server's bytes to the mean."""
    return max(loads) * len(loads) / sum(loads) if any(loads) else 1.0


@dataclass(frozen=True)
class Cause:
    """A variable that weighs on some servers more than on others.

    Attributes:
        bytes: What it and its slots take on all servers.
        servers: The crowded servers that hold more than their share of it.
        reasons: The main one first.
        explanation: The reasons in words.
    """

    name: str
    shape: tuple[int, ...]
    shards: int
    bytes: int
    servers: tuple[int, ...]
    reasons: tuple[Reason, ...]
    explanation: str

    def __str__(self) -> str:
        where = f"server{'s' * (len(self.servers) > 1)} {', '.join(map(str, self.servers))}"
        size = format_size(self.bytes)
        return f"{self.name} {self.shape}, {size}, weighs on {where}: {self.explanation}"


def find_causes(layout: Layout) -> tuple[Cause, ...]:
    """Return the variables that unbalance the servers, each with its reasons, worst first."""
    loads = layout.loads()
    mean = sum(loads) / layout.servers
    spreads = [layout.loads((*v.shards, *v.slots)) for v in layout.placed]
    # One huge server lifts the mean above others that are also far fuller than most.
    crowded = BALANCED * min(mean, statistics.median_low(loads))
    blamed: dict[int, list[int]] = {}
    for server in (server for server, load in enumerate(loads) if load > crowded):
        surpluses = [spread[server] - sum(spread) / layout.servers for spread in spreads]
        unexplained = loads[server] - BALANCED * mean
        for index in sorted(range(len(spreads)), key=lambda index: -surpluses[index]):
            if unexplained <= 0 and surpluses[index] < (BALANCED - 1) * mean:
                break
            blamed.setdefault(index, []).append(server)
            unexplained -= surpluses[index]
    blamed_on = Counter(server for servers in blamed.values() for server in servers)

    causes = []
    for index in sorted(blamed, key=lambda i: sum(spreads[i]) / layout.servers - max(spreads[i])):
        variable, servers = layout.placed[index], tuple(blamed[index])
        reasons = _reasons_of_its_own(layout, variable)
        would_fit = max(spreads[index]) <= BALANCED * mean
        if would_fit and any(blamed_on[server] > 1 for server in servers):
            stacked = "round-robin placement, which ignores size, put other large variables there"
            reasons = {"round_robin": stacked, **reasons}
        elif not reasons:
            reasons["round_robin"] = (
                f"round-robin placement deals its {len(variable.shards)} shards unevenly to"
                f" {layout.servers} servers"
            )
        causes.append(
            Cause(
                variable.name,
                variable.shape,
                len(variable.shards),
                sum(spreads[index]),
                servers,
                tuple(reasons),
                "; ".join(reasons.values()),
            )
        )
    return tuple(causes)


def _reasons_of_its_own(layout: Layout, variable: Variable) -> dict[Reason, str]:
    reasons: dict[Reason, str] = {}
    shards, rows = len(variable.shards), variable.rows
    if layout.has_short_axis(variable):
        reasons["short_first_axis"] = (
            f"a short first axis: only that axis is split, and its length of {rows} can't be"
            f" shared evenly by {layout.servers} servers"
        )
    if shards >= min(rows, layout.servers):
        return reasons
    if shards == layout.most_shards:
        default = ", and one is its default" if shards == 1 else ""
        reasons["too_few_shards"] = (
            f"too few shards allowed: {layout.partitioner} gives at most {shards} for"
            f" {layout.servers} servers{default}"
        )
    elif shards > 1:
        reasons["too_few_shards"] = f"too few shards: {shards} for {layout.servers} servers"
    elif layout.partitioner:
        reasons["not_partitioned"] = f"not partitioned: {layout.partitioner} leaves it whole"
    else:
        reasons["not_partitioned"] = "not partitioned: the strategy has no variable_partitioner"
    return reasons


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
