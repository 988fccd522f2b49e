"""The shapes that Keras 3 has traced its steps for, so that a resumed fit gets the same graphs.

The first batch has a graph for its own shapes, and later ones share a graph that leaves open the
axes in which they differ. TensorFlow rounds differently in the two, so it matters which came first.
"""

import inspect
import weakref
from collections.abc import Iterator
from contextlib import suppress

import keras
import tensorflow as tf

from memguard_callbacks.adapters.keras.tensorflow.graph_step import TracedFunction
from memguard_callbacks.aliases import Nest
from memguard_callbacks.events import log_errors
from memguard_callbacks.patching import Function

# Tracing is slow, so a fit that is restored at its end leaves it to the next one, if there is any.
_expected = weakref.WeakKeyDictionary[TracedFunction, list[Nest]]()


class Traces:
    """The specs of the batches that a model's steps have been traced for, in order."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def capture(self) -> dict[str, list[Nest]]:
        with log_errors("listing the shapes that the steps were traced for"):
            return {kind: _expected.get(step) or _traced_for(step) for kind, step in self._steps()}
        return {}

    def expect(self, captured: dict[str, list[Nest]]) -> None:
        """Note what `repeat` is to trace."""
        if captured.get("test"):
            self._model.make_test_function()
        _expected.update({step: captured.get(kind, []) for kind, step in self._steps()})

    def repeat(self) -> None:
        """Trace the steps as the process that saved the model had, if that is still to do."""
        with log_errors("tracing the steps for the saved shapes"):
            for _, step in self._steps() if _expected else ():
                for specs in _expected.pop(step, ()):
                    step.get_concrete_function(specs)

    def _steps(self) -> Iterator[tuple[str, TracedFunction]]:
        for kind in ("train", "test"):
            step = None
            with suppress(KeyError, TypeError):  # It is not made yet, or is not Keras's own.
                step = compiled_step(getattr(self._model, f"{kind}_function"))
            if hasattr(step, "get_concrete_function"):
                yield kind, step


def compiled_step(function: Function) -> TracedFunction:
    """Find the step's `tf.function`, which Keras holds only in a closure."""
    step = inspect.getclosurevars(inspect.unwrap(function)).nonlocals["one_step_on_data"]
    return inspect.unwrap(step, stop=lambda inner: hasattr(inner, "get_concrete_function"))


def _traced_for(step: TracedFunction) -> list[Nest]:
    graphs = step._list_all_concrete_functions()
    return tf.nest.map_structure(_unnamed, [g.structured_input_signature[0][0] for g in graphs])


def _unnamed(spec: object) -> object:
    """Drop a spec's name, with which TensorFlow would not widen it for a later batch."""
    return tf.TensorSpec(spec.shape, spec.dtype) if isinstance(spec, tf.TensorSpec) else spec
