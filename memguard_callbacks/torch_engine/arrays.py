"""Measuring, cutting and joining torch's dense, sparse and nested tensors."""

from collections.abc import Sequence

import torch

from memguard_callbacks import nests
from memguard_callbacks.aliases import Array, Batch, Output
from memguard_callbacks.recovery.arrays import Arrays

_ONLY_TENSORS = {torch.Tensor}
# Copying larger ones on every step would be a second copy of the model.
_MOST_ELEMENTS_COPIED = 1 << 16


class TorchArrays(Arrays):
    has_row_lists = True

    def shape(self, array: Array) -> tuple[int | None, ...]:
        if getattr(array, "is_nested", False):
            return (array.size(0), *[None] * (array.dim() - 1))
        return tuple(array.shape)

    def numel(self, array: Array) -> int:
        return array.numel() if torch.is_tensor(array) else super().numel(array)

    def batch_numel(self, batch: Batch) -> int:
        kind = type(batch)
        tensors = batch.values() if kind is dict else batch if kind in (list, tuple) else [batch]
        if set(map(type, tensors)) == _ONLY_TENSORS:  # The usual batch, at little cost.
            return sum(map(torch.Tensor.numel, tensors))
        return super().batch_numel(batch)

    def take(self, array: Array, rows: Sequence[int]) -> Array:
        # Always a copy: a step may change its inputs, and the same rows may be run again.
        if not torch.is_tensor(array):
            return super().take(array, list(rows))
        if array.is_nested:
            items = array.unbind()
            return torch.nested.nested_tensor([items[row] for row in rows], layout=array.layout)
        if array.layout == torch.strided and isinstance(rows, range):
            return array[rows.start : rows.stop].clone()
        index = torch.tensor(list(rows), device=array.device)
        if array.layout == torch.strided:
            return array[index]
        return _in_layout(array.to_sparse_coo().index_select(0, index), array.layout)

    def join(self, arrays: list[Array]) -> Array:
        first = arrays[0]
        if not torch.is_tensor(first):
            return super().join(arrays)
        if first.is_nested:
            items = [item for array in arrays for item in array.unbind()]
            return torch.nested.nested_tensor(items, layout=first.layout)
        if first.layout == torch.strided:
            return torch.cat(arrays)
        return _in_layout(torch.cat([array.to_sparse_coo() for array in arrays]), first.layout)

    def copy(self, array: Array) -> Array:
        return array.clone() if torch.is_tensor(array) else array.copy()


ARRAYS = TorchArrays()


def rows_of(batch: Batch) -> int:
    """Return the length of a batch's first tensor, which is usually its number of rows."""
    tensors = (leaf for _, leaf in nests.leaves(batch) if torch.is_tensor(leaf) and leaf.dim())
    return next((tensor.size(0) for tensor in tensors), 1)


def detached(output: Output) -> Output:
    """Return a step's output with its tensors cut off from autograd's graph."""
    if torch.is_tensor(output):
        return output.detach()
    return nests.mapped(lambda leaf: leaf.detach() if torch.is_tensor(leaf) else leaf, output)


def version(tensor: torch.Tensor) -> int:
    """Return a tensor's count of in-place changes, or -1 if it was made in inference mode."""
    return -1 if tensor.is_inference() else tensor._version


def is_small(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() <= _MOST_ELEMENTS_COPIED


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _in_layout(coo: torch.Tensor, layout: torch.layout) -> torch.Tensor:
    return coo.coalesce() if layout == torch.sparse_coo else coo.to_sparse(layout=layout)
