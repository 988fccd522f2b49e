"""Undoing what a step does to its module's own attributes, such as lists of outputs."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from memguard_callbacks.torch_support.graphs import free_graph
from memguard_callbacks.torch_support.snapshot import is_small

MOST_ITEMS = 256
_INTERNALS = {*vars(torch.nn.Module()), "_hparams", "_hparams_initial"}
_PLAIN = (int, float, str, type(None))


def own_attributes(module: Any) -> list[tuple[str, Any]]:
    return [item for item in vars(module).items() if item[0] not in _INTERNALS]


class Attributes:
    """A dictionary's numbers, small tensors and the lengths of its lists.

    It holds nothing large, as a step may count on freeing what it replaces.
    """

    def __init__(self, entries: dict[Any, Any], depth: int = 2) -> None:
        self.tensors: dict[Any, Any] = {}
        self._keys = set(entries)
        self._values: dict[Any, Any] = {}
        self._identities: dict[Any, int] = {}
        self._marks: dict[Any, Any] = {}
        for key in self._keys - _INTERNALS:
            value = entries[key]
            if isinstance(value, _PLAIN):
                self._values[key] = value
                continue
            self._identities[key] = id(value)
            if isinstance(value, list):
                self._marks[key] = len(value)
            elif isinstance(value, torch.Tensor) and is_small(value):
                self._values[key] = self.tensors[key] = value
            elif isinstance(value, (set, deque)) and len(value) <= MOST_ITEMS:
                self._marks[key] = value.copy()
            elif isinstance(value, dict) and depth and len(value) <= MOST_ITEMS:
                inner = self._marks[key] = Attributes(value, depth - 1)
                self.tensors.update({(key, k): tensor for k, tensor in inner.tensors.items()})

    def restore(self, entries: dict[Any, Any]) -> None:
        for key in entries.keys() - _INTERNALS:
            value = entries[key]
            if torch.is_tensor(value) and id(value) != self._identities.get(key):
                free_graph(value)  # It would hold the activations of the attempt.
            if key not in self._keys:
                del entries[key]
        entries.update(self._values)
        for _, value, mark in self._marked(entries):
            if isinstance(value, list):
                del value[mark:]
            elif isinstance(value, dict):
                mark.restore(value)
            else:
                value.clear()
                (value.extend if isinstance(value, deque) else value.update)(mark)

    def advanced(self, entries: dict[Any, Any]) -> set[Any]:
        """The keys of the lists that have grown and the counters that have changed."""
        keys = {
            key
            for key, value in self._values.items()
            if type(value) in (int, float) and entries.get(key) is not value
        }
        for key, value, mark in self._marked(entries):
            if len(value) != mark if isinstance(value, list) else _has_advanced(value, mark):
                keys.add(key)
        return keys

    def _marked(self, entries: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
        for key, mark in self._marks.items():
            if id(entries.get(key)) == self._identities[key]:
                yield key, entries[key], mark


def _has_advanced(value: Any, mark: Any) -> bool:
    return bool(mark.advanced(value)) if isinstance(value, dict) else len(value) != len(mark)
