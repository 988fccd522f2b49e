"""Keras's part in the reset between folds."""

import re
from collections.abc import Iterable
from contextlib import nullcontext

import keras
from keras.src.backend.common import global_state

from memguard_callbacks.frameworks import tensorflow, torch


def clear_session(live_operations: Iterable[keras.Operation]) -> None:
    """Call Keras's `clear_session`, but keep settings, seeds and open scopes.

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
