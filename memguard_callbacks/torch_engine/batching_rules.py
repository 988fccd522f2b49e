"""How each operator runs on a part of its tensors.

A rule gives labels to dimensions, as `einsum` does. Cutting all dimensions with one label to the
same range gives that range of each result that has the label, and a partial sum of each that
lacks it. A dimension without a label is never cut. A rule must be right for its operator alone;
all else follows. `tests/engine/test_batching_rules.py` fails for a rule without a sample.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from memguard_callbacks.aliases import Nest
from memguard_callbacks.torch_engine.operators import Arguments, registering
from memguard_callbacks.torch_engine.tape import Call, View, views_of

Labels = dict[int, int]
"""The dimension that carries each label."""
Combine = Callable[[torch.Tensor, torch.Tensor], object]
"""Joins a partial result into the running one, in place."""

NO_REDUCTION, MEAN, SUM = range(3)
"""The values of a loss operator's `reduction`."""


class BatchingRule(NamedTuple):
    """The labels of one call.

    Attributes:
        inputs: For each argument that is cut: tensors, a shape, or the number of rows.
        outputs: For each result; the last entry also serves any further ones. None for a result
            that is the same in every chunk.
        combine: For results that lack a label. Without it, such a label is not cut.
        broadcasts: A dimension of size 1 is repeated to match its label.
    """

    inputs: dict[str, Labels]
    outputs: Sequence[Labels | None]
    combine: Combine | None = None
    broadcasts: bool = False

    def output(self, index: int) -> Labels | None:
        return self.outputs[min(index, len(self.outputs) - 1)]


RuleMaker = Callable[[Arguments], BatchingRule | None]
RULES: dict[str, RuleMaker] = {}
"""By operator name. One that works in place shares the rule of its plain form."""
_rule = functools.partial(registering, RULES)
_add: Combine = torch.Tensor.add_


def rule_for(call: Call) -> BatchingRule | None:
    """Return the batching rule for a call, or None if it needs whole tensors."""
    if not call.is_plain or not call.schema.is_aten or len(call.targets()) > 1:
        return None
    if call.schema.written not in ((), ("self",)):  # Such as `out=`.
        return None
    if not all(str(result.type) == "Tensor" for result in call.operator._schema.returns):
        return None
    arguments = call.arguments()
    if call.schema.is_random and arguments.get("dropout_p") != 0:
        return None
    make = RULES.get(call.schema.name.removesuffix("_"))
    if make is None and torch.Tag.pointwise in call.operator.tags:
        make = elementwise
    return make(arguments) if make else None


def _tensors(arguments: Arguments) -> dict[str, int]:
    """Return the number of dimensions of each argument that is a tensor, or a list of them."""
    found = ((name, next(views_of(item), None)) for name, item in arguments.items())
    return {name: len(view.layout.shape) for name, view in found if view}


def _rank(view: View) -> int:
    return len(view.layout.shape)


def _same(dims: Iterable[int]) -> Labels:
    return {dim: dim for dim in dims}


def _from_the_right(rank: int, of: int) -> Labels:
    return {of - rank + dim: dim for dim in range(rank)}


def _all_but(rank: int, dims: Nest) -> Labels:
    left_out = {dim % max(rank, 1) for dim in (dims if isinstance(dims, list) else [dims])}
    return _same(dim for dim in range(rank) if dim not in left_out)


def _alike(names: Iterable[str], labels: Labels) -> dict[str, Labels]:
    return dict.fromkeys(names, labels)


# Element by element


@_rule(
    "_to_copy copy fill zero clone masked_fill where floor_divide hardswish hardswish_backward"
    " hardsigmoid hardsigmoid_backward hardtanh_backward leaky_relu_backward elu_backward"
    " mish_backward softplus_backward native_dropout_backward _prelu_kernel _prelu_kernel_backward"
    " empty_like zeros_like ones_like full_like"
)
def elementwise(arguments: Arguments) -> BatchingRule:
    ranks = _tensors(arguments)
    most = max(ranks.values(), default=0)
    inputs = {name: _from_the_right(rank, most) for name, rank in ranks.items()}
    return BatchingRule(inputs, [_same(range(most))], broadcasts=True)


# Not `empty`: what it makes is usually for a kernel that takes its pointer.
@_rule("zeros ones full new_zeros new_ones new_full")
def _constant(arguments: Arguments) -> BatchingRule:
    labels = _same(range(len(arguments["size"])))
    return BatchingRule({"size": labels}, [labels])


ELEMENTWISE_LOSSES = (
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy"
    " binary_cross_entropy_with_logits mse_loss_backward smooth_l1_loss_backward"
    " huber_loss_backward soft_margin_loss_backward binary_cross_entropy_backward"
)


@_rule(ELEMENTWISE_LOSSES)
def _elementwise_loss(arguments: Arguments) -> BatchingRule | None:
    rule, reduction = elementwise(arguments), arguments["reduction"]
    if rule and reduction == SUM and "grad_output" not in arguments:
        return rule._replace(outputs=[{}], combine=_add)
    return None if reduction == MEAN else rule


