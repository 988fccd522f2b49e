"""TensorFlow's devices, tensors and caches."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from memguard_callbacks import reasons
from memguard_callbacks.aliases import Array
from memguard_callbacks.frameworks import Buffer, DeviceMemory, loaded
from memguard_callbacks.patching import Function, patch

if TYPE_CHECKING:
    import tensorflow as tf


def is_started() -> bool:
    context = _eager_context()
    return context is not None and context._context_handle is not None


def memory() -> list[DeviceMemory]:
    config = loaded("tensorflow").config
    devices = [d for d in config.list_logical_devices() if d.device_type in ("GPU", "TPU")]
    figures = []
    for device in devices:
        with suppress(ValueError):  # It belongs to another worker, which logs it.
            figures.append(config.experimental.get_memory_info(device.name))
    return [DeviceMemory(i, f["current"], f["peak"]) for i, f in enumerate(figures)]


def idle_host_pool() -> int:
    """Return the bytes that oneDNN's allocator has freed, and keeps from the system."""
    with suppress(ValueError):  # Another allocator keeps no figures, and no pool.
        figures = loaded("tensorflow").config.experimental.get_memory_info("CPU:0")
        return figures["peak"] - figures["current"]
    return 0


def is_tensor(kind: type) -> bool:
    tf = loaded("tensorflow")
    return tf is not None and issubclass(kind, (tf.Variable, tf.__internal__.EagerTensor))


def buffer(tensor: Array) -> Buffer:
    size = (tensor.shape.num_elements() or 0) * tensor.dtype.size
    return Buffer(id(tensor), size, 0 if re.search("[GT]PU", tensor.device) else None)


def tpu_resolver(strategy: tf.distribute.Strategy) -> Any:
    """Return the resolver of a strategy that runs on a TPU, or None for any other strategy."""
    distribute = loaded("tensorflow").distribute
    resolver = strategy.cluster_resolver
    is_tpu = isinstance(strategy, (distribute.TPUStrategy, distribute.experimental.TPUStrategy))
    if is_tpu or isinstance(resolver, distribute.cluster_resolver.TPUClusterResolver):
        return resolver
    return None


def has_servers(model: object) -> bool:
    strategy = getattr(model, "distribute_strategy", None)
    return isinstance(strategy, loaded("tensorflow").distribute.ParameterServerStrategy)


def is_on_tpu(tensor: Array) -> bool:
    strategy = getattr(tensor, "_distribute_strategy", None)
    return "device:TPU:" in tensor.device or bool(strategy and tpu_resolver(strategy) is not None)


@contextmanager
def user_state_kept() -> Iterator[None]:
    """Keep Keras's `clear_session` from resetting seeded random ops or a graph in use."""
    tf = loaded("tensorflow")
    with ExitStack() as spared:
        # A seeded random op keeps its position in its cached kernel, and would start over.
        if (context := _eager_context()) is not None:
            spared.enter_context(patch(context, "clear_kernel_cache", _skip, this_thread=True))
        # An open `strategy.scope()` lives on the default graph, as do TensorFlow 1 models.
        if not tf.executing_eagerly() or tf.compat.v1.get_default_graph()._variable_creator_stack:
            spared.enter_context(
                patch(tf.compat.v1, "reset_default_graph", _skip, this_thread=True)
            )
        yield


def _eager_context() -> Any:
    module = loaded("tensorflow.python.eager.context")
    return module and module.context_safe()


def _skip(original: Function) -> None:
    pass


def _append_to_op_error(error: BaseException, text: str) -> None:
    if (tf := loaded("tensorflow")) and isinstance(error, tf.errors.OpError):
        error._message += text


reasons.message_appenders.append(_append_to_op_error)
