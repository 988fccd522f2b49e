"""Shutting a TensorFlow TPU down and starting it again, which alone frees its compiled programs."""

import gc
from typing import Any

from memguard_callbacks.aliases import Array
from memguard_callbacks.folds.holders import places_by_variable
from memguard_callbacks.folds.reset import live_instances
from memguard_callbacks.frameworks import loaded, tensorflow
from memguard_callbacks.frameworks.keras import (
    is_tf_keras,
    loaded_keras,
    optimizer_state_of,
    weights_of,
)
from memguard_callbacks.probes.tensors import is_layer
from memguard_callbacks.tpu.errors import TpuError


def find_resolver() -> object | None:
    """Return the resolver of the open scope's TPU strategy, or of any that is alive, or None."""
    if not tensorflow.is_started():
        return None
    distribute = loaded("tensorflow").distribute
    for strategy in (distribute.get_strategy(), *reversed(live_instances(distribute.Strategy))):
        # One whose constructor raised has no `extended`.
        if hasattr(strategy, "extended") and tensorflow.tpu_resolver(strategy) is not None:
            return strategy.cluster_resolver
    return None


def restart(resolver: object) -> tuple[bool, str]:
    """Restart the TPU. Return whether that was done, and a sentence for the user."""
    if names := _holders_of_bare_tpu_tensors():
        return False, (
            f"The TPU was not restarted, since that would destroy tensors held by "
            f"{', '.join(names)}. Copy them with `.numpy()` and delete them."
        )
    try:
        has_retired = _retire_keras_models()
    except Exception as error:
        raise TpuError(
            "The TPU was not restarted, since the weights of the models still held could not be "
            f"copied to the host. Delete those that you don't need. Cause: {error}"
        ) from error
    gc.collect()  # Variables must be freed while their TPU system exists.
    tpu = loaded("tensorflow").tpu.experimental
    try:
        tpu.shutdown_tpu_system(resolver)
        tpu.initialize_tpu_system(resolver)
    except Exception as error:
        raise TpuError(
            "The TPU could not be restarted between folds. The weights of models still held are "
            f"on the host: save them, then restart Python. Cause: {error}"
        ) from error
    moved = "; models still held keep their weights, on the host, but can't run"
    return True, f"The TPU was restarted{moved if has_retired else ''}."


def _retire_keras_models() -> bool:
    if not (keras := _keras_on_tensorflow()):
        return False
    from memguard_callbacks.adapters.keras.tensorflow.retired_models import retire, tpu_variables

    variables = tpu_variables(live_instances(keras.Variable))
    retire(variables, live_instances(keras.Layer))
    return bool(variables)


def _holders_of_bare_tpu_tensors() -> list[str]:
    """Name the variables whose TPU tensors a restart would destroy: all but Keras 3's weights."""
    tf = loaded("tensorflow")
    movable: set[int] = set()
    if keras := _keras_on_tensorflow():
        from memguard_callbacks.adapters.keras.tensorflow.retired_models import value_of

        for value in map(value_of, live_instances(keras.Variable)):
            movable.update(map(id, (value, *getattr(value, "values", ()))))

    def would_be_lost(thing: Array) -> bool:
        if is_layer(type(thing)) and is_tf_keras(thing):
            return any(map(would_be_lost, weights_of(thing) + optimizer_state_of(thing)))
        is_data = tensorflow.is_tensor(type(thing)) and thing.dtype not in (tf.resource, tf.variant)
        return is_data and id(thing) not in movable and tensorflow.is_on_tpu(thing)

    return [
        f"`{variable}`"
        for variable, places in places_by_variable()
        if any(would_be_lost(place.value) for place in places)
    ]


def _keras_on_tensorflow() -> Any:
    keras = loaded_keras()
    return keras if keras and keras.backend.backend() == "tensorflow" else None
