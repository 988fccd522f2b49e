"""The reset between folds, for whichever frameworks are loaded."""

import gc
from collections.abc import Callable
from typing import TypeVar

from memguard_callbacks.adapters.lightning import folds as lightning
from memguard_callbacks.folds.holders import places_by_variable
from memguard_callbacks.frameworks import jax, torch, torch_xla
from memguard_callbacks.frameworks.keras import loaded_keras, loaded_tf_keras
from memguard_callbacks.frameworks.lightning import trainer_classes
from memguard_callbacks.probes.heap import collect_garbage, trim_heap
from memguard_callbacks.run import close_abandoned_runs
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


def live_instances(*classes: type[T]) -> list[T]:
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
    if trainers := live_instances(*trainer_classes()):
        held_by_user = {id(p.value) for _, places in places_by_variable() for p in places}
        for trainer in trainers:
            lightning.stop_leftover_workers(trainer, held_by_user)


def _clear_keras_session() -> None:
    if keras := loaded_keras():
        from memguard_callbacks.adapters.keras.folds import clear_session

        clear_session(live_instances(keras.Operation))


def _clear_tf_keras_session() -> None:
    if tf_keras := loaded_tf_keras():
        from memguard_callbacks.adapters.keras.legacy.folds import clear_session

        clear_session(live_instances(tf_keras.layers.Layer))
