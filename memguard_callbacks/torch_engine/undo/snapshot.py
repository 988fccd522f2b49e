"""Noticing and undoing in-place changes to tensors, with no device synchronisation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import filterfalse, repeat
from operator import attrgetter
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from memguard_callbacks import nests
from memguard_callbacks.events import note_fault
from memguard_callbacks.recovery.arrays import sketch_stride
from memguard_callbacks.recovery.errors import Refusal, unsupported

# Copying larger ones on every step would be a second copy of the model.
_MOST_ELEMENTS_COPIED = 1 << 16
# Longer containers hold rows, too many to look into on every step.
_MOST_ITEMS_OPENED = 32
_LAZY = UninitializedBuffer, UninitializedParameter
# These run over all weights or buffers on every step, so the loops are left to C.
_VERSION = attrgetter("_version")
_KIND = attrgetter("device", "dtype", "ndim", "layout", "is_nested", "requires_grad")


def version(tensor: Any) -> int:
    """Return a tensor's count of in-place changes, or -1 if it was made in inference mode."""
    return -1 if tensor.is_inference() else tensor._version


def is_small(tensor: Any) -> bool:
    return _is_dense(tensor) and tensor.numel() <= _MOST_ELEMENTS_COPIED


def _is_dense(tensor: Any) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


class VersionWatch:
    """Notices which of some tensors are changed in place, without copying them."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._tensors = list(tensors)
        self._versions = self._read()

    def changed(self) -> list[Any]:
        readings = zip(self._tensors, self._versions, self._read(), strict=True)
        return [tensor for tensor, before, now in readings if now != before]

    def _read(self) -> list[int]:
        try:  # Nearly all tensors keep a count.
            return list(map(_VERSION, self._tensors))
        except RuntimeError:
            return list(map(version, self._tensors))


class BatchBackup:
    """A batch as it was before a step, which may `pop` from it or mask its labels in place.

    Containers and small integer tensors are copied. Other tensors are only watched.
    """

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self._versions: list[tuple[Any, int]] = []
        self._samples: list[tuple[Any, Any]] = []
        try:
            self.batch = self._copied(batch, 3)
        except Exception as error:
            note_fault("copying a batch's containers", error)

    def check(self) -> None:
        is_counted = any(tensor._version != before for tensor, before in self._versions)
        if is_counted or not all(_same(_sample(t), old) for t, old in self._samples):
            raise Refusal(unsupported("that changes its batch in place; change a copy instead"))

    def _copied(self, node: Any, depth: int) -> Any:
        if isinstance(node, torch.Tensor):
            if node.dtype is torch.int64 and is_small(node):
                return node.clone()
            if not node.is_inference():
                self._versions.append((node, node._version))
            elif _is_dense(node) and node.is_contiguous():
                self._samples.append((node, _sample(node).clone()))
            return node
        kind = type(node)
        if depth and (kind is list or kind is tuple) and len(node) <= _MOST_ITEMS_OPENED:
            return kind(map(self._copied, node, repeat(depth - 1)))  # The usual batch.
        if depth == 0 or (items := nests.children(node)) is None:
            return node
        if len(items) <= _MOST_ITEMS_OPENED:
            items = {key: self._copied(item, depth - 1) for key, item in items.items()}
        return nests.rebuilt(node, items)


def _sample(tensor: Any) -> Any:
    return tensor.view(-1)[:: sketch_stride(tensor.numel())]


class TensorSnapshot:
    """Copies small tensors, with one kernel for each dtype, and only watches the others."""

    def __init__(self, tensors: Iterable[Any], copy_all: bool = False) -> None:
        tensors, groups = list(tensors), defaultdict(list)
        if any(map(isinstance, tensors, repeat(_LAZY))):
            tensors = [t for t in tensors if not isinstance(t, _LAZY)]
        for kind, tensor in zip(map(_KIND, tensors), tensors, strict=True):
            groups[kind].append(tensor)
        self._copies, large = [], []
        for (_, _, ndim, layout, is_nested, _), group in groups.items():
            if layout != torch.strided or (is_nested and not copy_all):
                large += group
                continue
            if ndim and not copy_all and max(map(torch.numel, group)) > _MOST_ELEMENTS_COPIED:
                large += filterfalse(is_small, group)
                group = list(filter(is_small, group))
            if group:
                self._copies.append((group, _joined(group)))
        self._large = VersionWatch(large) if large else None

    def lost(self) -> list[Any]:
        """Return the tensors that have changed and were too large to copy."""
        return self._large.changed() if self._large else []

    def restore(self) -> None:
        with torch.no_grad():
            for tensor, old in self._pairs():
                # To compare a lazy tensor is to compute it, which may be what has failed.
                if tensor.is_xla or not _same(tensor, old):
                    tensor.copy_(old)

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        for group, flat in self._copies:
            for tensor, old in zip(group, flat.split([t.numel() for t in group]), strict=True):
                yield tensor, old.view(tensor.shape)


def _joined(tensors: list[Any]) -> Any:
    """Copy tensors of one dtype, device and rank into one flat tensor."""
    first = tensors[0]
    if first.requires_grad:
        tensors = [tensor.detach() for tensor in tensors]
    if first.ndim == 0:
        return torch.stack(tensors)
    return torch.cat(tensors if first.ndim == 1 else list(map(torch.flatten, tensors)))


def _same(tensor: Any, old: Any) -> bool:
    return torch.equal(tensor, old) or torch.allclose(tensor, old, 0, 0, equal_nan=True)
