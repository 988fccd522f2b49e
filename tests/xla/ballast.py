"""Makes XLA plan memory for a tensor's rows, without touching it or the result.

XLA drops whatever nothing reads, but reserves room for a branch that is never taken.
"""

import torch
from torch_xla.core import xla_builder, xla_op_registry

from tests.support.limits import MIB

# Four pieces of a batch of 32 fit with room to spare, and three clearly don't.
BALLAST_PER_ROW = 80 * MIB


def _with_idle_branch(x, size):
    def add(a, b):
        return a + b

    def costly(x):
        zero = xla_builder.Op.zero(x.builder(), x.shape().dtype)
        shape = xla_builder.Shape.create(x.shape().dtype, (size // 8,))  # It is held twice.
        values = xla_builder.Op.iota(x.builder(), shape, 0) * x.reduce_all(zero, add)
        scalars = [shape.as_scalar()] * 2
        less = xla_builder.Op.make_computation("less", lambda a, b: a < b, scalars)
        ordered = xla_builder.Op.sort([values], less, 0)
        return x + ordered.reduce_all(zero, add)

    total = x.reduce_all(xla_builder.Op.zero(x.builder(), x.shape().dtype), add)
    return (total > total.scalar_like(1e30)).mkconditional([x], costly, lambda x: x)


_OPERATION = xla_op_registry.register("ballast", _with_idle_branch)


class _Ballast(torch.autograd.Function):
    @staticmethod
    def forward(context, x, in_forward, in_backward):
        context.size = in_backward
        return _OPERATION(x, size=in_forward) if in_forward else x.clone()

    @staticmethod
    def backward(context, gradient):
        return _OPERATION(gradient, size=context.size) if context.size else gradient, None, None


def ballast(x, fails_in="forward"):
    """Up to 8 rows need none, which leaves the compiler its room."""
    size = len(x) * BALLAST_PER_ROW * (len(x) > 8)
    return _Ballast.apply(x, *(size * (fails_in == where) for where in ("forward", "backward")))
