"""Undoing a failed step: snapshots of all that it changes, taken with no device sync."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import filterfalse
from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Nest
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.recovery.arrays import sketch_stride
from memguard_callbacks.recovery.errors import Refusal, unsupported
from memguard_callbacks.rescue.state import Generators
from memguard_callbacks.torch_engine.arrays import is_dense, is_small, version
from memguard_callbacks.torch_engine.attributes import MOST_ITEMS, Attributes

if TYPE_CHECKING:
    from torchmetrics import Metric

# Longer containers hold rows, too many to look into on every step.
_MOST_ITEMS_OPENED = 32
_GENERATORS = Generators()
# What torch keeps on every module, and no step changes. Skipping it saves time.
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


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
            elif is_dense(node) and node.is_contiguous():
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
            is_copied = is_small(tensor) or (copy_all and is_dense(tensor))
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
