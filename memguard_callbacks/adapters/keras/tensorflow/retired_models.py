"""Keras models that outlive a restart of their TensorFlow TPU: weights on the host, no running."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import keras
import tensorflow as tf

from memguard_callbacks.frameworks.tensorflow import is_on_tpu

_MODEL_ENTRY_POINTS = (
    "fit",
    "evaluate",
    "predict",
    "train_on_batch",
    "test_on_batch",
    "predict_on_batch",
)


def tpu_variables(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    return [v for v in variables if (value := value_of(v)) is not None and is_on_tpu(value)]


def value_of(variable: keras.Variable) -> tf.Variable | None:
    """Return the `tf.Variable` in a Keras variable, or None before it is initialised."""
    return getattr(variable, "_value", None)


def retire(variables: list[keras.Variable], layers: Iterable[keras.Layer]) -> None:
    """Move the variables to the host, and stop their layers from running.

    All copies are made before anything changes, so a failure leaves the models as they were.
    """
    # A `strategy.scope()` may be open around the fold loop; another thread is outside it.
    with ThreadPoolExecutor(1) as outside_any_scope:
        copies = list(outside_any_scope.map(_copy_to_host, variables))
    moved = set(map(id, variables))
    # A layer whose constructor raised may have no variables to list.
    built = (layer for layer in layers if getattr(layer, "built", False))
    retired = [layer for layer in built if moved.intersection(map(id, layer.variables))]
    for variable, copy in zip(variables, copies, strict=True):
        variable._value = copy
    models = [layer for layer in retired if isinstance(layer, keras.Model)]
    # Through `vars`, so that Keras neither tracks nor saves these.
    for layer in retired:
        vars(layer)["call"] = _refuse
    for model in models:
        vars(model).update(dict.fromkeys(_MODEL_ENTRY_POINTS, _refuse))
        vars(model).update(train_function=None, test_function=None, predict_function=None)


def _copy_to_host(variable: keras.Variable) -> tf.Variable:
    value = variable.numpy()
    with tf.device("CPU:0"):
        return tf.Variable(value, trainable=variable.trainable, name=variable.name)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "This model can't run: it belongs to an earlier fold, and MemGuard has restarted the TPU "
        "since. Its weights are safe on the host, and `get_weights`, `save_weights` and `save` "
        "work. To use them, build the model again inside `strategy.scope()` and call "
        "`new_model.set_weights(old_model.get_weights())`."
    )
