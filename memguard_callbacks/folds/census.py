"""Which models and tensors the user's variables hold, and how large they are."""

import functools
import gc
from dataclasses import dataclass, field
from typing import Any

from memguard_callbacks.adapters.lightning import folds as lightning
from memguard_callbacks.events import contained
from memguard_callbacks.frameworks import Buffer, torch
from memguard_callbacks.frameworks.keras import is_tf_keras, loaded_keras, loaded_libraries
from memguard_callbacks.frameworks.lightning import trainer_classes
from memguard_callbacks.probes.tensors import buffers_of_tensor, is_model_or_tensor
from memguard_callbacks.probes.variables import Reached, Variable, reach, user_variables


@dataclass
class Census:
    """Holds what it found: don't keep one."""

    found: list[tuple[Variable, list[Reached]]] = field(default_factory=list)
    reached_ids: set[int] = field(default_factory=set)
    """Everything met on the way, which leaves out the insides of models and trainers."""

    def things(self) -> list[object]:
        return list({id(r.value): r.value for _, found in self.found for r in found}.values())


def take_census() -> Census:
    census, is_wanted = Census(), functools.cache(is_model_or_tensor)
    for variable in user_variables():
        seen: set[int] = set()
        with contained("looking into a variable"):
            if found := list(reach(variable.value, is_wanted, seen)):
                census.found.append((variable, found))
        census.reached_ids |= seen
    return census


def live_instances(*classes: type) -> list[Any]:
    """Find all living instances. It goes by `type`, since `isinstance` would wake lazy proxies."""
    return [o for o in gc.get_objects() if issubclass(type(o), classes)] if classes else []


def model_in(thing: object) -> object | None:
    """Return the model that a found object is, or that it trains. None for a tensor or a layer."""
    if isinstance(thing, trainer_classes()):
        return thing.lightning_module
    for keras in loaded_libraries():
        if isinstance(thing, keras.layers.Layer):
            return thing if isinstance(thing, keras.Model) else None
    return thing if torch.is_module(type(thing)) else None


def buffers_of(thing: object) -> set[Buffer]:
    """Return the memory of a found object. A model's includes its gradients and optimizer."""
    buffers: set[Buffer] = set()
    with contained("measuring a model or tensor"):
        if (keras := loaded_keras()) and isinstance(thing, (keras.Layer, keras.Variable)):
            from memguard_callbacks.adapters.keras import folds

            buffers.update(folds.buffers_of(thing))
        elif is_tf_keras(thing):
            from memguard_callbacks.adapters.keras.legacy.folds import buffers_of as of_tf_keras

            buffers.update(of_tf_keras(thing))
        elif (module := model_in(thing)) is not None:
            tensors = torch.tensors_of(module) + lightning.optimizer_state_of(module)
            buffers.update(map(torch.buffer, tensors))
        else:
            buffers = buffers_of_tensor(thing)
    return buffers
