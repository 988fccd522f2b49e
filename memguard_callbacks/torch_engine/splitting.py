"""Cutting one call into chunks by its batching rule, and following a view back to a chunk.

Views are followed by address arithmetic, which holds for any chain of them and needs no rules.
"""

import functools
import math
from collections.abc import Iterator

from memguard_callbacks.aliases import Nest
from memguard_callbacks.torch_engine.batching_rules import BatchingRule, rule_for
from memguard_callbacks.torch_engine.operators import Arguments
from memguard_callbacks.torch_engine.storages import Layout
from memguard_callbacks.torch_engine.tape import Call, View, map_views, views_of

Box = dict[int, range]
"""A range of indices for some dimensions, or for some labels of a batching rule."""


class Unsplittable(Exception):
    """An operator has to get whole tensors."""


class Splitting:
    """The ways in which a call can be cut. Results are given by their index.

    Args:
        rule: In place of the operator's own.

    Attributes:
        extents: The size of each label that may be cut, in the order in which they are.

    Raises:
        Unsplittable: It has no rule, or no label with more than one index.
    """

    def __init__(self, call: Call, rule: BatchingRule | None = None) -> None:
        if (rule := rule or rule_for(call)) is None:
            raise Unsplittable
        self.call, self.rule, self._given = call, rule, call.given()
        sizes: dict[int, set[int]] = {}
        for name, labels in rule.inputs.items():
            for shape in _shapes(self._given.get(name)):
                for label, dim in labels.items():
                    sizes.setdefault(label, set()).add(shape[dim])
        results = [labels for labels in rule.outputs if labels is not None]
        self.extents = {
            label: max(found)
            for label, found in sizes.items()
            if max(found) > 1 and len(found - {1} if rule.broadcasts else found) == 1
            if rule.combine or all(label in labels for labels in results)
        }
        if not self.extents or any(0 in found for found in sizes.values()):
            raise Unsplittable

    @property
    def whole(self) -> Box:
        return {label: range(extent) for label, extent in self.extents.items()}

    def first(self, count: int) -> Box:
        return dict.fromkeys(self.extents, range(count))

    def cut_outermost_first(self, results: dict[int, Layout]) -> None:
        """Order the labels so that each chunk of the largest tensor lies together in memory."""
        tensors = [(layout, self.rule.output(index) or {}) for index, layout in results.items()]
        for name, labels in self.rule.inputs.items():
            tensors += [(view.layout, labels) for view in views_of(self._given.get(name))]
        order: list[int] = []
        for layout, labels in sorted(tensors, key=lambda pair: -pair[0].nbytes):
            steps = {
                label: layout.stride[dim] for label, dim in labels.items() if layout.shape[dim] > 1
            }
            order += sorted(steps.keys() & self.extents.keys(), key=lambda label: -steps[label])
        self.extents = {label: self.extents[label] for label in (*order, *self.extents)}

    def keep_sums_whole(self, index: int) -> None:
        """Cut no label that a result lacks, since partial sums can't be added off the device."""
        for label in self.reduced(index):
            del self.extents[label]

    def has_first_label(self, index: int) -> bool:
        return next(iter(self.extents), None) in (self.rule.output(index) or {})

    def reduced(self, index: int) -> list[int]:
        """Return the labels over which the chunks of a result are combined."""
        return [label for label in self.extents if label not in (self.rule.output(index) or {})]

    def arguments(self, box: Box) -> Arguments:
        """Return the call's arguments for the chunk that `box` selects."""
        chunk = dict(self._given)
        for name, labels in self.rule.inputs.items():
            dims = {labels[label]: indices for label, indices in box.items() if label in labels}
            if dims and chunk.get(name) is not None:
                chunk[name] = _cut(chunk[name], dims)
        return chunk

    def place(self, index: int, layout: Layout, box: Box) -> Layout:
        """Return the part of a result that a chunk gives, or adds to."""
        labels = self.rule.output(index) or {}
        return layout.narrowed({labels[label]: box[label] for label in box if label in labels})

    def whole_shape(self, index: int, chunk_shape: tuple[int, ...]) -> tuple[int, ...]:
        labels = self.rule.output(index) or {}
        sizes = {dim: self.extents[label] for label, dim in labels.items() if label in self.extents}
        return tuple(sizes.get(dim, size) for dim, size in enumerate(chunk_shape))


def _shapes(argument: Nest) -> list[tuple[int, ...]]:
    if isinstance(argument, int):
        return [(argument,)]
    views = list(views_of(argument))
    return [view.layout.shape for view in views] if views or not argument else [tuple(argument)]


def _cut(argument: Nest, dims: Box) -> Nest:
    """Cut tensors, a shape or a number of rows. Dimensions that broadcast stay as they are."""

    def cut_view(view: View) -> View:
        box = {dim: indices for dim, indices in dims.items() if view.layout.shape[dim] > 1}
        return view._replace(layout=view.layout.narrowed(box))

    if isinstance(argument, int):
        return len(dims[0])
    if any(views_of(argument)):
        return map_views(cut_view, argument)
    return [len(dims[dim]) if dim in dims else size for dim, size in enumerate(argument)]


@functools.lru_cache(1 << 12)
def region_of(base: Layout, view: Layout) -> tuple[list[Box], Layout]:
    """Find the least of `base` that must be computed to give `view`, which shares its storage.

    Returns:
        Boxes to be laid end to end, each packed in the order of `base`, and the view of that.
    """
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
    return [box | inner for box in outer], view._replace(stride=tuple(stride), offset=0)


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
