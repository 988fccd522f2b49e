"""The tensors and models of any loaded framework, and the memory behind them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from memguard_callbacks.aliases import Array
from memguard_callbacks.events import note_fault
from memguard_callbacks.frameworks import Buffer, jax, keras, lightning, loaded, tensorflow, torch

_FRAMEWORKS = (tensorflow, jax, torch)


class ModelMemory(NamedTuple):
    """The memory of a model.

    Attributes:
        trainable: Those of the weights that get gradients.
        gradients: Those that exist now.
    """

    weights: set[Buffer]
    trainable: set[Buffer]
    gradients: set[Buffer]
    optimizer_state: set[Buffer]

    @property
    def buffers(self) -> set[Buffer]:
        return self.weights | self.gradients | self.optimizer_state


def is_tensor(kind: type) -> bool:
    """Return whether this is a class of tensors, arrays or Keras variables."""
    return (
        _is_numpy_array(kind)
        or _is_keras_variable(kind)
        or any(framework.is_tensor(kind) for framework in _FRAMEWORKS)
    )


def is_model(kind: type) -> bool:
    """Return whether this is a class of modules, layers or Lightning trainers."""
    return torch.is_module(kind) or is_layer(kind) or issubclass(kind, lightning.trainer_classes())


def is_layer(kind: type) -> bool:
    return issubclass(kind, tuple(library.layers.Layer for library in keras.loaded_libraries()))


def model_in(thing: Any) -> object:
    """Return the module that a Lightning trainer trains, and anything else as it is."""
    return thing.lightning_module if isinstance(thing, lightning.trainer_classes()) else thing


def buffers_of(tensors: Iterable[Array]) -> set[Buffer]:
    """Describe the memory behind tensors. A mapped file and a sparse tensor have none."""
    buffers = set()
    for tensor in tensors:
        try:
            buffers.add(_buffer(tensor))
        except Exception as error:
            note_fault("measuring a tensor", error)
    return {buffer for buffer in buffers if buffer.size}


def memory_of(model: Any) -> ModelMemory:
    """Measure a module or a layer, with the optimizers that it keeps alive."""
    if is_layer(type(model)):
        weights, state = keras.weights_of(model), keras.optimizer_state_of(model)
        trainable = [weight for weight in weights if weight.trainable]
    elif torch.is_module(type(model)):
        weights = [*model.parameters(), *model.buffers()]
        trainable = [weight for weight in weights if weight.requires_grad]
        tables = (table for o in lightning.optimizers_of(model) for table in o.state.values())
        state = [x for table in tables for x in table.values() if torch.is_tensor(type(x))]
    else:
        weights, trainable, state = [], [], []
    parameters = model.parameters() if torch.is_module(type(model)) else ()
    gradients = [p.grad for p in parameters if p.is_leaf and p.grad is not None]
    return ModelMemory(*map(buffers_of, (weights, trainable, gradients, state)))


def size_of(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.size for buffer in buffers)


def _buffer(tensor: Array) -> Buffer:
    kind = type(tensor)
    if _is_keras_variable(kind):
        return keras.buffer(tensor)
    if not _is_numpy_array(kind):
        return next(f for f in _FRAMEWORKS if f.is_tensor(kind)).buffer(tensor)
    while _is_numpy_array(type(tensor.base)):
        tensor = tensor.base
    return Buffer(id(tensor), 0 if isinstance(tensor, loaded("numpy").memmap) else tensor.nbytes)


def _is_keras_variable(kind: type) -> bool:
    library = keras.loaded_keras()
    return library is not None and issubclass(kind, library.Variable)


def _is_numpy_array(kind: type) -> bool:
    numpy = loaded("numpy")
    return numpy is not None and issubclass(kind, numpy.ndarray)
