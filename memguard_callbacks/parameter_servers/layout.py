"""Where a model's variables are, and where a partitioner would put them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

BALANCED = 1.1
"""The most that the fullest server holds, relative to the mean, in a balanced cluster."""


class Piece(NamedTuple):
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
    shards: tuple[Piece, ...]
    slots: tuple[Piece, ...] = ()
    slots_follow_shards: bool = True

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @cached_property
    def size(self) -> int:
        return sum(piece.size for piece in self.shards)

    @cached_property
    def slot_size(self) -> int:
        return sum(piece.size for piece in self.slots)

    @property
    def is_on_servers(self) -> bool:
        return all(piece.server is not None for piece in self.shards)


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

    def loads(self, pieces: Iterable[Piece] | None = None) -> tuple[int, ...]:
        """Return the bytes on each server, of `pieces` or else of all shards and slots."""
        if pieces is None:
            pieces = (piece for v in self.variables for piece in (*v.shards, *v.slots))
        loads = [0] * self.servers
        for server, size in pieces:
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
