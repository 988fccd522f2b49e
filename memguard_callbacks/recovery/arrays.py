"""The arrays of a batch, in any framework, and how much memory they stand for."""

import math
from collections.abc import Sequence, Sized

import numpy as np

from memguard_callbacks import nests
from memguard_callbacks.aliases import Array, Batch

_SKETCH_SIZE = 512


class Arrays:
    """Measures, cuts and joins a framework's arrays. This base serves those like NumPy's."""

    # Keras never passes a list with one item for each row.
    has_row_lists = False

    def shape(self, array: Array) -> tuple[int | None, ...]:
        return tuple(array.shape)

    def numel(self, array: Array) -> int:
        return math.prod(size or 0 for size in self.shape(array))

    def take(self, array: Array, rows: Sequence[int]) -> Array:
        """Return the rows with these numbers."""
        if isinstance(rows, range):
            return array[rows.start : rows.stop]
        return array[np.asarray(rows)]

    def join(self, arrays: list[Array]) -> Array:
        """Concatenate arrays along their rows."""
        return np.concatenate(arrays)

    def copy(self, array: Array) -> Array:
        """Return an equal array that a step may change in place."""
        return array

    def shards(self, batch: Batch) -> list[Batch]:
        """Return the batch of each replica, where each runs the step on its own."""
        return [batch]

    def batch_numel(self, batch: Batch) -> int:
        """Return the number of elements in a nested batch."""
        if (items := nests.children(batch)) is not None:
            return sum(map(self.batch_numel, items.values()))
        if nests.is_array(batch):
            return self.numel(batch)
        # A batch of graphs is as large as its nodes and edges, and not as its count of graphs.
        leaves = nests.leaves(dict(getattr(batch, "__dict__", {})))
        held = sum(self.numel(x) for _, x in leaves if nests.is_array(x))
        return held or (len(batch) if isinstance(batch, Sized) else 1)


def numel_of(batch: Batch, arrays: Arrays) -> int:
    """Return the elements on a batch's fullest replica, as a measure of the memory it needs."""
    return max(1, *map(arrays.batch_numel, arrays.shards(batch)))


def sketch_stride(elements: int) -> int:
    """Return the n for which every n-th element of an array is a sample of a few hundred."""
    return elements // _SKETCH_SIZE | 1  # Odd, or it would walk down a single column.
