"""Works out, for one batch, the sizes that a graph leaves open.

Tracing the step again for that batch would run the user's Python again, and could give another
program: Keras's own code asks whether a size is known. So the sizes are inferred from the graph.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.tensor_util import try_evaluate_constant

from memguard_callbacks.graph_engine.program import MOST_CONSTANT_ELEMENTS, Shape

_OF_THE_OLD_GRAPH = ("_class", "_output_shapes")


class Facts(NamedTuple):
    """What is sure about a tensor before the step runs. None stands for what is not.

    Attributes:
        numbers: Its elements, if it is small.
        length, item: Of a list: how many items it has, and what holds for all of them.
        is_blank: Of a list: no item has been put in it.
    """

    shape: Shape | None = None
    numbers: tuple[float, ...] | None = None
    length: int | None = None
    item: "Facts | None" = None
    is_blank: bool = False

    def meet(self, other: "Facts") -> "Facts":
        """Return the facts that hold for both this tensor and `other`."""
        if self.is_blank or other.is_blank:
            item = other.item if self.is_blank else self.item
        else:
            item = self.item.meet(other.item) if self.item and other.item else None
        shape = self.shape if self.shape == other.shape else None
        return Facts(
            shape,
            self.numbers if shape is not None and self.numbers == other.numbers else None,
            self.length if self.length == other.length else None,
            item,
            self.is_blank and other.is_blank,
        )


def declared(tensor: tf.Tensor) -> Facts:
    is_array = tensor.dtype not in (tf.variant, tf.resource)
    shape = tensor.shape
    return Facts(tuple(shape.as_list()) if is_array and shape.is_fully_defined() else None)


def copy_of(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Add the same operation, with other inputs, to the default graph."""
    attributes = {k: v for k, v in op.node_def.attr.items() if k not in _OF_THE_OLD_GRAPH}
    dtypes = [tensor.dtype for tensor in op.outputs]
    return tf.compat.v1.get_default_graph().create_op(op.type, inputs, dtypes, attrs=attributes)


class Inference:
    """Asks TensorFlow's own shape functions and kernels, by way of a graph that never runs."""

    def __init__(self) -> None:
        self._graph = tf.Graph()
        self._answers: dict[Hashable, list[Facts]] = {}

    def outputs_of(self, op: tf.Operation, inputs: Sequence[Facts]) -> list[Facts]:
        """Infer the outputs of an operation that has no graph inside it."""
        found = list(map(declared, op.outputs))
        if op.type == "Const":
            return [_of_constant(op.outputs[0], found[0])]
        if op.type in ("Shape", "ShapeN"):
            pairs = zip(inputs, found, strict=True)
            return [own if x.shape is None else Facts((len(x.shape),), x.shape) for x, own in pairs]
        if op.type in ("Size", "Rank") and (shape := inputs[0].shape) is not None:
            return [Facts((), (math.prod(shape) if op.type == "Size" else len(shape),))]
        if op.type == "ResourceGather" and found[0].shape is None:
            return [_gathered(op, inputs[1])]
        if any(tensor.dtype in (tf.variant, tf.resource) for tensor in (*op.inputs, *op.outputs)):
            return _of_list_operation(op.type, inputs, found) or found
        is_constant = all(x.numbers is not None for x in inputs) and not op.op_def.is_stateful
        is_constant = is_constant and "Random" not in op.type
        if not found or not (is_constant or any(x.shape is None for x in found)):
            return found
        attributes = frozenset((k, v.SerializeToString()) for k, v in op.node_def.attr.items())
        partial = (x.shape is None and str(t.shape) for x, t in zip(inputs, op.inputs, strict=True))
        if (key := (op.type, attributes, *inputs, *partial)) not in self._answers:
            self._answers[key] = self._ask(op, inputs, is_constant)
        pairs = zip(self._answers[key], found, strict=True)
        return [own if answer.shape is None else answer for answer, own in pairs]

    def _ask(self, op: tf.Operation, inputs: Sequence[Facts], is_constant: bool) -> list[Facts]:
        with self._graph.as_default():
            try:
                outputs = copy_of(op, list(map(_stand_in, inputs, op.inputs))).outputs
            except ValueError:  # It is in a branch that this batch doesn't take.
                return [Facts()] * len(op.outputs)
        return [_of_constant(x, declared(x)) if is_constant else declared(x) for x in outputs]


def as_constant(facts: Facts, dtype: tf.DType) -> tf.Tensor:
    return tf.constant(np.array(facts.numbers, dtype.as_numpy_dtype).reshape(facts.shape))


def _stand_in(facts: Facts, tensor: tf.Tensor) -> tf.Tensor:
    if facts.numbers is not None:
        return as_constant(facts, tensor.dtype)
    shape = tensor.shape if facts.shape is None else facts.shape
    return tf.compat.v1.placeholder(tensor.dtype, shape)


def _of_constant(tensor: tf.Tensor, facts: Facts) -> Facts:
    is_number = tensor.dtype.is_integer or tensor.dtype in (tf.bool, tf.float32, tf.float64)
    if not is_number or math.prod(facts.shape or ()) > MOST_CONSTANT_ELEMENTS:
        return facts
    is_literal = tensor.op.type == "Const"
    value = tf.get_static_value(tensor) if is_literal else try_evaluate_constant(tensor)
    if value is None or np.isnan(value).any():
        return facts
    return Facts(np.shape(value), tuple(np.ravel(value).tolist()))


def _gathered(op: tf.Operation, indices: Facts) -> Facts:
    shape = op.outputs[0].shape
    if indices.shape is None or shape.rank is None:
        return Facts()
    rest = shape[len(indices.shape) :]
    return Facts((*indices.shape, *rest)) if rest.is_fully_defined() else Facts()


def _of_list_operation(name: str, inputs: Sequence[Facts], found: list[Facts]) -> list[Facts]:
    """Infer the outputs of a TensorList operation, in which a loop gathers its results."""
    first = inputs[0] if inputs else Facts()
    item = first.item if first.item and first.item.shape is not None else None
    if name == "EmptyTensorList":
        return [Facts(is_blank=True)]
    if name == "TensorListReserve":
        return [
            Facts(length=int(inputs[1].numbers[0]) if inputs[1].numbers else None, is_blank=True)
        ]
    if name == "TensorListFromTensor" and first.shape:
        return [Facts(length=first.shape[0], item=Facts(first.shape[1:]))]
    if name == "TensorListPushBack":
        return [first.meet(Facts(item=inputs[1]))]
    if name == "TensorListSetItem":  # The items that are never set are zeros.
        return [first.meet(Facts(length=first.length, item=Facts(inputs[2].shape)))]
    if name == "TensorListPopBack":
        return [first._replace(length=None), item or found[1]]
    if name == "TensorListGetItem" and item:
        return [Facts(item.shape)]
    if name == "TensorListStack" and item and first.length is not None:
        return [Facts((first.length, *(item.shape or ())))]
    if name in ("ZerosLike", "AddN"):
        return [first._replace(item=item and Facts(item.shape))]
    return []
