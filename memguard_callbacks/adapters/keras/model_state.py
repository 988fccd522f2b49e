"""Describing a Keras model, and the state of it that `save_weights` leaves out."""

from __future__ import annotations

import math
import random
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from memguard_callbacks.adapters.keras import optimizer_state
from memguard_callbacks.aliases import Nest
from memguard_callbacks.frameworks import lineage, loaded
from memguard_callbacks.frameworks.keras import built_weights, callbacks_of_class, is_tf_keras
from memguard_callbacks.nests import is_array, mapped
from memguard_callbacks.probes.objects import attributes
from memguard_callbacks.rescue.fit import Resumption
from memguard_callbacks.rescue.identity import Seeding, digest, settings_in
from memguard_callbacks.rescue.state import State, by_kind

if TYPE_CHECKING:
    import keras
    import tensorflow as tf
    from keras.src.trainers.epoch_iterator import EpochIterator

    from memguard_callbacks.adapters.torch_resume.modules import Backup

_VALUES_READ, _VALUES_SAMPLED, _MOST_TUNED = 1 << 20, 64, 1 << 14
_SEEDS = "keras.src.random.seed_generator"


def seeding(model: keras.Model) -> Seeding:
    """Return the seed given to `set_random_seed`, and a digest of Python's RNG state.

    Keras's initializers draw their seeds from that RNG.
    """
    utils: Any = None if is_tf_keras(model) else loaded("keras.src.utils.rng_utils")
    seed = utils.get_random_seed() if hasattr(utils, "get_random_seed") else None
    has_drawn = seed is not None and random.getstate() != random.Random(seed).getstate()
    return Seeding(seed, digest(random.getstate()) if has_drawn else "")


def describe(model: keras.Model) -> State:
    """Return the model, its loss and its optimizer's settings, as `Identity` takes them."""
    layers = [
        (type(layer).__name__, layer.trainable, _settings(layer))
        for layer in model._flatten_layers()
    ]
    shapes = [tuple(weight.shape) for weight in built_weights(model)]
    loss = mapped(lambda each: getattr(each, "__name__", None) or _settings(each), model.loss)
    optimizers = [(type(each).__name__, _settings(each)) for each in _optimizers(model).values()]
    return {"model": [layers, shapes], "loss": settings_in(loss), "optimizer": optimizers}


def layout(model: keras.Model, data: EpochIterator) -> State:
    """Describe the model and its optimizer as the rescue checkpoints of 0.3.0 do."""
    build(model, data)
    phrases = []
    for layer in model._flatten_layers():
        activation = getattr(vars(layer).get("activation"), "__name__", None)
        phrases.append(f"a {type(layer).__name__}" + (f" with {activation}" if activation else ""))
    phrases += (f"a weight of shape {tuple(weight.shape)}" for weight in built_weights(model))
    return {
        "model": phrases,
        "optimizer": [type(optimizer_state.unwrapped(model.optimizer)).__name__, "..."],
    }


