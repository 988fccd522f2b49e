"""How TensorFlow's operations run on a chunk. One that is not listed gets all the rows."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from memguard_callbacks.graph_engine import batching
from memguard_callbacks.graph_engine.batching import AxisChoices
from memguard_callbacks.graph_engine.program import SUMMED, Axis, Fusion, Shape
from memguard_callbacks.graph_engine.tensorflow.inference import Facts
from memguard_callbacks.graph_engine.tensorflow.rng import COUNTED_DRAWS

_ELEMENTWISE = batching.names(
    """Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor
    Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan
    Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual
    Identity Imag IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Lgamma Log Log1p
    LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow
    Real RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint Round Rsqrt
    RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad
    Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference Sub Tan Tanh TanhGrad Xdivy
    Xlog1py Xlogy ZerosLike"""
)
_REDUCTIONS = batching.names("""All Any ArgMax ArgMin Max Mean Min Prod Sum""")
_COSTLY = batching.names("Div DivNoNan Erf Erfc Exp Log Log1p Pow RealDiv Sigmoid Softplus Tanh")
_LAYOUTS = batching.names("BiasAdd BroadcastTo Fill Select Tile")
_CUDNN = ("CudnnRNNV3", "CudnnRNNBackpropV3")
CUDNN_RESERVE = 6
"""What cuDNN's RNN keeps for backward, its gates and cells, as a multiple of its output."""
RESHAPES = ("Reshape", "Squeeze", "ExpandDims")

# Those whose batch is on axis 0. For each input and output: "r" has rows, "+" sums over them.
_BATCH_FIRST = {
    name: pattern
    for pattern, names in {
        "r:r": """AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative
            ExtractImagePatches LRN MaxPool MaxPool3D ResizeBicubic ResizeBilinear
            ResizeNearestNeighbor ResizeNearestNeighborGrad SpaceToDepth""",
        "-r:r": "AvgPoolGrad AvgPool3DGrad",
        "rr:r": "ResizeBicubicGrad ResizeBilinearGrad",
        "rrr:r": "LRNGrad MaxPoolGrad MaxPool3DGrad",
        "--r:r": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
        "r-r:+": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
        "rr:rr": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    }.items()
    for name in names.split()
}
SHAPE_INPUTS = {
    **{name: 0 for name, pattern in _BATCH_FIRST.items() if pattern.startswith("-")},
    **dict.fromkeys(("Fill", "StridedSliceGrad"), 0),
    "BroadcastTo": 1,
    "Slice": 2,
}
"""For each operation that is told its output's shape, which input that is."""
ELEMENT_SHAPE_INPUTS = {
    **dict.fromkeys(("EmptyTensorList", "TensorListReserve"), 0),
    **dict.fromkeys(("TensorListFromTensor", "TensorListPopBack", "TensorListStack"), 1),
    "TensorListGetItem": 2,
}
# A list counts as its elements stacked. For each input and output: "l" is one, "e" an element.
_LISTS = {
    "EmptyTensorList": ":l",
    "TensorListReserve": ":l",
    "TensorListFromTensor": "l:l",
    "TensorListStack": "l:l",
    "TensorListGetItem": "l:e",
    "TensorListSetItem": "l-e:l",
    "TensorListPushBack": "le:l",
    "TensorListPopBack": "l:le",
    "TensorListLength": "l:",
    "TensorListElementShape": "l:",
}
_MOST_AXES = 6


def is_pure(op: tf.Operation) -> bool:
    """Return whether `op` is safe to run again. cuDNN's RNN is, unless it has dropout."""
    return not op.op_def.is_stateful or (op.type in _CUDNN and not op.get_attr("dropout"))


def fusion(name: str) -> Fusion:
    if name in RESHAPES:
        return Fusion.VIEW
    if name in _ELEMENTWISE or name in _LAYOUTS:
        return Fusion.COSTLY if name in _COSTLY else Fusion.CHEAP
    return Fusion.REDUCTION if name in _REDUCTIONS or name == "BiasAddGrad" else Fusion.NONE


