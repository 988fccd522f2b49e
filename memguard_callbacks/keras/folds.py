"""Keras's part in the reset between folds."""

import math
import re
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

from memguard_callbacks.accelerators import Buffer, loaded, tensorflow, torch, torch_xla


def clear_session(live_operations: Iterable[Any]) -> None:
    """Keras's own reset, less its side effects: settings, seeds and open scopes stay.

    Automatic names start over, so that each fold's metric is "auc" and not "auc_1". Names of
    layers still alive don't, or a kept layer could not join a later model.
    """
    backend = keras.backend.backend()
    state, distribution = global_state.GLOBAL_STATE_TRACKER, keras.distribution.distribution()
    try:
        if backend != "torch" or torch.compiler_is_loaded():
            with tensorflow.user_state_kept() if backend == "tensorflow" else nullcontext():
                keras.backend.clear_session(free_memory=False)
    finally:
        global_state.GLOBAL_STATE_TRACKER = state
        keras.distribution.set_distribution(distribution)
    names = {getattr(operation, "name", "") for operation in live_operations}
    in_use = names | {re.sub(r"_\d+$", "", name) for name in names}
    counters = getattr(state, "object_name_uids", {})
    for prefix in set(counters) - in_use:
        del counters[prefix]


def buffers_of(thing: Any) -> list[Buffer]:
    """For a variable, layer or model. Reads no values."""
    if isinstance(thing, keras.Variable):
        itemsize = 0 if thing.dtype == "string" else np.dtype(thing.dtype).itemsize
        return [Buffer(id(thing), math.prod(size or 0 for size in thing.shape) * itemsize)]
    optimizer = getattr(thing, "optimizer", None)
    variables = [*thing.variables, *getattr(optimizer, "variables", ())]
    return [buffer for variable in variables for buffer in buffers_of(variable)]


def tpu_resolver(model: Any) -> Any:
    """The resolver of the TensorFlow TPU that the model trains on, or None."""
    if keras.backend.backend() == "tensorflow":
        return tensorflow.tpu_resolver(model.distribute_strategy)
    return None


def platform(model: Any) -> str | None:
    """Where the model trains: "cpu", "tpu" or another name. None if that isn't known yet."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        if tpu_resolver(model) is not None:
            return "tpu"
        # TensorFlow computes on a GPU that it can see, wherever the weights are.
        return "gpu" if loaded("tensorflow").config.list_logical_devices("GPU") else "cpu"
    if backend == "jax":
        return loaded("jax").default_backend()
    if backend == "torch" and model.weights:
        device = model.weights[0].value.device.type
        return torch_xla.platform() if device == "xla" else device
    return None