def weights_digest(model: keras.Model) -> str:
    """Return a digest of a model's smaller trainable weights, which are cheap to read."""
    sync(model)
    if is_tf_keras(model) and not model.built:  # It would refuse to list them.
        return ""
    weights = sorted(model.trainable_weights, key=lambda w: (len(w.shape) < 2, math.prod(w.shape)))
    values, budget = list[bytes](), _VALUES_READ
    for weight in weights:
        if (budget := budget - math.prod(weight.shape)) < 0 and values:
            break
        flat = weight.numpy().reshape(-1)
        values.append(flat[:: flat.size // _VALUES_SAMPLED | 1].tobytes())
    return digest(b"".join(values)) if values else ""


def sync(model: keras.Model) -> None:
    """Bring a model's variables up to date. On JAX, an epoch keeps their values elsewhere."""
    if method := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        method()


def capture(model: keras.Model, callbacks: Iterable[object]) -> State:
    sync(model)
    places = {id(variable): place for place, variable in enumerate(built_weights(model))}
    optimizers = {n: o for n, o in _optimizers(model).items() if optimizer_state.is_built(o)}
    state = loaded("keras.src.backend.common.global_state")
    shared = None if is_tf_keras(model) else state.get_global_attribute("global_seed_generator")
    return {
        "build_config": model.get_build_config() if is_tf_keras(model) else None,
        "small": {name: [v.numpy() for v in variables] for name, variables in _small(model)},
        "tuned": {key: variable.numpy() for key, variable in _tuned(model, callbacks)},
        "replicas": [copy.read_value() for copy in _replicas_copies(model)],
        "shared_seed": shared and shared.state.numpy(),
        "trained_by": {
            name: [places.get(id(v)) for v in getattr(optimizer, "_trainable_variables", ())]
            for name, optimizer in optimizers.items()
        },
    }


def build(model: keras.Model, data: EpochIterator) -> bool:
    """Make the weights and metrics, which TensorFlow leaves to the first step. Reads no data.

    Returns whether every layer is built. A model with a step of its own may not be callable.
    """
    if (dataset := getattr(data, "_distributed_dataset", None)) is not None:
        specs = getattr(dataset, "_original_dataset", dataset).element_spec
        with model.distribute_strategy.scope(), suppress(Exception):
            model._symbolic_build(data_batch=specs)
    return all(layer.built for layer in model._flatten_layers())


def load(model: keras.Model, path: str, state: State) -> None:
    with ExitStack() as scope:
        if strategy := getattr(model, "distribute_strategy", None):
            scope.enter_context(strategy.scope())
        for name, optimizer in _optimizers(model).items():
            if name in state["trained_by"] and not optimizer_state.is_built(optimizer):
                places = state["trained_by"][name]
                own = [model.weights[place] for place in places if place is not None]
                optimizer.build(own or model.trainable_variables)
        model.load_weights(path)
        for name, variables in _small(model):
            for variable, value in zip(variables, state["small"].get(name, ()), strict=False):
                variable.assign(np.asarray(value))
        if state["shared_seed"] is not None:
            loaded(_SEEDS).global_seed_generator().state.assign(state["shared_seed"])
    copies, values = _replicas_copies(model), state.get("replicas", ())
    if len(copies) == len(values):  # Or it had another number of replicas.
        for copy, value in zip(copies, values, strict=True):
            copy.assign(value)


def restore_tuned(model: keras.Model, callbacks: Iterable[object], state: State) -> None:
    for key, variable in _tuned(model, callbacks):
        if key in state["tuned"]:
            variable.assign(np.asarray(state["tuned"][key]))


def load_0_3_0(
    model: keras.Model,
    data: EpochIterator,
    callbacks: list[keras.callbacks.Callback],
    resumption: Resumption,
) -> None:
    notes = resumption.notes
    small = {"seeds": [np.array(value, "int64") for value in notes["seeds"]]}
    if not notes["epoch_has_begun"]:  # They stay as this epoch's hooks have set them.
        small["rates"] = [v.numpy() for v in dict(_small(model))["rates"]]
    trained_by: State = {"optimizer": []} if notes["optimizer"][1:] else {}
    build(model, data)
    load(model, resumption.path, {"small": small, "shared_seed": None, "trained_by": trained_by})
    for name in ("ModelCheckpoint", "EarlyStopping", "ReduceLROnPlateau"):
        for place, callback in enumerate(callbacks_of_class(name, callbacks)):
            vars(callback).update(notes["callbacks"].get(f"{name} {place} {callback.monitor}", {}))


def caveats(model: keras.Model) -> list[str]:
    is_legacy = optimizer_state.is_legacy(model.optimizer)
    return ["A legacy optimizer is not saved, and starts afresh."] * is_legacy


def backup(model: keras.Model) -> Backup:
    """Back up what a forward pass on torch changes: moving statistics, seeds and metrics."""
    from memguard_callbacks.adapters.torch_resume.modules import Backup

    statistics = [v for v in model.non_trainable_weights if v.name.startswith("moving_")]
    return Backup(v.value for v in (*statistics, *_seeds(model), *model.metrics_variables))


def may_be_torn(backend: str, error: BaseException, was_refused: bool) -> bool:
    """Return whether a failed step may have left part of an update. JAX's are all or nothing."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if backend == "torch":
        return any(".optimizers." in frame.f_globals.get("__name__", "") for frame in frames)
    return backend == "tensorflow" and not was_refused


def on_host(values: Nest) -> Nest:
    convert = loaded("keras").ops.convert_to_numpy if loaded("keras") else np.asarray
    return mapped(lambda value: convert(value) if is_array(value) else value, values)


def _small(model: keras.Model) -> Iterator[tuple[str, list[keras.Variable]]]:
    """Yield the variables that aren't saved with the weights, or that an epoch's end changes."""
    yield "seeds", _seeds(model)
    yield "metrics", list(getattr(model, "metrics_variables", ()))
    own = (v for each in _optimizers(model).values() for v in optimizer_state.variables_of(each))
    yield "rates", [variable for variable in own if variable.name == "learning_rate"]


def _replicas_copies(model: keras.Model) -> list[tf.Variable]:
    """List the variables that each replica keeps for itself, such as moving statistics."""
    strategy = getattr(model, "distribute_strategy", None)
    if strategy is None or strategy.num_replicas_in_sync == 1 or is_tf_keras(model):
        return []
    from memguard_callbacks.adapters.keras.tensorflow.replicas import copies_of

    layers = model._flatten_layers()
    frozen = {id(weight) for layer in layers if not layer.trainable for weight in layer.weights}
    variables = (*model.non_trainable_variables, *model.metrics_variables)
    return [copy for each in variables if id(each) not in frozen for copy in copies_of(each)]


def _tuned(model: keras.Model, callbacks: Iterable[object]) -> Iterator[tuple[str, keras.Variable]]:
    """Yield the small variables that callbacks may set, such as the weight of a loss's term."""
    own = (c for c in callbacks if not type(c).__module__.startswith(("keras.", "tf_keras.")))
    # JAX's step keeps the value that any variable outside the model has when it is traced.
    is_on_jax = not is_tf_keras(model) and loaded("keras").config.backend() == "jax"
    outside = () if is_on_jax else (getattr(model, "loss", None), *own)
    for key, owner in by_kind([model, *outside]).items():
        held: Iterable[tuple[str, Any]] = attributes(owner)
        for name, value in held:
            with suppress(TypeError, ValueError):  # A `tf.Variable` may have no fixed shape.
                if "Variable" in lineage(type(value)) and math.prod(value.shape) <= _MOST_TUNED:
                    yield f"{key} {name}", value


def _seeds(model: keras.Model) -> list[keras.Variable]:
    return [variable for variable in model.variables if variable.name == "seed_generator_state"]


def _optimizers(model: keras.Model) -> dict[str, keras.Optimizer]:
    held = {"optimizer": getattr(model, "optimizer", None), **vars(model)}
    return {name: each for name, each in held.items() if optimizer_state.is_optimizer(each)}


def _settings(thing: object) -> object:
    """Return the plain values in an object's configuration, where Keras itself has written it."""
    if type(thing).__module__.startswith(("keras.", "tf_keras.")) and not hasattr(thing, "layers"):
        with suppress(Exception):
            return settings_in(thing.get_config())  # type: ignore[attr-defined]
    return settings_in(thing)
