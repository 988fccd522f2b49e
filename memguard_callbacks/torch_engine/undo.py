"""Undoing a failed step: snapshots of all that it changes, taken with no device sync."""

from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Nest
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.patching import replaced
from memguard_callbacks.recovery.arrays import sketch_stride
from memguard_callbacks.recovery.errors import Refusal, unsupported
from memguard_callbacks.rescue.state import Generators
from memguard_callbacks.torch_engine.graphs import free_graph

if TYPE_CHECKING:
    from torchmetrics import Metric

Entries = dict[Any, Any]
"""An object's attributes, a dictionary, or a list by index."""

# Copying larger ones on every step would be a second copy of the model.
_MOST_ELEMENTS_COPIED = 1 << 16
# Longer containers hold rows, too many to look into on every step.
_MOST_ITEMS_OPENED = 32
_GENERATORS = Generators()
_MOST_ITEMS, _MOST_IN_AN_ARRAY = 256, 1 << 14
# What torch keeps on every module, and no step changes. Skipping it saves time.
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_PLAIN = (int, float, str, type(None))
_IN_ONE_BUFFER = (
    "that failed in backward while adding to gradients that are views of one buffer; let zero_grad"
    " set them to None"
)
_IN_INSTALMENTS = (
    "that failed in backward while accumulating gradients for weights shared across reentrant"
    " checkpoints; use checkpoint(..., use_reentrant=False)"
)


def version(tensor: torch.Tensor) -> int:
    """Return a tensor's count of in-place changes, or -1 if it was made in inference mode."""
    return -1 if tensor.is_inference() else tensor._version


def is_small(tensor: torch.Tensor) -> bool:
    return _is_dense(tensor) and tensor.numel() <= _MOST_ELEMENTS_COPIED


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


class VersionWatch:
    """Notices which of some tensors are changed in place, without copying them."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._versions = [(tensor, version(tensor)) for tensor in tensors]

    def changed(self) -> list[torch.Tensor]:
        return [tensor for tensor, before in self._versions if version(tensor) != before]


class BatchBackup:
    """A batch as it was before a step, which may `pop` from it or mask its labels in place.

    Containers and small integer tensors are copied. Other tensors are only watched.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._tensors: list[torch.Tensor] = []
        self._samples: list[tuple[torch.Tensor, torch.Tensor]] = []
        with log_errors("copying a batch's containers"):
            self.batch = self._copied(batch, 3)
        self._watch = VersionWatch(self._tensors)

    def check(self) -> None:
        if self._watch.changed() or not all(_same(_sample(t), old) for t, old in self._samples):
            raise Refusal(unsupported("that changes its batch in place; change a copy instead"))

    def _copied(self, node: Nest, depth: int) -> Nest:
        if isinstance(node, torch.Tensor):
            if node.dtype is torch.int64 and is_small(node):
                return node.clone()
            if not node.is_inference():
                self._tensors.append(node)
            elif _is_dense(node) and node.is_contiguous():
                self._samples.append((node, _sample(node).clone()))
            return node
        if depth == 0 or (items := nests.children(node)) is None:
            return node
        if len(items) <= _MOST_ITEMS_OPENED:
            items = {key: self._copied(item, depth - 1) for key, item in items.items()}
        return nests.rebuilt(node, items)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1)[:: sketch_stride(tensor.numel())]


class TensorSnapshot:
    """Copies small tensors, with one kernel for each dtype, and only watches the `large` ones."""

    def __init__(self, tensors: Iterable[torch.Tensor], copy_all: bool = False) -> None:
        groups, large = defaultdict[object, list[torch.Tensor]](list), list[torch.Tensor]()
        for tensor in filterfalse(is_lazy, tensors):
            is_copied = is_small(tensor) or (copy_all and _is_dense(tensor))
            (groups[tensor.device, tensor.dtype] if is_copied else large).append(tensor)
        with torch.no_grad():
            self._copies = [(g, torch.cat(list(map(torch.flatten, g)))) for g in groups.values()]
        self.large = VersionWatch(large)

    @torch.no_grad()
    def restore(self) -> None:
        for group, flat in self._copies:
            for tensor, old in zip(group, flat.split([t.numel() for t in group]), strict=True):
                # To compare a lazy tensor is to compute it, which may be what has failed.
                if tensor.is_xla or not _same(tensor, old.view(tensor.shape)):
                    tensor.copy_(old.view(tensor.shape))


def _same(tensor: torch.Tensor, old: torch.Tensor) -> bool:
    return torch.equal(tensor, old) or torch.allclose(tensor, old, 0, 0, equal_nan=True)


class RngState:
    """A snapshot of the RNG state of Python, NumPy, torch and its devices."""

    def __init__(self, device: torch.device) -> None:
        self._state, self._device = _GENERATORS.capture(), device
        self._xla = loaded("torch_xla").core.xla_model if device.type == "xla" else None
        self._seed = self._xla and self._xla.get_rng_state(device)

    def restore(self) -> None:
        _GENERATORS.restore(self._state)
        # Setting the same seed would change torch_xla's later steps.
        if self._xla and self._xla.get_rng_state(self._device) != self._seed:
            self._xla.set_rng_state(self._seed, self._device)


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
        elif isinstance(value, (set, deque)) and len(value) <= _MOST_ITEMS:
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
    return depth > 0 and 0 < len(items) <= _MOST_ITEMS and isinstance(items[0], (int, float, list))


