"""Which variables make a cluster uneven, and why."""

import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from memguard_callbacks.parameter_servers.layout import BALANCED, Layout, Variable
from memguard_callbacks.sizes import format_size

Reason = Literal["not_partitioned", "too_few_shards", "short_first_axis", "round_robin"]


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
