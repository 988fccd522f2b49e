"""Following a view back to the part of the tensor that it was taken from.

It is done by address arithmetic, so it holds for any chain of views and needs no rule for each.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from memguard_callbacks.torch_engine.storages import Layout

Box = dict[int, range]
"""A range of indices for some dimensions, or for some labels of a batching rule."""


class Region(NamedTuple):
    """The part of a dense tensor that holds all of a view's elements.

    Attributes:
        boxes: They are to be laid end to end, each packed in the tensor's own order.
        view: The view's layout in the result.
    """

    boxes: list[Box]
    view: Layout


@functools.lru_cache(1 << 12)
def region_of(base: Layout, view: Layout) -> Region:
    """Find the least of `base` that must be computed to give `view`, which shares its storage."""
    dims = [dim for dim in base.order if base.shape[dim] > 1]
    steps = {d: step for d, step in enumerate(view.stride) if step and view.shape[d] > 1}
    offset, stride, packed_size = view.offset, list(view.stride), 1
    inner: Box = {}

    def last_index(first: int, moving: dict[int, int]) -> int:
        return first + sum(step * (view.shape[dim] - 1) for dim, step in moving.items())

    # From the innermost out, crop each dimension that the view doesn't run across the end of.
    while dims:
        size = base.shape[dims[-1]]
        within = {dim: step for dim, step in steps.items() if step < size}
        beyond = {dim: step for dim, step in steps.items() if step >= size}
        last = last_index(offset % size, within)
        if last >= size or any(step % size for step in beyond.values()):
            break
        for dim, step in within.items():
            stride[dim] = step * packed_size
        inner[dims.pop()] = indices = range(offset % size, last + 1)
        steps, offset = {dim: step // size for dim, step in beyond.items()}, offset // size
        packed_size *= len(indices)
    # The view takes the outer dimensions as one, as (batch * tokens, width) does.
    for dim, step in steps.items():
        stride[dim] = step * packed_size
    sizes = {dim: base.shape[dim] for dim in dims}
    outer = _boxes_between(offset, last_index(offset, steps) + 1, sizes)
    return Region([box | inner for box in outer], view._replace(stride=tuple(stride), offset=0))


def _boxes_between(start: int, stop: int, sizes: dict[int, int]) -> Iterator[Box]:
    """Yield the boxes that make up a range of flat indices, in order."""
    if not sizes:
        yield {}
        return
    dim, *others = sizes
    inner = {other: sizes[other] for other in others}
    unit = math.prod(inner.values())
    while start < stop:
        index, skipped = divmod(start, unit)
        if not skipped and (count := (stop - start) // unit):
            yield {dim: range(index, index + count)} | {d: range(n) for d, n in inner.items()}
            start += count * unit
        else:
            end = min(stop, (index + 1) * unit)
            for box in _boxes_between(skipped, end - index * unit, inner):
                yield {dim: range(index, index + 1)} | box
            start = end


def narrowed(layout: Layout, box: Box) -> Layout:
    """Return the part of a layout that a box of its dimensions selects."""
    for dim, indices in box.items():
        layout = layout.narrowed(dim, indices)
    return layout
