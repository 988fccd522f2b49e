"""Noting and restoring all that a torch step changes, other than gradients."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from memguard_callbacks import nests
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.recovery.errors import Refusal, unsupported
from memguard_callbacks.torch_engine.graphs import free_graph
from memguard_callbacks.torch_engine.undo.snapshot import TensorSnapshot, is_small

if TYPE_CHECKING:
    from torchmetrics import Metric

MOST_ITEMS = 256
_MOST_ELEMENTS = 1 << 14
# What torch keeps on every module, and no step changes. Skipping it saves time.
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_PLAIN = (int, float, str, type(None))

Entries = dict[Any, Any]
"""An object's attributes, a dictionary, or a list by index."""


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
            if value.size <= _MOST_ELEMENTS and value.flags.writeable:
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


def is_metric(module: torch.nn.Module) -> bool:
    torchmetrics = loaded("torchmetrics")
    return torchmetrics is not None and isinstance(module, torchmetrics.Metric)


class Inventory:
    """The parts of a module that hold state. Walking a model is too slow for every step."""

    def __init__(self, module: torch.nn.Module, internals: frozenset[str]) -> None:
        self.module = module
        self.internals = internals
        named = dict(module.named_modules())
        for name, value in vars(module).items():  # Metrics in a plain list or dict.
            is_container = name not in internals and isinstance(value, (list, tuple, dict))
            if is_container and len(value) <= MOST_ITEMS:
                for path, leaf in nests.leaves(value):
                    if isinstance(leaf, torch.nn.Module):
                        named.update(leaf.named_modules(prefix=".".join(map(str, (name, *path)))))
        self.metrics = {n: m for n, m in named.items() if is_metric(m)}
        self.buffer_owners = [m for m in named.values() if m._buffers]


class LoggedValues:
    """What a trainer had been given to log before a step. This base is for one that keeps none."""

    def restore(self) -> None:
        """Take back what has been logged since."""

    def shared_since(self) -> dict[str, int]:
        """Return how often each name has since been logged to all ranks, which can't be undone."""
        return {}


class MetricState:
    """A snapshot of the state of some torchmetrics metrics."""

    def __init__(self, metrics: Iterable["Metric"]) -> None:
        self._attributes = [(metric, dict(vars(metric))) for metric in metrics]
        states = [saved[name] for metric, saved in self._attributes for name in metric._defaults]
        self._lists = [(state, state[:]) for state in states if isinstance(state, list)]
        self._tensors = TensorSnapshot(filter(torch.is_tensor, states), copy_all=True)

    def restore(self) -> None:
        # The same objects come back, as metrics of a compute group share them.
        for metric, saved in self._attributes:
            vars(metric).clear()
            vars(metric).update(saved)
        for state, items in self._lists:
            state[:] = items
        self._tensors.restore()

    @staticmethod
    def set_batch_value(metric: "Metric", value: object) -> None:
        """Set what a trainer logs for a step when it is given the metric itself."""
        metric._forward_cache = value

    @staticmethod
    def keep_local(metrics: Iterable["Metric"]) -> None:
        """Keep `compute` from gathering all ranks' states, as a value for one step doesn't."""
        for metric in metrics:
            metric._to_sync = False


class StepState:
    """A snapshot of a module's attributes, buffers, metrics and logs. It copies only small ones."""

    def __init__(self, inventory: Inventory, logs: LoggedValues) -> None:
        self.logs = logs
        module = self._module = inventory.module
        self._attributes = Attributes(vars(module), inventory.internals)
        self._buffers = [
            (owner, owner._buffers.copy())
            for owner in inventory.buffer_owners
            if owner.training or owner is module
        ]
        tensors = [b for _, saved in self._buffers for b in saved.values() if b is not None]
        self._tensors = TensorSnapshot([*tensors, *self._attributes.tensors])
        self._metrics = MetricState(inventory.metrics.values()) if inventory.metrics else None

    def restore(self) -> None:
        self._attributes.restore(vars(self._module))
        for owner, saved in self._buffers:
            owner._buffers.update(
                {n: b for n, b in saved.items() if not torch.nn.parameter.is_lazy(b)}
            )
        self._tensors.restore()
        if self._metrics:
            self._metrics.restore()
        self.logs.restore()
        if self._tensors.lost():
            raise Refusal(unsupported("that changes a large buffer in place"))
