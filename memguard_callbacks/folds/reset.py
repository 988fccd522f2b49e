"""The reset between folds, for whichever frameworks are loaded.

A TensorFlow TPU is shut down and started again, which alone frees its compiled programs.
"""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from memguard_callbacks.adapters.lightning import folds as lightning
from memguard_callbacks.aliases import Array
from memguard_callbacks.events import log_errors
from memguard_callbacks.folds.holders import places_by_variable
from memguard_callbacks.frameworks import jax, loaded, tensorflow, torch, torch_xla
from memguard_callbacks.frameworks.keras import (
    is_tf_keras,
    loaded_keras,
    loaded_tf_keras,
    optimizer_state_of,
    weights_of,
)
from memguard_callbacks.frameworks.lightning import trainer_classes
from memguard_callbacks.probes.heap import collect_garbage, trim_heap
from memguard_callbacks.probes.tensors import is_layer
from memguard_callbacks.run import close_abandoned_runs
from memguard_callbacks.tpu import TpuError
from memguard_callbacks.tracebacks import forget_last_error

T = TypeVar("T")


def release_objects() -> list[str]:
    """Free what only caches, tracebacks and garbage hold. Return the steps that failed."""
    return _attempt(
        ("ending abandoned runs", close_abandoned_runs),
        ("forgetting the last error", forget_last_error),
        ("stopping Lightning's workers", _stop_leftover_workers),
        ("clearing JAX's caches", jax.clear_caches),
        ("clearing torch's compiled code", torch.clear_compiled_code),
        ("collecting garbage", collect_garbage),
        # After the garbage, so that only what is still in use is computed, or keeps its name.
        ("finishing torch_xla's pending work", torch_xla.finish_pending_work),
        ("clearing Keras's session", _clear_keras_session),
        ("clearing tf-keras's session", _clear_tf_keras_session),
    )


def return_memory() -> list[str]:
    """Give what the allocators have cached to the system. Return the steps that failed."""
    return _attempt(
        ("emptying torch's device cache", torch.empty_cache),
        ("trimming the C heap", trim_heap),
    )


def _live_instances(*classes: type[T]) -> list[T]:
    """Find all live instances of `classes`, by `type`: `isinstance` would wake lazy proxies."""
    return [o for o in gc.get_objects() if issubclass(type(o), classes)] if classes else []


def _attempt(*steps: tuple[str, Callable[[], None]]) -> list[str]:
    failures = []
    for activity, step in steps:
        try:
            step()
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            failures.append(f"{activity} ({type(error).__name__}: {first_line})")
    return failures


def _stop_leftover_workers() -> None:
    if trainers := _live_instances(*trainer_classes()):
        held_by_user = {id(p.value) for _, places in places_by_variable() for p in places}
        for trainer in trainers:
            lightning.stop_leftover_workers(trainer, held_by_user)


def _clear_keras_session() -> None:
    if keras := loaded_keras():
        from memguard_callbacks.adapters.keras.folds import clear_session

        clear_session(_live_instances(keras.Operation))


def _clear_tf_keras_session() -> None:
    if tf_keras := loaded_tf_keras():
        from memguard_callbacks.adapters.keras.legacy.folds import clear_session

        clear_session(_live_instances(tf_keras.layers.Layer))


def restart_tpu(resolver: object | None) -> tuple[bool, str]:
    """Restart TensorFlow's TPU, if any. Return whether that was done, and a sentence for the user.

    Args:
        resolver: That of the latest fit's TPU; None to look for one.
    """
    if resolver is None:
        with log_errors("looking for a TPU strategy"):
            resolver = _find_tpu_resolver()
    if resolver is None:
        return False, ""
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


def _find_tpu_resolver() -> object | None:
    """Return the resolver of the open scope's TPU strategy, or of any that is alive, or None."""
    if not tensorflow.is_started():
        return None
    distribute = loaded("tensorflow").distribute
    for strategy in (distribute.get_strategy(), *reversed(_live_instances(distribute.Strategy))):
        # One whose constructor raised has no `extended`.
        if hasattr(strategy, "extended") and tensorflow.tpu_resolver(strategy) is not None:
            return strategy.cluster_resolver
    return None


def _retire_keras_models() -> bool:
    if not (keras := _keras_on_tensorflow()):
        return False
    from memguard_callbacks.adapters.keras.tensorflow.retired_models import retire, tpu_variables

    variables = tpu_variables(_live_instances(keras.Variable))
    retire(variables, _live_instances(keras.Layer))
    return bool(variables)


def _holders_of_bare_tpu_tensors() -> list[str]:
    """Name the variables whose TPU tensors a restart would destroy: all but Keras 3's weights."""
    tf = loaded("tensorflow")
    movable: set[int] = set()
    if keras := _keras_on_tensorflow():
        from memguard_callbacks.adapters.keras.tensorflow.retired_models import value_of

        for value in map(value_of, _live_instances(keras.Variable)):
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
