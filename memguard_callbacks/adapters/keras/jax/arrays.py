"""The arrays that Keras hands to a step on JAX: its state, and the batches of one execution."""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse
from keras.src.trainers.data_adapters import data_adapter_utils

from memguard_callbacks.adapters.keras.engine import signature
from memguard_callbacks.aliases import Array, Batch
from memguard_callbacks.graph_engine.jax import devices
from memguard_callbacks.recovery.arrays import Arrays

State: TypeAlias = Sequence[list[jax.Array]]
"""A list for each of the step's `GROUPS` of variables."""

GROUPS = {
    "train": ("trainable", "non_trainable", "optimizer", "metrics"),
    "test": ("trainable", "non_trainable", "metrics"),
    "predict": ("trainable", "non_trainable"),
}

# Where this exists, the batches of one execution arrive stacked, or in a list of this type.
BatchList = getattr(data_adapter_utils, "PartialBatchList", None)
_SHAPE_AND_TYPE = attrgetter("aval.shape", "aval.dtype")  # The array's own are slow.


class JaxArrays(Arrays):
    def take(self, array: Array, rows: Sequence[int]) -> Array:
        if isinstance(array, sparse.BCOO) and not isinstance(rows, range):
            return self.join([array[row : row + 1] for row in rows])
        if devices.is_spread(array):
            # By way of the host: slicing on the devices would gather the batch on each of them.
            return devices.placed_like(super().take(np.asarray(array), rows), array)
        if devices.is_cheaper_to_cut_on_host(array, rows):
            place = array.sharding if array.committed else None
            return jax.device_put(super().take(np.asarray(array), rows), place)
        return super().take(array, rows)

    def join(self, arrays: list[Array]) -> Array:
        if isinstance(arrays[0], sparse.BCOO):
            return sparse.bcoo_concatenate(arrays, dimension=0)
        if devices.is_spread(arrays[0]):
            return devices.placed_like(np.concatenate(arrays), arrays[0])
        return jnp.concatenate(arrays)


def quick_signature(batch: Batch) -> Hashable:
    """Return a batch's shapes and dtypes as a key, faster than `signature` does."""
    leaves, structure = jax.tree_util.tree_flatten(batch)
    try:
        return structure, *map(_SHAPE_AND_TYPE, leaves)
    except AttributeError:  # Not all of it is on the device.
        return signature(batch)


def unstacked(fetched: list[Batch]) -> list[Batch]:
    if BatchList is None:
        return fetched
    if isinstance(stack := fetched[0], BatchList):
        return list(stack)
    count = len(jax.tree.leaves(stack)[0])
    return [jax.tree.map(lambda x, i=i: x[i], stack) for i in range(count)]
