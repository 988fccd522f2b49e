"""Tensors over storages that may have no memory.

An evicted tensor keeps its identity, its shape and its place in autograd's graph. Only its
storage's memory is taken away, so all its views are evicted and come back with it.
"""

import math
from typing import NamedTuple, TypeAlias

import torch

Storage: TypeAlias = torch.UntypedStorage
storage_of = torch._C.TensorBase.untyped_storage
"""`Tensor.untyped_storage`, past the patch that `raw_access` puts on it."""

CPU = torch.device("cpu")
_CAN_SWAP = hasattr(Storage, "_swap_data_ptr_")  # From torch 2.12 on.


class Layout(NamedTuple):
    """How a tensor's elements lie in its storage. Strides and the offset count elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    @classmethod
    def dense(cls, dtype: torch.dtype, shape: tuple[int, ...], order: list[int]) -> "Layout":
        """Make a layout without gaps, whose dimensions lie in `order`, outermost first."""
        stride, step = [0] * len(shape), 1
        for dim in reversed(order):
            stride[dim], step = step, step * max(shape[dim], 1)
        return cls(dtype, shape, tuple(stride), 0)

    @classmethod
    def of_bytes(cls, nbytes: int) -> "Layout":
        return cls(torch.uint8, (nbytes,), (1,), 0)

    @property
    def nbytes(self) -> int:
        """Return the bytes of the elements, counting once those that an `expand` repeats."""
        sizes = (size for size, step in zip(self.shape, self.stride, strict=True) if step)
        return math.prod(sizes) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """Return how many storage elements the layout stretches over, gaps included."""
        pairs = zip(self.shape, self.stride, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in pairs)

    @property
    def order(self) -> list[int]:
        """Return the layout's dimensions by stride, outermost first."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])

    @property
    def is_dense(self) -> bool:
        """Return whether the layout has neither gaps nor elements that share memory."""
        packed = self.packed().stride
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.stride, packed, strict=True)
        )

    def packed(self) -> "Layout":
        """Return the dense layout with the same shape and order."""
        return Layout.dense(self.dtype, self.shape, self.order)

    def fills(self, nbytes: int) -> bool:
        """Return whether the layout covers a storage of this size exactly once."""
        return not self.offset and self.nbytes == nbytes and self.is_dense

    def narrowed(self, box: dict[int, range]) -> "Layout":
        """Return the part of the layout that has these indices in some of its dimensions."""
        shape = tuple(len(box[dim]) if dim in box else n for dim, n in enumerate(self.shape))
        skipped = sum(indices.start * self.stride[dim] for dim, indices in box.items())
        return Layout(self.dtype, shape, self.stride, self.offset + skipped)

    def on(self, storage: Storage) -> torch.Tensor:
        """Make a tensor with this layout. The storage may be an evicted one."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        if storage.nbytes():
            return tensor.set_(storage, self.offset, self.shape, self.stride)
        # `set_` with a shape would allocate, and `as_strided` would check the storage's size.
        start = tensor.set_(storage).as_strided((0,), (1,), self.offset)
        return torch.ops.aten._reshape_alias.default(start, self.shape, self.stride)

    def on_meta(self) -> torch.Tensor:
        """Make a tensor with this layout and no data, to infer the layouts of results."""
        return self.on(Storage((self.offset + self.span) * self.dtype.itemsize, device="meta"))

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


def new_evicted(device: torch.device) -> Storage:
    """Make a storage without memory. Native code that asks for its pointer gets an error."""
    tensor = torch.empty(0, dtype=torch.uint8, device=device)
    if _CAN_SWAP:  # The mark can only be taken off by a swap.
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    return storage_of(tensor)


def take_memory(storage: Storage) -> None:
    """Free a storage's memory, and leave the storage to its tensors."""
    if _CAN_SWAP:
        storage._swap_data_ptr_(new_evicted(storage.device))
    else:
        storage.resize_(0)


def give_memory(evicted: Storage, source: Storage) -> None:
    """Give an evicted storage the contents of `source`, which must not be used afterwards."""
    if _CAN_SWAP:
        evicted._swap_data_ptr_(source)
    else:
        evicted.resize_(source.nbytes())
        evicted.copy_(source)
