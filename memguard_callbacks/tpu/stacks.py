"""The calls that connect each stack to a TPU, or to what is there instead."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeAlias, TypeVar

from memguard_callbacks.frameworks import loaded
from memguard_callbacks.tpu.errors import TpuError

T = TypeVar("T")
Connection: TypeAlias = Any
"""A `tf.distribute.Strategy`, a Keras distribution or a `torch.device`, as the stack has it."""

_LOOKUP_SECONDS = 15
_START_SECONDS = 120

# Initialising a TPU again, as a cell that is run twice would, destroys its variables.
_strategies: dict[str, Connection] = {}


class LookupFailed(Exception):
    """TensorFlow could not turn a TPU's name into addresses."""


class StillStarting(TimeoutError):
    """The call goes on in its thread."""


def connect_tensorflow(name: str, timeout: float | None) -> Connection:
    import tensorflow as tf

    def look_up() -> Any:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        resolver.cluster_spec()
        return resolver

    if name not in _strategies:
        try:
            resolver = _within(timeout or _LOOKUP_SECONDS, look_up)
        except Exception as error:
            raise LookupFailed(f"looking up {name!r}: {error}") from error
        # On this thread, whose default device it sets.
        tf.config.experimental_connect_to_cluster(resolver)
        initialize = functools.partial(tf.tpu.experimental.initialize_tpu_system, resolver)
        _within(timeout or _START_SECONDS, initialize)
        _strategies[name] = tf.distribute.TPUStrategy(resolver)
    return _strategies[name]


def connect_jax(timeout: float | None) -> Connection:
    import jax

    return _distribute_keras(_within(timeout or _START_SECONDS, lambda: jax.devices("tpu")))


def connect_torch_xla(timeout: float | None) -> Connection:
    def start() -> Any:
        import torch_xla  # On a TPU VM, the import itself asks the metadata server.

        if (device_type := torch_xla.runtime.device_type()) != "TPU":
            raise RuntimeError(f"its device type is {device_type}, from PJRT_DEVICE or by default")
        torch_xla.devices()
        return torch_xla

    return _within(timeout or _START_SECONDS, start).device()


def _tensorflow_without_tpu() -> tuple[Connection, str]:
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    strategy = tf.distribute.MirroredStrategy() if len(gpus) > 1 else tf.distribute.get_strategy()
    return strategy, "GPU" if gpus else "CPU"


def _jax_without_tpu() -> tuple[Connection, str]:
    import jax

    try:
        devices = jax.devices()
    except RuntimeError:  # On a TPU VM, JAX insists on the TPU.
        jax.config.update("jax_platforms", "cpu")
        devices = jax.devices()
    return _distribute_keras(devices), devices[0].platform.upper()


def _torch_without_tpu() -> tuple[Connection, str]:
    import torch

    has_gpu = torch.cuda.is_available()
    return torch.device("cuda" if has_gpu else "cpu"), "GPU" if has_gpu else "CPU"


FALL_BACK: dict[str, Callable[[], tuple[Connection, str]]] = {
    "tensorflow": _tensorflow_without_tpu,
    "jax": _jax_without_tpu,
    "torch_xla": _torch_without_tpu,
}


def _distribute_keras(devices: list[object]) -> Connection:
    if not loaded("keras"):
        os.environ["KERAS_BACKEND"] = "jax"
    import keras

    if (backend := keras.backend.backend()) != "jax":
        raise TpuError(
            f"Keras is already running on {backend}. Restart Python, and set "
            'os.environ["KERAS_BACKEND"] = "jax" before importing it.'
        )
    distribution = keras.distribution.DataParallel(devices=devices)
    keras.distribution.set_distribution(distribution)
    return distribution


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Return `call()`, or raise StillStarting after `seconds`.

    The frameworks' lookups have no timeout, so it runs on a daemon thread that can be left waiting.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="memguard-tpu", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise StillStarting(f"no answer within {seconds:g} s")
    return outcome.result()
