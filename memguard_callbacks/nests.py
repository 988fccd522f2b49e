"""Walking the containers that batches and outputs are made of.

The frameworks' tree utilities each miss some that people use (dataclasses, `UserDict`), and none
can stop at a list that holds one item for each row.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from memguard_callbacks.aliases import Nest


def is_array(node: object) -> bool:
    return hasattr(node, "dtype") and hasattr(type(node), "shape")


def is_plain_sequence(node: object) -> bool:
    """Return whether `node` is a list or a tuple, but not a named tuple."""
    return isinstance(node, (list, tuple)) and not hasattr(node, "_fields")


def children(node: object) -> dict[Any, Nest] | None:
    """Return a container's items by key, or None for a leaf."""
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, SimpleNamespace):
        return dict(vars(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type) and not is_array(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return None


def rebuilt(node: Nest, items: dict[Any, Nest]) -> Nest:
    """Return a container of the same type as `node` that holds `items`."""
    if isinstance(node, (list, tuple)):
        values = items.values()
        return type(node)(values) if is_plain_sequence(node) else type(node)._make(values)  # type: ignore[union-attr]
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return type(node)(items)  # type: ignore[call-arg]
    twin = copy.copy(node)
    for key, value in items.items():
        if isinstance(twin, MutableMapping):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)  # It may be frozen.
    return twin


def mapped(function: Callable[[Any], Any], node: Nest) -> Nest:
    """Return a copy of the nest with `function` applied to each leaf."""
    items = children(node)
    if items is None:
        return function(node)
    return rebuilt(node, {key: mapped(function, item) for key, item in items.items()})


def leaves(node: Nest, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each leaf's path of keys, and the leaf."""
    items = children(node)
    if items is None:
        yield path, node
    else:
        for key, item in items.items():
            yield from leaves(item, (*path, key))


def rows_in(batch: Nest) -> int | None:
    """Return the length of a batch's first array, or None if it has none."""
    arrays = (leaf for _, leaf in leaves(batch) if is_array(leaf) and len(leaf.shape))
    return next((array.shape[0] for array in arrays), None)