def linear_in(op: tf.Operation) -> Sequence[int]:
    if op.type in ("Add", "AddN", "AddV2", "Pack"):
        return range(len(op.inputs))
    if op.type in (*RESHAPES, "Identity", "Neg", "Pad", "Sum", "Transpose"):
        return [0]
    if op.type == "Cast" and op.outputs[0].dtype.is_floating:
        return [0]
    return {"ConcatV2": range(len(op.inputs) - 1), "StridedSliceGrad": [4]}.get(op.type, ())


def axes_of(op: tf.Operation, given: Sequence[Facts], made: Sequence[Shape | None]) -> AxisChoices:
    """List the batching rules of an operation.

    Args:
        given: What is known of its inputs.
        made: The shapes of its outputs.
    """
    name = op.type
    if name in _LISTS:
        return _patterned(_LISTS[name], [{"l": at + 1, "e": at} for at in range(_MOST_AXES)])
    if name in ("AddN", "Identity", "ZerosLike") and op.outputs[0].dtype == tf.variant:
        return batching.along_others(len(op.inputs), 1, _MOST_AXES, [0])
    if name.startswith("FusedBatchNorm") and not op.get_attr("is_training"):
        return _patterned("rr:r++" if "Grad" in name else "r:r", [{"r": 0, "+": SUMMED}])
    if name in _CUDNN:
        return _recurrence(op)
    inputs = [facts.shape for facts in given if facts.shape is not None]
    if not made or None in made or len(inputs) < len(given):
        return ()
    output = made[0] or ()

    def ints(index: int) -> list[int]:
        if (numbers := given[index].numbers) is None:
            raise LookupError(index)
        return list(map(int, numbers))

    try:
        return list(_axes_of(op, inputs, output, ints))
    except LookupError:  # An axis is known only when the step runs.
        return ()


def _axes_of(
    op: tf.Operation, inputs: list[Shape], output: Shape, ints: Callable[[int], list[int]]
) -> AxisChoices:
    name, rank = op.type, len(output)
    if name in _ELEMENTWISE or (name == "Select" and inputs[0] in ((), output)):
        return batching.elementwise(inputs, [output])
    if name in _BATCH_FIRST:
        return _patterned(_BATCH_FIRST[name], [{"r": 0, "+": SUMMED}])
    if name in _REDUCTIONS:
        adds = name == "Sum" or (name == "Mean" and op.outputs[0].dtype.is_floating)
        return batching.reduction(len(inputs[0]), ints(1), adds, keeps_axes=rank == len(inputs[0]))
    if name in RESHAPES:
        return batching.reshaping(inputs[0], output)
    if name in ("BiasAdd", "BiasAddGrad"):
        features = -1 if op.get_attr("data_format") == b"NHWC" else 1
        others = batching.along_others(1, 1, len(inputs[0]), [features])
        return others if name == "BiasAdd" else [(given, [SUMMED]) for given, _ in others]
    if name in ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"):
        return _matrix_product(op, inputs, rank)
    if name == "Einsum":
        given, made = op.get_attr("equation").decode().split("->")
        names = map(_axis_names, given.split(","), inputs)
        return batching.product(inputs, list(names), _axis_names(made, output))
    if name in ("Softmax", "LogSoftmax", "TopKV2", "RFFT", "IRFFT"):
        return batching.along_others(1, len(op.outputs), rank, [-1])
    if name in ("Cumsum", "Cumprod", "ReverseV2"):
        return batching.along_others(1, 1, rank, ints(1))
    if name in ("Pad", "PadV2", "MirrorPad", "MirrorPadGrad", "Slice"):
        return batching.along_others(1, 1, rank, batching.differing(inputs[0], output))
    if name == "Tile":
        sizes = enumerate(inputs[0])
        return [([None if n == 1 else a], [a]) for a, n in sizes if n in (1, output[a])]
    if name == "BroadcastTo":
        return batching.elementwise(inputs[:1], [output])
    if name == "Fill":
        return batching.along_others(0, 1, rank, ())
    if name in COUNTED_DRAWS:  # Only then are a chunk's numbers consecutive.
        return [([], [axis]) for axis in range(rank) if math.prod(output[:axis]) == 1]
    if name == "ReverseSequence":
        return [([op.get_attr("batch_dim"), 0], [op.get_attr("batch_dim")])]
    if name == "ImageProjectiveTransformV3":
        return [([0, None if inputs[1][0] == 1 else 0], [0])]
    if name == "Transpose":
        return [([source % rank], [axis]) for axis, source in enumerate(ints(1))]
    if name == "ConcatV2":
        return batching.along_others(len(inputs) - 1, 1, rank, ints(-1))
    if name == "Split":
        others = batching.along_others(1, len(op.outputs), rank, ints(0))
        return [([None, *given], made) for given, made in others]
    if name == "SplitV":
        return batching.along_others(1, len(op.outputs), rank, ints(2))
    if name == "Pack":
        return batching.stacking(len(inputs), rank - 1, op.get_attr("axis"))
    if name == "Unpack":
        return batching.inverse(batching.stacking(len(op.outputs), rank, op.get_attr("axis")))
    if name == "OneHot":
        return batching.stacking(1, rank - 1, op.get_attr("axis"))
    if name == "StridedSlice":
        return [([a], [b]) for a, b in _untouched(op, inputs[0], output, ints(3))]
    if name == "StridedSliceGrad":
        return [([*[None] * 4, b], [a]) for a, b in _untouched(op, output, inputs[4], ints(3))]
    if name == "GatherV2":
        return _gather(inputs, ints(2)[0], op.get_attr("batch_dims"))
    if name == "ResourceGather" and not op.get_attr("batch_dims"):
        return [([None, axis], [axis]) for axis in range(len(inputs[1]))]
    if name == "UnsortedSegmentSum":
        return [([axis, axis], [SUMMED]) for axis in range(len(inputs[1]))]
    return ()


