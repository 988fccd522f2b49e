"""Cutting a nested batch into microbatches, and joining their outputs as one batch's."""

import numbers
from collections.abc import Callable, Hashable, Sequence, Sized

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Nest
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.errors import Obstacle, quoted
from memguard_callbacks.settings import Settings

Path = tuple[Hashable, ...]
"""The keys that lead to a leaf of a nest."""
SUPPLY_THE_SPLIT = "Tell the guard how to cut it with MemGuard(count_rows=..., take_rows=...)."


class FailsOnFewRows(Obstacle):
    """The user's step has raised an error of its own on a few of the batch's rows."""

    def __init__(self, error: Exception) -> None:
        super().__init__(
            f"the step fails on a few of its rows ({quoted(error)}). {SUPPLY_THE_SPLIT}"
        )


class CuttableBatch:
    """A batch that can be cut into microbatches.

    Args:
        data: The batch, as the step would get it.
        arrays: How its framework's arrays are measured and cut.
        settings: They may have the user's `count_rows` and `take_rows`.
        expected_rows: The data loader's batch size and that of its last batch, if known. They only
            settle doubts.

    Raises:
        Obstacle: It is unclear what the rows are.
    """

    replicas = 1
    stride = 1
    """How many rows the step sees for each of `rows`."""

    def __init__(
        self, data: Batch, arrays: Arrays, settings: Settings, expected_rows: Sequence[int] = ()
    ) -> None:
        self.data = data
        self._arrays = arrays
        self._take_rows = settings.take_rows
        if settings.count_rows:
            self.rows = _checked_count(settings.count_rows(data))
        else:
            self.rows = self._find_rows(expected_rows)
            self._check_not_time_major(expected_rows)

    def take(self, rows: Sequence[int]) -> Nest:
        """Return a microbatch of these rows, as a copy that the step may change."""
        if self._take_rows:
            return self._copy(self._take_rows(self.data, list(rows)))
        return self._take(self.data, rows)

    def take_shards(self, rows: Sequence[int]) -> list[Batch]:
        """Return a microbatch's shards: one for each time that the step's code runs on it."""
        return [self.take(rows)]

    def shard_rows(self, rows: Sequence[int]) -> list[int]:
        """Return the number of rows in each shard of a microbatch."""
        return [len(rows) * self.stride]

    def evened(self) -> "CuttableBatch":
        """Return a batch like this one, in which no replica has fewer rows than another."""
        return self

    def spread(self, count: int) -> list[int]:
        """Pick rows from all over the batch, which may be sorted by length or label."""
        return [index * (self.rows - 1) // max(count - 1, 1) for index in range(count)]

    def _take(self, node: Nest, rows: Sequence[int]) -> Nest:
        if nests.is_array(node):
            return self._arrays.take(node, rows) if self._arrays.shape(node) else self._copy(node)
        if self._is_row_list(node, self.rows):
            return type(node)(self._copy(node[row]) for row in rows)
        if (items := nests.children(node)) is None:
            return node
        return nests.rebuilt(node, {key: self._take(item, rows) for key, item in items.items()})

    def _copy(self, node: Nest) -> Nest:
        return nests.mapped(lambda x: self._arrays.copy(x) if nests.is_array(x) else x, node)

    def _find_rows(self, expected: Sequence[int]) -> int:
        fitting = [n for n in sorted(self._lengths(self.data)) if self._fits(self.data, n)]
        if expected and expected[0] in fitting:
            return expected[0]
        # `[inputs, targets]` is a pair. A longer list is rows if nothing else explains it.
        as_structure = [n for n in fitting if not self._is_row_list(self.data, n)]
        if as_structure or (fitting == [2] and nests.is_array(self.data[0])):
            fitting = as_structure
        if len(fitting) > 1:
            fitting = [n for n in fitting if not self._has_loose_list(self.data, n)] or fitting
        if len(fitting) > 1:
            # `([a, b], [c, d])` is two inputs and two targets, not two rows.
            lengths = {shape[0] for shape in self._shapes(self.data) if shape}
            fitting = [n for n in fitting if lengths <= {n}] or fitting
        if len(fitting) != 1:
            raise Obstacle(
                f"it is unclear what the rows of this batch are ({self._describe()}). "
                + SUPPLY_THE_SPLIT
            )
        return fitting[0]

    def _lengths(self, node: Nest) -> set[int]:
        if nests.is_array(node):
            return {size for size in self._arrays.shape(node)[:1] if size}
        found = {len(node)} if self._may_list_rows(node) and node else set()
        return found.union(*map(self._lengths, (nests.children(node) or {}).values()))

    def _fits(self, node: Nest, rows: int) -> bool:
        if nests.is_array(node):
            return self._arrays.shape(node)[:1] in ((), (rows,))
        if self._is_row_list(node, rows):
            return True
        if (items := nests.children(node)) is None:
            return _is_constant(node)
        return all(self._fits(item, rows) for item in items.values())

    def _may_list_rows(self, node: Nest) -> bool:
        return self._arrays.has_row_lists and nests.is_plain_sequence(node)

    def _is_row_list(self, node: Nest, rows: int) -> bool:
        if not self._may_list_rows(node) or len(node) != rows:
            return False
        if len({self._kind(item) for item in node if item is not None}) > 1:
            return False
        # Two arrays of two rows each are a structure. If they were meant as rows, the step fails
        # on a few rows.
        return not all(self._fits(item, rows) and self._has_rows(item, rows) for item in node)

    def _kind(self, item: Nest) -> object:
        if nests.is_array(item):
            return str(item.dtype), len(self._arrays.shape(item))
        return numbers.Number if isinstance(item, numbers.Number) else type(item)

    def _has_rows(self, node: Nest, rows: int) -> bool:
        return rows in self._lengths(node) and not self._has_loose_list(node, rows)

    def _has_loose_list(self, node: Nest, rows: int) -> bool:
        """Return whether a list of labels or strings would go whole to every microbatch."""
        if self._is_row_list(node, rows):
            return False
        if self._may_list_rows(node) and node and not any(map(self._lengths, node)):
            return True
        return any(self._has_loose_list(x, rows) for x in (nests.children(node) or {}).values())

    def _shapes(self, node: Nest) -> list[tuple[int | None, ...]]:
        return [self._arrays.shape(x) for _, x in nests.leaves(node) if nests.is_array(x)]

    def _check_not_time_major(self, expected: Sequence[int]) -> None:
        if not expected or self.rows in expected:
            return
        shapes = self._shapes(self.data)
        if shapes and all(shape[1:2] == (expected[0],) for shape in shapes):
            raise Obstacle(
                f"the loader's batch size, {expected[0]}, is on axis 1 of this batch "
                f"({self._describe()}), as in time-major sequences. {SUPPLY_THE_SPLIT}"
            )

    def _describe(self) -> str:
        names = [
            str(self._arrays.shape(leaf)) if nests.is_array(leaf) else type(leaf).__name__
            for _, leaf in nests.leaves(self.data)
        ]
        return "it holds " + ", ".join(list(dict.fromkeys(names))[:6])


def _is_constant(leaf: object) -> bool:
    """Return whether every microbatch can be given this same object."""
    if isinstance(leaf, (str, bytes, type)):
        return True
    attributes = getattr(leaf, "__dict__", {})
    holds_arrays = any(nests.is_array(x) for _, x in nests.leaves(dict(attributes)))
    return not holds_arrays and not isinstance(leaf, Sized)


def _checked_count(rows: object) -> int:
    if not isinstance(rows, numbers.Integral) or rows < 1:
        raise Obstacle(f"count_rows must return a whole number, 1 or more. Received: {rows!r}")
    return int(rows)


class SpreadBatch(CuttableBatch):
    """One batch, whose arrays the compiler spreads over the replicas. The step sees it whole.

    Its `rows` are those of one replica, so that every microbatch divides among them.
    """

    def __init__(self, data: Batch, arrays: Arrays, settings: Settings, replicas: int) -> None:
        super().__init__(data, arrays, settings)
        # The user's own `count_rows` may count another axis than the one that is spread.
        self.replicas = self.stride = replicas if self.rows % replicas == 0 else 1
        self.rows //= self.stride

    def take(self, rows: Sequence[int]) -> Batch:
        step = self.stride
        if isinstance(rows, range):
            return super().take(range(rows.start * step, rows.stop * step))
        return super().take([row * step + offset for row in rows for offset in range(step)])


class ShardedBatch(CuttableBatch):
    """A shard for each replica, which runs the step on it alone. The last ones may be short.

    Its `rows` are those of the longest shard.
    """

    def __init__(self, shards: list[Batch], arrays: Arrays, settings: Settings) -> None:
        self.data = shards
        self.replicas = len(shards)
        self._arrays, self._settings = arrays, settings
        self._batches = [
            None if self._is_empty(shard) else CuttableBatch(shard, arrays, settings)
            for shard in shards
        ]
        self._lengths_of_shards = [batch.rows if batch else 0 for batch in self._batches]
        self.rows = max(self._lengths_of_shards)

    def take(self, rows: Sequence[int]) -> list[Batch]:
        return [
            batch.take(self._own(rows, batch.rows)) if batch else self._copy(shard)
            for batch, shard in zip(self._batches, self.data, strict=True)
        ]

    def take_shards(self, rows: Sequence[int]) -> list[Batch]:
        return self.take(rows)

    def shard_rows(self, rows: Sequence[int]) -> list[int]:
        return [len(self._own(rows, length)) for length in self._lengths_of_shards]

    def evened(self) -> CuttableBatch:
        longest = self.data[self._lengths_of_shards.index(self.rows)]
        pairs = zip(self.data, self._lengths_of_shards, strict=True)
        shards = [shard if length == self.rows else longest for shard, length in pairs]
        return ShardedBatch(shards, self._arrays, self._settings)

    def _own(self, rows: Sequence[int], length: int) -> Sequence[int]:
        """Map rows of the longest shard to a shorter one's, so that few microbatches are empty."""

        def first_from(row: int) -> int:
            return -(-row * length // self.rows)

        if isinstance(rows, range):
            return range(first_from(rows.start), first_from(rows.stop))
        return [own for row in rows for own in range(first_from(row), first_from(row + 1))]

    def _is_empty(self, shard: Batch) -> bool:
        shapes = self._shapes(shard)
        return any(shapes) and all(0 in shape for shape in shapes if shape)


class CannotJoin(Obstacle):
    """The outputs of microbatches can't be put together as one batch's."""

    def __init__(self, reason: str = "the rows of the predictions are not on axis 0") -> None:
        super().__init__(f"{reason}. Pass MemGuard(join_outputs=...).")
        self.reason = reason


def join(
    outputs: list[Nest],
    rows: list[int],
    arrays: Arrays,
    join_scalars: Callable[[Path, list[Nest]], Nest],
    path: Path = (),
) -> Nest:
    """Join the outputs of microbatches, concatenating arrays and per-row lists in order.

    Args:
        outputs: One for each microbatch.
        rows: How many each microbatch had.
        arrays: How the framework's arrays are joined.
        join_scalars: Settles any other leaf, given its path and its value in each output.
        path: Where `outputs` lie in the whole output.
    """
    first = outputs[0]
    if any(type(output) is not type(first) for output in outputs):
        return join_scalars(path, outputs)
    if nests.is_array(first) and arrays.shape(first):
        try:
            return arrays.join(outputs)
        except Exception as error:
            if len({arrays.shape(output)[1:] for output in outputs}) > 1:
                raise CannotJoin("the microbatches' outputs differ in shape") from error
            raise
    if nests.is_plain_sequence(first) and _lists_rows(outputs, rows, arrays):
        return type(first)(item for output in outputs for item in output)
    items = [nests.children(output) for output in outputs]
    if items[0] is None:
        return join_scalars(path, outputs)
    if any(other is None or other.keys() != items[0].keys() for other in items):
        raise CannotJoin("the microbatches' outputs differ in structure")
    joined = {
        key: join([item[key] for item in items if item], rows, arrays, join_scalars, (*path, key))
        for key in items[0]
    }
    return nests.rebuilt(first, joined)


def the_constant(values: list[Nest]) -> Nest:
    """Return the one value that every microbatch has returned, or raise `CannotJoin`."""
    first = values[0]
    if all(value is first for value in values):
        return first
    if _is_constant(first) and not nests.is_array(first) and all(v == first for v in values):
        return first
    raise CannotJoin(
        f"the guard can't join the microbatches' outputs of type {type(first).__name__}"
    )


def _lists_rows(outputs: list[Nest], rows: list[int], arrays: Arrays) -> bool:
    if not arrays.has_row_lists:
        return False
    if len({len(output) for output in outputs}) > 1:
        return True
    if [len(output) for output in outputs] != rows:
        return False
    # As many items as rows, yet `(logits, labels)` for two rows is still a pair.
    return not all(
        any(nests.is_array(x) and arrays.shape(x)[:1] == (count,) for _, x in nests.leaves(output))
        for output, count in zip(outputs, rows, strict=True)
    )
