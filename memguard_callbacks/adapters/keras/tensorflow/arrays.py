"""Cuts and joins TensorFlow's tensors: dense, ragged and sparse."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from memguard_callbacks.adapters.keras.tensorflow.replicas import Replicas
from memguard_callbacks.aliases import Array, Batch
from memguard_callbacks.recovery.arrays import Arrays


class TensorFlowArrays(Arrays):
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas

    def shards(self, data: Batch) -> list[Batch]:
        return self._replicas.split(data)

    def take(self, array: Array, rows: Sequence[int]) -> Array:
        if isinstance(array, tf.SparseTensor):
            spans = [rows] if isinstance(rows, range) else [range(row, row + 1) for row in rows]
            return self.join([_sparse_rows(array, span) for span in spans or [range(0)]])
        with tf.device(getattr(array, "device", None)):  # The whole may not fit on the GPU.
            return tf.gather(array, np.array(rows, np.int32))

    def join(self, arrays: list[Array]) -> Array:
        if isinstance(arrays[0], tf.SparseTensor):
            return tf.sparse.concat(0, arrays)
        with tf.device(getattr(arrays[0], "device", None)):
            return tf.concat(arrays, 0)

    def numel(self, array: Array) -> int:
        if isinstance(array, tf.RaggedTensor):
            array = array.flat_values
        return super().numel(array)


def _sparse_rows(array: Array, rows: range) -> tf.SparseTensor:
    rest = list(array.dense_shape[1:])
    return tf.sparse.slice(array, [rows.start] + [0] * len(rest), [len(rows), *rest])


def is_dense(batch: Batch) -> bool:
    """Return whether a batch has only dense, non-string tensors, so shapes give its size."""
    return all(isinstance(x, tf.Tensor) and x.dtype != tf.string for x in tf.nest.flatten(batch))


def without_optionals(batch: Batch) -> Batch:
    """Put None back where Keras has passed it through `tf.data` as an empty optional."""
    optional = (tf.experimental.Optional, tf.OptionalSpec)
    if not any(isinstance(x, optional) for x in tf.nest.flatten(batch)):
        return batch
    return tf.nest.map_structure(lambda x: None if isinstance(x, optional) else x, batch)
