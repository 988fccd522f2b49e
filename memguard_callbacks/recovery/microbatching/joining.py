"""Putting the outputs of microbatches together as the output of one batch."""

from collections.abc import Callable
from typing import Any

from memguard_callbacks import nests
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.microbatching.batches import is_constant

Path = tuple[Any, ...]


class CannotJoin(Exception):
    """The outputs of microbatches can't be put together as one batch's."""


def join(
    outputs: list[Any],
    rows: list[int],
    arrays: Arrays,
    join_scalars: Callable[[Path, list[Any]], Any],
    path: Path = (),
) -> Any:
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


def the_constant(values: list[Any]) -> Any:
    """Return the one value that every microbatch has returned, or raise `CannotJoin`."""
    first = values[0]
    if all(value is first for value in values):
        return first
    if is_constant(first) and not nests.is_array(first) and all(v == first for v in values):
        return first
    raise CannotJoin(
        f"the guard can't join the microbatches' outputs of type {type(first).__name__}"
    )


def _lists_rows(outputs: list[Any], rows: list[int], arrays: Arrays) -> bool:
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
