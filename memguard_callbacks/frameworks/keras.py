"""Keras 3 and tf-keras, which can be loaded side by side. Nothing here imports either."""

import math
from typing import Any

from memguard_callbacks.frameworks import Buffer, loaded, tensorflow, torch


def loaded_keras() -> Any:
    """Return Keras 3 if it has been imported, else None."""
    keras = loaded("keras")
    return keras if hasattr(keras, "Operation") else None


def loaded_tf_keras() -> Any:
    tf_keras = loaded("tf_keras")
    return tf_keras if hasattr(tf_keras, "Model") else None


def loaded_libraries() -> list[Any]:
    return [library for library in (loaded_keras(), loaded_tf_keras()) if library]


def is_tf_keras(layer: object) -> bool:
    tf_keras = loaded_tf_keras()
    return tf_keras is not None and isinstance(layer, tf_keras.layers.Layer)


def callbacks_of_class(name: str, callbacks: list[Any]) -> list[Any]:
    kinds = tuple(getattr(library.callbacks, name) for library in loaded_libraries())
    return [callback for callback in callbacks if isinstance(callback, kinds)]


def library_of(model: object) -> Any:
    return loaded_tf_keras() if is_tf_keras(model) else loaded_keras()


def built_weights(layer: Any) -> list[Any]:
    """List the weights that a layer or a model has so far."""
    try:
        return layer.weights
    except ValueError:  # A model of tf-keras that isn't built, whose layers may be.
        return [weight for inner in layer.layers for weight in built_weights(inner)]


def weights_of(layer: Any) -> list[Any]:
    """List a layer's or a model's weights, with each shard by itself."""
    return _shards(built_weights(layer))


def optimizer_state_of(layer: Any) -> list[Any]:
    """List the variables of a compiled model's optimizer."""
    variables = getattr(getattr(layer, "optimizer", None), "variables", [])
    return _shards(variables() if callable(variables) else variables)


def buffer(variable: Any) -> Buffer:
    """Describe the memory of a variable of either Keras. Reads no values."""
    if tensorflow.is_tensor(type(variable)):
        return tensorflow.buffer(variable)
    backend = loaded_keras().backend.backend()
    if backend != "jax":
        return (torch if backend == "torch" else tensorflow).buffer(variable.value)
    # During a fit its array is with the trainer.
    size = math.prod(variable.shape) * loaded("numpy").dtype(variable.dtype).itemsize
    return Buffer(id(variable), size, None if loaded("jax").default_backend() == "cpu" else 0)


def _shards(variables: list[Any]) -> list[Any]:
    return [shard for variable in variables for shard in getattr(variable, "variables", [variable])]
