"""Operators that mix rows, written in terms of others that have batching rules.

These run only where the operator doesn't fit whole, and under the engine, so their large
intermediates are never whole either. Each returns None for a call that it doesn't serve.
"""

import functools
import math
from collections.abc import Callable

import torch

from memguard_callbacks.aliases import Nest
from memguard_callbacks.torch_engine.batching_rules import ELEMENTWISE_LOSSES, MEAN, SUM
from memguard_callbacks.torch_engine.operators import Arguments, Operator, registering
from memguard_callbacks.torch_engine.storages import Layout

aten = torch.ops.aten
Decomposition = Callable[[Operator, Arguments], Nest]
DECOMPOSITIONS: dict[str, Decomposition] = {}
"""By operator name. Each is given the operator, and all its arguments by name."""
_decomposes = functools.partial(registering, DECOMPOSITIONS)


def decomposition_for(operator: Operator) -> Decomposition | None:
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten" or "out" in operator.name().partition(".")[2]:
        return None
    return _tensor_by_tensor if name.startswith(_FOR_EACH) else DECOMPOSITIONS.get(name)


def _precise(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that kernels accumulate in, which is at least float32."""
    return torch.promote_types(dtype, torch.float32)


# Means


def _mean_of(x: torch.Tensor, dims: list[int] | None, keepdim: bool = False) -> torch.Tensor:
    total = aten.sum.dim_IntList(x, dims, keepdim, dtype=_precise(x.dtype))
    return total / (x.numel() // total.numel())


@_decomposes("mean")
def _mean(_: Operator, given: Arguments) -> torch.Tensor | None:
    x, dims, dtype = given["self"], given.get("dim"), given["dtype"]
    if dims and x.dim() and len(x) > 1 and 0 not in (dim % x.dim() for dim in dims):
        return None  # Its own rule cuts the rows.
    return _mean_of(x.to(dtype or x.dtype), dims, given.get("keepdim", False)).to(dtype or x.dtype)


@_decomposes("var var_mean std")
def _variance(operator: Operator, given: Arguments) -> Nest:
    x, dims, keepdim = given["self"], given["dim"], given["keepdim"]
    if x.is_complex():
        return None
    mean = _mean_of(x, dims, keepdim=True)
    squares = aten.sum.dim_IntList((x - mean).square(), dims, keepdim)
    correction = 1 if given["correction"] is None else given["correction"]
    variance = squares / max(x.numel() // squares.numel() - correction, 0)
    if operator.overloadpacket is aten.var_mean:
        return variance.to(x.dtype), mean.view(variance.shape).to(x.dtype, copy=True)
    return (variance.sqrt() if operator.overloadpacket is aten.std else variance).to(x.dtype)


@_decomposes("linalg_vector_norm")
def _norm(_: Operator, given: Arguments) -> torch.Tensor | None:
    x, order = given["self"], given["ord"]
    if not 0 < order < math.inf or x.is_complex():
        return None
    powers = x.to(_precise(given["dtype"] or x.dtype)).abs().pow(order)
    total = aten.sum.dim_IntList(powers, given["dim"], given["keepdim"])
    return total.pow(1 / order).to(given["dtype"] or x.dtype)


@_decomposes(ELEMENTWISE_LOSSES)
def _mean_loss(operator: Operator, given: Arguments) -> torch.Tensor | None:
    if given["reduction"] != MEAN:
        return None
    count = torch.broadcast_shapes(given["self"].shape, given["target"].shape).numel()
    if "grad_output" in given:
        return operator(**{**given, "reduction": SUM}) / count
    losses = operator(**{**given, "reduction": 0})
    return _mean_of(losses, None).to(losses.dtype)


@_decomposes("nll_loss_forward nll_loss2d_forward")
def _mean_nll_loss(operator: Operator, given: Arguments) -> Nest:
    if given["reduction"] != MEAN:
        return None
    total, weight = operator(**{**given, "reduction": SUM})
    return total / weight, weight


# BatchNorm in training: the batch's statistics first, and then each row on its own


def _either(given: Arguments, torchs_name: str, cudnns_name: str) -> Nest:
    return given[torchs_name] if torchs_name in given else given[cudnns_name]


def _normalized(x: torch.Tensor, *affine_and_statistics: Nest, eps: float) -> torch.Tensor:
    return aten.native_batch_norm.default(x, *affine_and_statistics, False, 0.0, eps)[0]


@_decomposes(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional"
    " _native_batch_norm_legit_no_training cudnn_batch_norm miopen_batch_norm"
)
def _batch_norm(operator: Operator, given: Arguments) -> Nest:
    x, weight, bias = given["input"], given["weight"], given["bias"]
    eps = _either(given, "eps", "epsilon")
    momentum = _either(given, "momentum", "exponential_average_factor")
    running: list[Nest] = [given.get("running_mean"), given.get("running_var")]
    is_functional = operator.overloadpacket is aten._native_batch_norm_legit_functional
    if is_functional:
        running = [statistic.clone() for statistic in running]
    if given.get("training"):
        dims, count = [0, *range(2, x.dim())], x.numel() // x.shape[1]
        mean = _mean_of(x, dims, keepdim=True)
        variance, mean = _mean_of((x - mean).square(), dims), mean.flatten()
        if running[0] is not None:
            running[0].lerp_(mean.to(running[0].dtype), momentum)
            running[1].lerp_((variance * (count / (count - 1))).to(running[1].dtype), momentum)
        dtype = mean.dtype if weight is None or not x.is_cpu else weight.dtype
        affine = [None if part is None else part.to(mean.dtype) for part in (weight, bias)]
        output = _normalized(x, *affine, mean, variance, eps=eps)
        results = [output, mean.to(dtype), (variance + eps).rsqrt().to(dtype)]
    elif operator is aten.native_batch_norm.default:
        return None
    else:
        results = list(aten.native_batch_norm.default(x, weight, bias, *running, False, 0.0, eps))
    if operator.overloadpacket is aten.cudnn_batch_norm:
        results.append(x.new_empty(0, dtype=torch.uint8))  # Its backward is decomposed too.
    return (*results, *running) if is_functional else tuple(results)


@_decomposes("native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward")
def _batch_norm_backward(_: Operator, given: Arguments) -> Nest:
    if not given.get("train", True):
        return None
    x, weight = given["input"], given["weight"]
    gradient = _either(given, "grad_out", "grad_output")
    wanted, dtype = given.get("output_mask", [True] * 3), _precise(x.dtype)
    mean, scale = given["save_mean"].to(dtype), _either(given, "save_invstd", "save_var").to(dtype)
    variance, count = scale.pow(-2), x.numel() // x.shape[1]
    # With the statistics held fixed, these are plain sums over the rows.
    fixed = torch.ones_like(mean), mean, variance, None, None
    _, of_weight, of_bias = aten.native_batch_norm_backward.default(
        gradient, x, *fixed, train=False, eps=0.0, output_mask=[False, True, True]
    )
    of_input = None
    if wanted[0]:
        scale = scale if weight is None else scale * weight
        slope, shift = of_weight * scale / -count, of_bias * scale / -count
        through_statistics = _normalized(x, slope, shift, mean, variance, eps=0.0)
        per_channel = scale.view(-1, *[1] * (x.dim() - 2))
        of_input = through_statistics.addcmul_(gradient, per_channel)
    sums = [part.to(x.dtype if weight is None else weight.dtype) for part in (of_weight, of_bias)]
    return of_input, *(
        part if is_wanted else None for part, is_wanted in zip(sums, wanted[1:], strict=True)
    )


# Dropout: its mask alone is whole, for a moment, in a byte for each element


def _mask_like(
    x: torch.Tensor, kept: float, generator: torch.Generator | None = None
) -> torch.Tensor:
    return torch.empty_like(x, dtype=torch.bool).bernoulli_(kept, generator=generator)


@_decomposes("native_dropout")
def _dropout(_: Operator, given: Arguments) -> Nest:
    x, kept = given["input"], 1 - given["p"]
    if given["train"] is False or not kept:
        return None
    mask = _mask_like(x, kept)
    return (x * mask).mul_(1 / kept), mask


@_decomposes("bernoulli_")
def _bernoulli(_: Operator, given: Arguments) -> torch.Tensor | None:
    x, rate = given["self"], given["p"]
    if x.dtype == torch.bool or torch.is_tensor(rate):
        return None
    return x.copy_(_mask_like(x, rate, given["generator"]))


# What autograd makes for a view that was changed in place


@_decomposes("new_empty_strided")
def _blank(_: Operator, given: Arguments) -> torch.Tensor | None:
    like, size = given["self"], given["size"]
    layout = Layout(given["dtype"] or like.dtype, tuple(size), tuple(given["stride"]), 0)
    if not layout.is_dense:
        return None
    zeros = like.new_zeros(
        [size[dim] for dim in layout.order], dtype=layout.dtype, device=given["device"]
    )
    return zeros.as_strided(layout.shape, layout.stride)


# Optimizers

_FOR_EACH = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")


def _tensor_by_tensor(operator: Operator, given: Arguments) -> Nest:
    """Run an operator on lists of tensors once for each of their items."""
    count = len(given["self"])
    lists = [name for name, item in given.items() if isinstance(item, list) and len(item) == count]
    if count < 2 or torch.is_tensor(given.get("scalars")):
        return None
    results = [
        operator(**{**given, **{n: given[n][at : at + 1] for n in lists}}) for at in range(count)
    ]
    return [tensor for result in results for tensor in result or ()]
