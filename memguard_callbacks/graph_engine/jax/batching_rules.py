"""How JAX's primitives run on a chunk. One that is not listed gets all the rows."""

import string
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.extend import core

from memguard_callbacks.graph_engine import batching
from memguard_callbacks.graph_engine.batching import AxisChoices
from memguard_callbacks.graph_engine.program import SUMMED, Fusion, Shape

Parameters: TypeAlias = Mapping[str, Any]

_ELEMENTWISE = batching.names(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p
    logistic lt max min mul name ne neg nextafter not one_minus_square or polygamma pow real
    reduce_precision rem round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan
    tanh xor"""
)
_REDUCTIONS = batching.names(
    """argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"""
)
_COSTLY = batching.names("div erf erfc exp log log1p logistic pow tanh")
_WINDOWS = ("reduce_window_", "select_and_scatter_add", "select_and_gather_add")
# The parameter that lists the axes along which a primitive works.
_ALONG = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "rev": "dimensions",
    "top_k": "axis",
}
SHAPE_PARAMETERS = {
    "broadcast_in_dim": "shape",
    "dynamic_slice": "slice_sizes",
    "reshape": "new_sizes",
}
"""For each primitive that is told its output's shape, which parameter that is."""
_LINEAR = batching.names("broadcast_in_dim neg reduce_sum reshape squeeze transpose")


def linear_in(equation: core.JaxprEqn) -> Sequence[int]:
    name = equation.primitive.name
    if name in ("add", "add_any", "concatenate", "stack"):
        return range(len(equation.invars))
    if name == "convert_element_type":
        return [0] if jnp.issubdtype(equation.params["new_dtype"], jnp.floating) else []
    if name == "pad":
        return [0] if getattr(equation.invars[1], "val", None) == 0 else []
    return [0] if name in _LINEAR else []


def fusion(name: str) -> Fusion:
    if name in ("reshape", "squeeze"):
        return Fusion.VIEW
    if name in _ELEMENTWISE or name == "broadcast_in_dim":
        return Fusion.COSTLY if name in _COSTLY else Fusion.CHEAP
    return Fusion.REDUCTION if name in _REDUCTIONS else Fusion.NONE


def axes_of(name: str, given: Parameters, inputs: list[Shape], outputs: list[Shape]) -> AxisChoices:
    """List the batching rules of a primitive with these parameters and shapes."""
    rank = len(outputs[0])
    if name in _ELEMENTWISE or (name == "bitcast_convert_type" and inputs == outputs):
        return batching.elementwise(inputs, outputs)
    if name in _REDUCTIONS:
        return batching.reduction(len(inputs[0]), given["axes"], adds=name == "reduce_sum")
    if name in _ALONG:
        axes = given.get(_ALONG[name], -1)
        touched = list(axes) if isinstance(axes, tuple) else [axes]
        return batching.along_others(len(inputs), len(outputs), rank, touched)
    if name.startswith(_WINDOWS):
        keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
        touched = [a for key in keys for a, size in enumerate(given.get(key, ())) if size != 1]
        touched += [axis for axis, padding in enumerate(given["padding"]) if any(padding)]
        return batching.along_others(len(inputs), 1, rank, touched)
    if name == "squeeze" or (name == "reshape" and given["dimensions"] is None):
        return batching.reshaping(inputs[0], outputs[0])
    if name in ("slice", "dynamic_slice", "tile"):
        return batching.along_others(1, 1, rank, batching.differing(inputs[0], outputs[0]))
    if name == "dynamic_update_slice":
        return batching.along_others(2, 1, rank, batching.differing(*inputs[:2]))
    if name == "pad":
        padded = (axis for axis, padding in enumerate(given["padding_config"]) if any(padding))
        return batching.along_others(1, 1, rank, padded)
    if name == "transpose":
        return [([source], [axis]) for axis, source in enumerate(given["permutation"])]
    if name == "stack":
        return batching.stacking(len(inputs), rank - 1, given["axis"])
    if name == "unstack":
        return batching.inverse(batching.stacking(len(outputs), rank, given["axis"]))
    if name == "broadcast_in_dim":
        sources = {a: i for i, a in enumerate(given["broadcast_dimensions"]) if inputs[0][i] > 1}
        return [([sources.get(axis)], [axis]) for axis in range(rank)]
    if name == "dot_general":
        return _dot(given["dimension_numbers"], inputs)
    if name == "conv_general_dilated":
        return _convolution(given)
    if name == "gather":
        return _gather(given, inputs, rank)
    if name in ("scatter", "scatter-add"):
        return _scatter(given["dimension_numbers"], inputs, adds=name == "scatter-add")
    return ()


def _dot(
    numbers: tuple[tuple[Shape, Shape], tuple[Shape, Shape]], inputs: list[Shape]
) -> AxisChoices:
    contracted, batch = numbers
    left = list(string.ascii_lowercase[: len(inputs[0])])
    right = list(string.ascii_uppercase[: len(inputs[1])])
    for on_left, on_right in (*zip(*contracted, strict=True), *zip(*batch, strict=True)):
        right[on_right] = left[on_left]
    free = [name for name in (*left, *right) if (name in left) != (name in right)]
    return batching.product(inputs, [left, right], [*(left[axis] for axis in batch[0]), *free])


def _convolution(given: Parameters) -> AxisChoices:
    """Yield rules that cut a convolution's batch, or its features.

    In a kernel's gradient, the batch's rows take the place of the features.
    """
    images, kernel, result = given["dimension_numbers"]
    if given["batch_group_count"] == 1:
        yield [images[0]], [result[0]]
    if given["feature_group_count"] == 1:
        yield [images[1], kernel[1]], [SUMMED]


def _gather(given: Parameters, inputs: list[Shape], rank: int) -> AxisChoices:
    numbers, (table, indices) = given["dimension_numbers"], inputs
    batched = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    picked = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    for on_indices, axis in zip(range(len(indices) - 1), picked, strict=True):
        yield [batched.get(on_indices), on_indices], [axis]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(table)) if axis not in gone]
    for on_table, axis in zip(kept, numbers.offset_dims, strict=True):
        if (
            given["slice_sizes"][on_table] == table[on_table]
            and on_table not in numbers.start_index_map
        ):
            yield [on_table], [axis]


def _scatter(numbers: Any, inputs: list[Shape], adds: bool) -> AxisChoices:
    table, indices, updates = inputs
    batched = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    picked = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    for on_indices, axis in zip(range(len(indices) - 1), picked, strict=True):
        if adds or on_indices in batched:
            on_table = batched.get(on_indices, SUMMED)
            yield [on_table, on_indices, axis], [on_table]
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(table)) if axis not in gone]
    for on_table, axis in zip(kept, numbers.update_window_dims, strict=True):
        if (
            updates[axis] == table[on_table]
            and on_table not in numbers.scatter_dims_to_operand_dims
        ):
            yield [on_table, None, axis], [on_table]
