"""The TensorFlow variables and the optimizers in whatever the user passed."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from memguard_callbacks.adapters.keras import optimizer_state
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.keras import loaded_keras, loaded_libraries

if TYPE_CHECKING:
    import keras
    import tensorflow as tf


class Gathered:
    """The variables and optimizers in a model. Each variable or shard is there once, by `key`.

    Attributes:
        trainable: The keys of those that an optimizer would train.
        of_models: The keys of those that a model or module owns, which are no slots.
        of_optimizers: The keys of those that an optimizer owns.
        compiled: The optimizers that were given to `compile`, each with the keys that it trains.
    """

    def __init__(self, subject: object) -> None:
        self.variables: dict[str, tf.Variable] = {}
        self.trainable: set[str] = set()
        self.of_models: set[str] = set()
        self.of_optimizers: set[str] = set()
        self.optimizers: dict[int, keras.Optimizer] = {}
        self.compiled: dict[int, set[str]] = {}
        self._seen: dict[int, object] = {}
        self._add(subject)

    def _add(self, thing: Any) -> None:
        if id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if _is_variable(thing):
            keys = self._keep([thing])
            self.trainable |= {key for key in keys if self.variables[key].trainable}
        elif optimizer_state.is_optimizer(thing):
            self.optimizers[id(thing)] = thing
            self.of_optimizers |= self._keep(optimizer_state.variables_of(thing))
        elif _is_layer(thing):
            self._add_layer(thing)
        elif _is_module(thing):
            self.of_models |= self._keep(thing.variables)
            self.trainable |= self._keep(thing.trainable_variables)
            self._add_attributes(thing)
        elif isinstance(thing, Iterable) and not _is_data(thing):
            for item in thing.values() if isinstance(thing, Mapping) else thing:
                self._add(item)
        else:
            raise TypeError(
                "parameter_server_report takes a tf-keras or Keras model, a tf.Module, or a list"
                f" of TensorFlow variables. Received: {reprlib.repr(thing)}, of type"
                f" {type(thing).__name__}"
            )

    def _add_layer(self, layer: keras.Layer) -> None:
        if not is_built(layer):
            raise ValueError(
                f"{layer.name!r} is not built, so its variables don't exist yet. Inside"
                " `strategy.scope()`, give it an `Input`, or call `build` or the model itself."
            )
        metrics = [variable for metric in layer.metrics for variable in metric.variables]
        self.of_models |= self._keep([*layer.variables, *metrics])
        trainable = self._keep(layer.trainable_variables)
        self.trainable |= trainable
        if optimizer_state.is_optimizer(optimizer := getattr(layer, "optimizer", None)):
            self.compiled.setdefault(id(optimizer), set()).update(trainable)
            self._add(optimizer)
        for value in list(vars(layer).values()):
            if optimizer_state.is_optimizer(value):
                self._add(value)

    def _add_attributes(self, module: tf.Module) -> None:
        """Add a `tf.Module`'s optimizers and Keras 3 layers, which its `variables` omits."""
        for value in loaded("tensorflow").nest.flatten(list(vars(module).values())):
            is_holder = _is_module(value) or _is_layer(value)
            if optimizer_state.is_optimizer(value) or (is_holder and is_built(value)):
                self._add(value)

    def _keep(self, variables: Iterable[tf.Variable]) -> set[str]:
        found = {key(part): part for variable in variables for part in _parts(variable)}
        self.variables |= found
        return set(found)


def key(variable: tf.Variable) -> str:
    """Return a variable's id, the same through any wrapper. It ends in a creation counter."""
    return variable._unique_id


def whole_of(part: tf.Variable) -> Any:
    """Return the `ShardedVariable` that `part` is a shard of, or None."""
    container = getattr(part, "_sharded_container", None)
    return container and container()


def is_built(layer: keras.Layer) -> bool:
    """Return whether a layer has its variables, as it may from `__init__` without a call."""
    if getattr(layer, "built", True):
        return True
    try:
        return bool(layer.variables) and all(map(is_built, getattr(layer, "layers", ())))
    except ValueError:  # tf-keras's way to say that there are none yet.
        return False


def _parts(variable: tf.Variable) -> Iterator[tf.Variable]:
    if (keras := loaded_keras()) and isinstance(variable, keras.Variable):
        variable = variable._value
    if _is_sharded(variable):
        yield from variable.variables
    elif (tf := loaded("tensorflow")) and isinstance(variable, tf.Variable):
        whole = whole_of(variable)
        yield from (variable,) if whole is None else whole.variables


def _is_sharded(thing: object) -> bool:
    tf = loaded("tensorflow")
    return tf is not None and isinstance(thing, tf.__internal__.distribute.ShardedVariable)


def _is_variable(thing: object) -> bool:
    kinds = tuple(module.Variable for module in (loaded("tensorflow"), loaded_keras()) if module)
    return isinstance(thing, kinds) or _is_sharded(thing)


def _is_layer(thing: object) -> bool:
    return isinstance(thing, tuple(library.layers.Layer for library in loaded_libraries()))


def _is_module(thing: object) -> bool:
    tf = loaded("tensorflow")
    return tf is not None and isinstance(thing, tf.Module)


def _is_data(thing: object) -> bool:
    """Return whether `thing` is text, a tensor or a data set, which iterating would read."""
    return isinstance(thing, (str, bytes)) or any(
        hasattr(thing, name) for name in ("shape", "element_spec")
    )
