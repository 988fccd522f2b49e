"""Feeds NumPy arrays batch by batch, where Keras's copy of the whole data set doesn't fit.

Keras makes that copy before it calls any callback, so the patch is there from the first guard on.
It acts only in a guarded call.
"""

import functools
import sys
import weakref
from contextlib import ExitStack

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from memguard_callbacks.adapters.keras import loop, other_calls
from memguard_callbacks.aliases import Batch
from memguard_callbacks.causes.stack import callers
from memguard_callbacks.dual_callback import DualCallback
from memguard_callbacks.events import log_errors
from memguard_callbacks.graph_engine.tensorflow.program import is_on_cpu
from memguard_callbacks.patching import Function, patch, replaced
from memguard_callbacks.recovery.errors import oom_resource_of, release
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import format_size

_lasting_patch = ExitStack()
_untold: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    _lasting_patch.enter_context(patch(ArrayDataAdapter, "get_tf_dataset", _dataset))


def announce(run: Run, model: keras.Model, phase: str) -> None:
    """Record an event if the model's data is being fed from the host."""
    if size := _untold.pop(model, 0):
        message = (
            f"a copy of the data set ({format_size(size)}) didn't fit, so it is fed in batches."
        )
        resource = "host_memory" if is_on_cpu() else "device_memory"
        run.record_once("data set", "offload", message, phase=phase, resource=resource)


def _dataset(original: Function, adapter: ArrayDataAdapter) -> tf.data.Dataset:
    model, size, room = None, 0, 0.0
    with log_errors("measuring a data set"):
        arrays = keras.tree.flatten(adapter._inputs)
        if all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in arrays):
            size, room = sum(array.nbytes for array in arrays), HostLimit(None).room()
            model = _guarded_model()
    if model is None:
        return original(adapter)
    if size <= room or not is_on_cpu():
        try:
            return original(adapter)
        except Exception as error:
            if not oom_resource_of(error):
                raise
            release(error)
    _untold[model] = size
    return _fed_in_batches(original, adapter)


def _guarded_model() -> keras.Model | None:
    names = next((f.f_locals for f in callers(sys._getframe()) if loop.is_keras_own(f)), {})
    given = getattr(names.get("callbacks"), "callbacks", names.get("callbacks"))
    has_guard = any(isinstance(x, DualCallback) for x in keras.tree.flatten(given))
    return (
        names["self"] if names and (has_guard or other_calls.is_protected(names["self"])) else None
    )


def _fed_in_batches(original: Function, adapter: ArrayDataAdapter) -> tf.data.Dataset:
    """Have Keras shuffle and batch the rows' numbers, and look the rows up on the host."""
    inputs = adapter._inputs
    with replaced(adapter, "_inputs", keras.tree.map_structure(lambda x: x[:1], inputs)):
        specs = original(adapter).element_spec
    arrays, kinds = keras.tree.flatten(inputs), keras.tree.flatten(specs)
    with replaced(adapter, "_inputs", np.arange(len(arrays[0]))):
        numbers = original(adapter)

    def look_up(rows: np.ndarray) -> list[np.ndarray]:
        pairs = zip(arrays, kinds, strict=True)
        return [np.asarray(array[rows], kind.dtype.as_numpy_dtype) for array, kind in pairs]

    def batch(rows: tf.Tensor) -> Batch:
        found = tf.numpy_function(look_up, [rows], [kind.dtype for kind in kinds], stateful=False)
        shaped = map(tf.ensure_shape, tf.nest.flatten(found), (kind.shape for kind in kinds))
        return keras.tree.pack_sequence_as(specs, list(shaped))

    return numbers.map(tf.autograph.experimental.do_not_convert(batch)).prefetch(1)
