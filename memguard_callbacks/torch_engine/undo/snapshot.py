"""Snapshots of tensors, a batch and the RNG state, taken with no device synchronisation."""

import random
from collections import defaultdict
from collections.abc import Iterable
from itertools import filterfalse
from types import ModuleType

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from memguard_callbacks import nests
from memguard_callbacks.aliases import Batch, Nest
from memguard_callbacks.events import note_fault
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.recovery.arrays import sketch_stride
from memguard_callbacks.recovery.errors import Refusal, unsupported

# Copying larger ones on every step would be a second copy of the model.
_MOST_ELEMENTS_COPIED = 1 << 16
# Longer containers hold rows, too many to look into on every step.
_MOST_ITEMS_OPENED = 32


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
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._samples: list[tuple[torch.Tensor, torch.Tensor]] = []
        try:
            self.batch = self._copied(batch, 3)
        except Exception as error:
            note_fault("copying a batch's containers", error)

    def check(self) -> None:
        is_counted = any(tensor._version != before for tensor, before in self._versions)
        if is_counted or not all(_same(_sample(t), old) for t, old in self._samples):
            raise Refusal(unsupported("that changes its batch in place; change a copy instead"))

    def _copied(self, node: Nest, depth: int) -> Nest:
        if isinstance(node, torch.Tensor):
            if node.dtype is torch.int64 and is_small(node):
                return node.clone()
            if not node.is_inference():
                self._versions.append((node, node._version))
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
    """Copies small tensors, with one kernel for each dtype, and only watches the others."""

    def __init__(self, tensors: Iterable[torch.Tensor], copy_all: bool = False) -> None:
        groups, large = defaultdict[object, list[torch.Tensor]](list), list[torch.Tensor]()
        for tensor in filterfalse(is_lazy, tensors):
            is_copied = is_small(tensor) or (copy_all and _is_dense(tensor))
            (groups[tensor.device, tensor.dtype] if is_copied else large).append(tensor)
        with torch.no_grad():
            self._copies = [(g, torch.cat(list(map(torch.flatten, g)))) for g in groups.values()]
        self._large = VersionWatch(large)

    def lost(self) -> list[torch.Tensor]:
        """Return the tensors that have changed and were too large to copy."""
        return self._large.changed()

    @torch.no_grad()
    def restore(self) -> None:
        for group, flat in self._copies:
            for tensor, old in zip(group, flat.split([t.numel() for t in group]), strict=True):
                # To compare a lazy tensor is to compute it, which may be what has failed.
                if tensor.is_xla or not _same(tensor, old.view(tensor.shape)):
                    tensor.copy_(old.view(tensor.shape))


def _same(tensor: torch.Tensor, old: torch.Tensor) -> bool:
    return torch.equal(tensor, old) or torch.allclose(tensor, old, 0, 0, equal_nan=True)


class TorchRngState:
    """A snapshot of torch's RNG state, on the host and on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_host, self._on_device = torch.get_rng_state(), self._read_device()

    def restore(self) -> None:
        torch.set_rng_state(self._on_host)
        # Setting it makes cuDNN's RNNs seed their dropout anew, and torch_xla its later steps.
        if not np.array_equal(self._on_device, self._read_device()):
            _generator_of(self._device).set_rng_state(self._on_device, self._device)

    def _read_device(self) -> torch.Tensor | int:
        device = self._device
        return 0 if device.type == "cpu" else _generator_of(device).get_rng_state(device)


class RngState(TorchRngState):
    """A snapshot of the RNG state of torch, NumPy and Python."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._others = np.random.get_state(), random.getstate()

    def restore(self) -> None:
        super().restore()
        np.random.set_state(self._others[0])
        random.setstate(self._others[1])


def _generator_of(device: torch.device) -> ModuleType:
    if device.type == "xla":
        return loaded("torch_xla").core.xla_model
    return torch.get_device_module(device)
