"""tf-keras's part in the reset between folds."""

import re
from collections.abc import Iterable
from contextlib import ExitStack

import tensorflow as tf
import tf_keras
from tf_keras.src import backend

from memguard_callbacks.frameworks import tensorflow
from memguard_callbacks.patching import Function, patch


def clear_session(live_layers: Iterable[tf_keras.layers.Layer]) -> None:
    """Call tf-keras's `clear_session`, but keep settings, seeds and open scopes.

    Automatic names start over, but for those of layers still alive, as on Keras 3.
    """
    if not tf.executing_eagerly():  # In graph mode the session holds every model's weights.
        return
    layers = (layer for layer in live_layers if not isinstance(layer, tf_keras.metrics.Metric))
    names = {getattr(layer, "_name", "") for layer in layers}
    in_use = names | {re.sub(r"_\d+$", "", name) for name in names}
    counters = {
        name: count
        for name, count in backend.get_default_graph_uid_map().items()
        if name[-1] in in_use
    }
    observed = backend.OBSERVED_NAMES & names
    phase = backend.learning_phase() if backend.global_learning_phase_is_set() else None
    with tensorflow.user_state_kept(), ExitStack() as stack:
        # tf-keras may reach this function through another module than the one just covered.
        if (own := backend.tf.compat.v1) is not tf.compat.v1:
            stack.enter_context(
                patch(own, "reset_default_graph", _reset_default_graph, this_thread=True)
            )
        tf_keras.backend.clear_session()
    backend.get_default_graph_uid_map().update(counters)
    backend.OBSERVED_NAMES.update(observed)
    if phase is not None:
        backend.deprecated_internal_set_learning_phase(phase)


def _reset_default_graph(original: Function) -> None:
    tf.compat.v1.reset_default_graph()