# Along some dimensions, which stay whole


@_rule(
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum"
    " sort topk gather scatter scatter_add glu glu_backward cat slice_backward"
)
def _along_dim(arguments: Arguments) -> BatchingRule | None:
    names = [*_tensors(arguments), *(["input_sizes"] if "input_sizes" in arguments else [])]
    ranks = {_rank(view) for view in views_of(list(arguments.values()))}
    if len(ranks) != 1:
        return None
    labels = _all_but(ranks.pop(), arguments["dim"])
    return BatchingRule(_alike(names, labels), [labels])


@_rule("flip roll tril triu constant_pad_nd")
def _moving_elements(arguments: Arguments) -> BatchingRule:
    rank, dims = _rank(arguments["self"]), arguments.get("dims", [-2, -1])
    if "pad" in arguments:
        dims = [-1 - index // 2 for index, size in enumerate(arguments["pad"]) if size]
    labels = _all_but(rank, dims or list(range(rank)))
    return BatchingRule({"self": labels}, [labels])


@_rule("stack")
def _stack(arguments: Arguments) -> BatchingRule:
    rank = _rank(arguments["tensors"][0])
    outer = list(_all_but(rank + 1, arguments["dim"]))
    return BatchingRule({"tensors": _same(range(rank))}, [dict(enumerate(outer))])


@_rule("select_backward")
def _select_backward(arguments: Arguments) -> BatchingRule:
    outer = dict(enumerate(_all_but(len(arguments["input_sizes"]), arguments["dim"])))
    return BatchingRule({"grad_output": _same(outer), "input_sizes": outer}, [outer])


# Reductions


def _reduction(combine: Combine | None, arguments: Arguments) -> BatchingRule:
    rank, dims = _rank(arguments["self"]), arguments.get("dim")
    kept = _all_but(rank, list(range(rank)) if dims in (None, []) else dims)
    result = kept if arguments.get("keepdim") else {label: at for at, label in enumerate(kept)}
    return BatchingRule({"self": _same(range(rank))}, [result], combine)


def _extreme(combine: Combine, arguments: Arguments) -> BatchingRule | None:
    if "other" in arguments:  # `max` of two tensors.
        return None
    gives_indices = isinstance(arguments.get("dim"), int)
    return _reduction(None if gives_indices else combine, arguments)


_rule("sum nansum")(functools.partial(_reduction, _add))
_rule("max amax")(functools.partial(_extreme, torch.Tensor.clamp_min_))
_rule("min amin")(functools.partial(_extreme, torch.Tensor.clamp_max_))
_rule("any")(functools.partial(_reduction, torch.Tensor.logical_or_))
_rule("all")(functools.partial(_reduction, torch.Tensor.logical_and_))
_rule("mean var var_mean std prod logsumexp argmax argmin linalg_vector_norm")(
    functools.partial(_reduction, None)
)


# Products


def _product(equation: str, names: str, arguments: Arguments) -> BatchingRule:
    """Return a product's batching rule, from its `einsum` equation.

    With a bias, which must be added only once, the summed dimension is not cut.
    """
    left, right, result = equation.replace("->", ",").split(",")
    left_labels, right_labels, labels = (
        {ord(letter): dim for dim, letter in enumerate(term)} for term in (left, right, result)
    )
    inputs = dict(zip(names.split(), (left_labels, right_labels), strict=True))
    if "beta" not in arguments:
        return BatchingRule(inputs, [labels], _add)
    missing = len(result) - _rank(arguments["self"])
    inputs["self"] = {label: dim - missing for label, dim in labels.items() if dim >= missing}
    return BatchingRule(inputs, [labels], broadcasts=True)


_rule("mm")(functools.partial(_product, "mk,kn->mn", "self mat2"))
_rule("addmm")(functools.partial(_product, "mk,kn->mn", "mat1 mat2"))
_rule("bmm")(functools.partial(_product, "bmk,bkn->bmn", "self mat2"))
_rule("baddbmm")(functools.partial(_product, "bmk,bkn->bmn", "batch1 batch2"))
_rule("mv")(functools.partial(_product, "mk,k->m", "self vec"))


# Layers whose rows are independent, and whose weights' gradients add up over the rows

_ROWS: Labels = {0: 0}
_BY_ROW = ("self", "input", "grad_output", "grad_out", "indices", "mean", "rstd", "grid")


def _leading(count: int, arguments: Arguments, has_sums: bool = False) -> BatchingRule:
    """Return a batching rule that cuts the first `count` dimensions.

    With `has_sums`, the results after the first are sums over those dimensions.
    """
    labels, names = _same(range(count)), (*_BY_ROW, "N", "input_size")
    inputs = _alike((name for name in names if arguments.get(name) is not None), labels)
    return BatchingRule(inputs, [labels, {}], _add) if has_sums else BatchingRule(inputs, [labels])


@_rule(
    "convolution native_group_norm grid_sampler_2d grid_sampler_2d_backward"
    " max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward"
    " max_pool3d_with_indices max_pool3d_with_indices_backward avg_pool3d avg_pool3d_backward"
    " _adaptive_avg_pool2d _adaptive_avg_pool2d_backward reflection_pad2d"
    " reflection_pad2d_backward upsample_nearest2d upsample_nearest2d_backward upsample_bilinear2d"
    " upsample_bilinear2d_backward upsample_bicubic2d upsample_bicubic2d_backward"
    " upsample_trilinear3d upsample_trilinear3d_backward upsample_nearest3d"
    " upsample_nearest3d_backward upsample_nearest1d upsample_nearest1d_backward"
)
def _by_row(arguments: Arguments) -> BatchingRule:
    return _leading(1, arguments)


@_rule("convolution_backward native_group_norm_backward")
def _by_row_with_weights(arguments: Arguments) -> BatchingRule:
    return _leading(1, arguments, has_sums=True)


@_rule("pixel_shuffle pixel_unshuffle")
def _shuffle(arguments: Arguments) -> BatchingRule:
    return _leading(_rank(arguments["self"]) - 3, arguments)


@_rule("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _layer_norm(arguments: Arguments) -> BatchingRule:
    count = _rank(arguments["input"]) - len(arguments["normalized_shape"])
    return _leading(count, arguments, has_sums="grad_out" in arguments)


@_rule("native_batch_norm native_batch_norm_backward")
def _batch_norm_with_fixed_statistics(arguments: Arguments) -> BatchingRule | None:
    if arguments.get("training") or arguments.get("train"):
        return None
    labels = _all_but(_rank(arguments["input"]), 1)
    if "grad_out" in arguments:
        return BatchingRule(_alike(("input", "grad_out"), labels), [labels, {}], _add)
    return BatchingRule({"input": labels}, [labels, None])


@_rule("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward")
def _nll_loss(arguments: Arguments) -> BatchingRule | None:
    reduction, is_backward = arguments["reduction"], "grad_output" in arguments
    if _rank(arguments["self"]) < 2 or (reduction == MEAN and not is_backward):
        return None
    scores = _all_but(_rank(arguments["self"]), 1)
    targets = {label: at for at, label in enumerate(scores)}
    inputs = {"self": scores, "target": targets}
    if is_backward:  # A mean's denominator is an argument here.
        gradient = {"grad_output": targets} if reduction == NO_REDUCTION else {}
        return BatchingRule(inputs | gradient, [scores])
    if reduction == SUM:
        return BatchingRule(inputs, [{}], _add)
    return BatchingRule(inputs, [targets, None])


@_rule(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention"
    " _scaled_dot_product_flash_attention_for_cpu_backward"
    " _scaled_dot_product_efficient_attention_backward"
)
def _attention(arguments: Arguments) -> BatchingRule | None:
    if arguments["dropout_p"]:
        return None
    ranks = {name: rank for name, rank in _tensors(arguments).items() if rank > 2}
    if any(rank != 4 for name, rank in ranks.items() if name != "logsumexp"):
        return None
    # The efficient kernel ends with a seed and an offset, or with its mask's gradient.
    last = _ROWS if "grad_input_mask" in arguments or "grad_out" in arguments else None
    return BatchingRule(_alike(ranks, _ROWS), [_ROWS, _ROWS, last], broadcasts=True)


# Lookups


@_rule("embedding")
def _embedding(arguments: Arguments) -> BatchingRule:
    labels = _same(range(_rank(arguments["indices"])))
    return BatchingRule({"indices": labels}, [labels])


@_rule("embedding_dense_backward")
def _embedding_backward(arguments: Arguments) -> BatchingRule | None:
    labels = _same(range(_rank(arguments["indices"])))
    rule = BatchingRule(_alike(("grad_output", "indices"), labels), [{}], _add)
    return None if arguments["scale_grad_by_freq"] else rule


@_rule("index_select")
def _index_select(arguments: Arguments) -> BatchingRule | None:
    rank = _rank(arguments["self"])
    if not rank or _rank(arguments["index"]) != 1:
        return None
    inputs = {"self": _all_but(rank, arguments["dim"]), "index": {arguments["dim"] % rank: 0}}
    return BatchingRule(inputs, [_same(range(rank))])


@_rule("index_add")
def _index_add(arguments: Arguments) -> BatchingRule:
    labels = _all_but(_rank(arguments["self"]), arguments["dim"])
    return BatchingRule(_alike(("self", "source"), labels), [labels])


@_rule("index")
def _index(arguments: Arguments) -> BatchingRule | None:
    """Return the batching rule for `x[rows]` and `x[:, rows]`, with one integer index."""
    *skipped, index = arguments["indices"]
    if any(skipped) or index is None or index.layout.dtype in (torch.bool, torch.uint8):
        return None
    dim, count, rank = len(skipped), _rank(index), _rank(arguments["self"])
    source = _same(range(dim)) | {later + count - 1: later for later in range(dim + 1, rank)}
    inputs = {"self": source, "indices": {dim + at: at for at in range(count)}}
    return BatchingRule(inputs, [_same(range(rank - 1 + count))])