def _patterned(pattern: str, meanings: list[dict[str, int]]) -> AxisChoices:
    given, made = pattern.split(":")
    return [(list(map(own.get, given)), list(map(own.get, made))) for own in meanings]


def _recurrence(op: tf.Operation) -> AxisChoices:
    """Return the batching rule of cuDNN's RNN, whose reserve spaces stay within a chunk."""
    rows = int(op.get_attr("time_major"))
    cell = {"c": rows} if op.get_attr("rnn_mode") == b"lstm" else {}
    meaning = {"r": rows, "n": 0, "+": SUMMED, **cell}
    return _patterned("rrc-n:rrcnn" if op.type == _CUDNN[0] else "rrc-nrrcrrcnn:rrc+", [meaning])


def _matrix_product(op: tf.Operation, inputs: list[Shape], rank: int) -> AxisChoices:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    names = [
        _axis_names("..." + (own[::-1] if op.get_attr(flag) else own), shape)
        for own, flag, shape in zip(("ij", "jk"), flags, inputs, strict=True)
    ]
    return batching.product(inputs, names, _axis_names("...ik", (1,) * rank))


def _axis_names(letters: str, shape: Shape) -> list[object]:
    """Name each axis. Those of an ellipsis are numbered from its end, as they broadcast."""
    before, _, after = letters.partition("...")
    return [*before, *range(len(before) + len(after) - len(shape), 0), *after]


def _untouched(
    op: tf.Operation, whole: Shape, part: Shape, strides: list[int]
) -> list[tuple[int, int]]:
    """Pair the axes that a strided slice takes as they are, before it and after it."""

    def has(mask: str, entry: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> entry & 1)

    entries = range(len(strides))
    unnamed = len(whole) - sum(not (has("new_axis", e) or has("ellipsis", e)) for e in entries)
    found, before, after = [], 0, 0
    for entry in entries:
        if has("ellipsis", entry):
            found += [(before + at, after + at) for at in range(unnamed)]
            before, after = before + unnamed, after + unnamed
        elif has("new_axis", entry):
            after += 1
        elif has("shrink_axis", entry):
            before += 1
        else:
            if has("begin", entry) and has("end", entry) and strides[entry] == 1:
                found.append((before, after))
            before, after = before + 1, after + 1
    return found + list(zip(range(before, len(whole)), range(after, len(part)), strict=True))


def _gather(inputs: list[Shape], along: int, batched: int) -> AxisChoices:
    table, indices = map(len, inputs[:2])
    along, batched = along % table, batched + indices if batched < 0 else batched
    for axis in range(table):
        on_indices: Axis = axis if axis < batched else None
        if axis != along:
            yield [axis, on_indices], [axis if axis < along else axis + indices - batched - 1]
    for axis in range(batched, indices):
        yield [None, axis], [along + axis - batched]