def _entries(value: object) -> Entries | None:
    if isinstance(value, list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value if len(value) <= _MOST_ITEMS else None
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
            if is_container and len(value) <= _MOST_ITEMS:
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


class StepState:
    """A snapshot of a module's attributes, small buffers, metrics and logs, and of the RNG."""

    def __init__(self, inventory: Inventory, logs: LoggedValues, device: torch.device) -> None:
        self.logs, self.rng = logs, RngState(device)
        module = self._module = inventory.module
        self._attributes = Attributes(vars(module), inventory.internals)
        self._buffers = [
            (owner, owner._buffers.copy())
            for owner in inventory.buffer_owners
            if owner.training or owner is module
        ]
        tensors = [b for _, saved in self._buffers for b in saved.values() if b is not None]
        self._tensors = TensorSnapshot([*tensors, *self._attributes.tensors])
        self._metrics = MetricState(inventory.metrics.values())

    def restore(self, with_rng: bool = True) -> None:
        if with_rng:
            self.rng.restore()
        self._attributes.restore(vars(self._module))
        for owner, saved in self._buffers:
            owner._buffers.update({name: b for name, b in saved.items() if not is_lazy(b)})
        self._tensors.restore()
        self._metrics.restore()
        self.logs.restore()
        if self._tensors.large.changed():
            raise Refusal(unsupported("that changes a large buffer in place"))


def summed(total: torch.Tensor | None, gradient: torch.Tensor) -> torch.Tensor:
    """Add a gradient to a total, in place where the total's layout allows."""
    if total is None:
        return gradient
    return gradient + total if total.is_sparse else total.add_(gradient)


@torch.no_grad()
def add_gradients(pairs: Iterable[tuple[torch.Tensor, torch.Tensor | None]]) -> None:
    """Add to each parameter's `grad` the gradient that it is paired with."""
    for parameter, gradient in pairs:
        if gradient is not None:
            parameter.grad = summed(parameter.grad, gradient)


@contextmanager
def gradients_apart(parameters: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor | None]]:
    """Leave `grad` as it is. If the block succeeds, the list gets what its backward passes gave."""
    earlier, made = [parameter.grad for parameter in parameters], list[torch.Tensor | None]()
    for parameter in parameters:
        parameter.grad = None
    try:
        yield made
        made += (parameter.grad for parameter in parameters)
    finally:
        for parameter, gradient in zip(parameters, earlier, strict=True):
            parameter.grad = gradient


class Gradients:
    """The gradients of a module's and its optimizers' parameters, while a step may run again."""

    def __init__(
        self, module: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        optimized = (p for o in optimizers for group in o.param_groups for p in group["params"])
        self.parameters = list({id(p): p for p in (*module.parameters(), *optimized)}.values())
        self._before: dict[int, tuple[torch.Tensor, int]] = {}
        self._instalments: dict[int, int] = {}
        self._finished: dict[int, int] = {}
        self._collected: list[torch.Tensor | None] = []
        self.is_collecting = False

    def note_before_backward(self) -> None:
        held = (parameter for parameter in self.parameters if parameter.grad is not None)
        self._before = {id(p): (p.grad, version(p.grad)) for p in held}

    def note_after_backward(self) -> None:
        self._before = {}

    def undo_failed_backward(self, keep_all: bool) -> None:
        """Drop the gradients of a failed backward pass, as far as they can be taken back.

        What was added to an earlier batch's gradient, or sent to other ranks (`keep_all`), can't
        be. It is that parameter's whole gradient, so it stays and the microbatches' is dropped.
        """
        self._finished, before, self._before = self._additions(), self._before, {}
        storages = [g.untyped_storage().data_ptr() for g, _ in before.values() if not g.is_sparse]
        if self._finished and len(set(filter(None, storages))) < sum(map(bool, storages)):
            # Views of one tensor share their count of changes.
            raise Refusal(unsupported(_IN_ONE_BUFFER))
        for parameter in self.parameters:
            earlier = before.get(id(parameter), (None,))[0]
            if not keep_all:
                parameter.grad = earlier
            elif parameter.grad is not earlier:
                self._finished.setdefault(id(parameter), 1)

    @property
    def has_finished_some(self) -> bool:
        return bool(self._finished)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Send the backward passes within this block to a sum of their own."""
        with replaced(self, "is_collecting", True), gradients_apart(self.parameters) as made:
            self._collected = made
            yield

    @contextmanager
    def counting_instalments(self) -> Iterator[None]:
        self.note_before_backward()
        try:
            yield
            self._instalments = self._additions()
        finally:
            self._before = {}

    def check_finished_are_whole(self) -> None:
        """Refuse if a kept gradient may be one instalment of several, as reentrant passes give."""
        if any(self._instalments.get(key, n) != n for key, n in self._finished.items()):
            raise Refusal(unsupported(_IN_INSTALMENTS))

    def deliver(self) -> Container[int]:
        """Add the collected gradients, and return the ids of parameters that had theirs already."""
        pairs, self._collected = zip(self.parameters, self._collected, strict=False), []
        finished, self._finished = self._finished, {}
        add_gradients(pair for pair in pairs if id(pair[0]) not in finished)
        return finished

    def _additions(self) -> dict[int, int]:
        counts = {key: version(grad) - before for key, (grad, before) in self._before.items()}
        return {key: count for key, count in counts.items() if count}
