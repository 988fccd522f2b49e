"""A snapshot of the plain Python state that a step keeps on its module."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from memguard_callbacks.torch_engine.arrays import is_small
from memguard_callbacks.torch_engine.graphs import free_graph

Entries = dict[Any, Any]
"""An object's attributes, a dictionary, or a list by index."""

MOST_ITEMS, _MOST_IN_AN_ARRAY = 256, 1 << 14
_PLAIN = (int, float, str, type(None))


class Attributes:
    """The numbers, small arrays and containers in a dictionary, a few levels deep.

    It holds no large tensor, as a step may count on freeing what it replaces.
    """

    def __init__(
        self, entries: Entries, skipped: frozenset[str] = frozenset(), depth: int = 2
    ) -> None:
        self._skipped = skipped
        self.tensors: list[torch.Tensor] = []
        self._keys = set(entries)
        self._values: dict[Any, Any] = {}
        self._identities: dict[Any, int] = {}
        self._marks: dict[Any, Any] = {}
        for key in self._keys - skipped:
            value = entries[key]
            if isinstance(value, _PLAIN):
                self._values[key] = value
            else:
                self._identities[key] = id(value)
                self._note(key, value, depth)

    def _note(self, key: Hashable, value: object, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            if is_small(value):
                self._values[key] = value
                self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self._values[key] = value
            if value.size <= _MOST_IN_AN_ARRAY and value.flags.writeable:
                self._marks[key] = value.copy()
        elif isinstance(value, (set, deque)) and len(value) <= MOST_ITEMS:
            self._marks[key] = value.copy()
        elif isinstance(value, list) and not _is_table(value, depth):
            self._marks[key] = len(value)  # Steps append to these, and they grow long.
            if not (value and torch.is_tensor(value[-1]) and not is_small(value[-1])):
                self._values[key] = value
        elif depth and (entries := _entries(value)) is not None:
            inner = self._marks[key] = Attributes(entries, depth=depth - 1)
            self.tensors += inner.tensors
            if isinstance(value, list):
                self._values[key] = value

    def restore(self, entries: Entries) -> None:
        for key in entries.keys() - self._skipped:
            value = entries[key]
            if torch.is_tensor(value) and id(value) != self._identities.get(key):
                free_graph(value)  # It would hold the activations of the attempt.
            if key not in self._keys:
                del entries[key]
        entries.update(self._values)
        for value, mark in self._marked(entries):
            if isinstance(mark, int):
                del value[mark:]
            elif isinstance(value, list):
                mark.restore(items := dict(enumerate(value)))
                value[:] = [items[index] for index in sorted(items)]
            elif isinstance(mark, Attributes):
                mark.restore(value if isinstance(value, dict) else value.__dict__)
            elif isinstance(mark, np.ndarray):
                value[...] = mark
            else:
                value.clear()
                (value.extend if isinstance(value, deque) else value.update)(mark)

    def _marked(self, entries: Entries) -> Iterator[tuple[Any, Any]]:
        for key, mark in self._marks.items():
            if id(entries.get(key)) == self._identities[key]:
                yield entries[key], mark


def _is_table(items: list[object], depth: int) -> bool:
    """Return whether a list is a short one of counts or of lists, whose items a step changes."""
    return depth > 0 and 0 < len(items) <= MOST_ITEMS and isinstance(items[0], (int, float, list))


def _entries(value: object) -> Entries | None:
    if isinstance(value, list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value if len(value) <= MOST_ITEMS else None
    is_meter = hasattr(value, "update") and not isinstance(value, torch.nn.Module)
    return vars(value) if is_meter and hasattr(value, "__dict__") else None
