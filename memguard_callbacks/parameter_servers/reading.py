"""Reads a `Layout` from TensorFlow's variables: their names, shapes and devices, no values."""

from __future__ import annotations

import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from memguard_callbacks.adapters.keras import optimizer_state
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.keras import loaded_keras
from memguard_callbacks.parameter_servers.balance import Layout, Placement, Variable
from memguard_callbacks.probes.tensors import is_layer

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

_STRING_BYTES = 16  # What TensorFlow's partitioners assume.


def read_layout(subject: object) -> Layout:
    """Find where the variables and slots of a model, or of a list of variables, are placed."""
    gathered = _Gathered(subject)
    parts = sorted(gathered.variables.values(), key=_birth)
    on_servers = [part for part in parts if _server(part) is not None]
    if not on_servers:
        found = f"{len(parts)} on {parts[0].device or 'no device'}" if parts else "none"
        raise ValueError(
            "parameter_server_report needs TensorFlow variables on parameter servers, and found"
            f" {found}. Build the model inside the scope of a ParameterServerStrategy."
        )
    wholes: dict[str, list[tf.Variable]] = defaultdict(list)
    owners = _owners_of_slots(gathered, parts)
    for part in parts:
        if key(part) not in owners:
            wholes[_key_of_whole(part)].append(part)
    slots: dict[str, list[Placement]] = defaultdict(list)
    for slot, owner in owners.items():
        slots[_key_of_whole(owner)].append(_placement(gathered.variables[slot]))
    keras = loaded_keras()
    is_keras_3 = keras is not None and any(
        isinstance(optimizer, keras.optimizers.Optimizer)
        for optimizer in gathered.optimizers.values()
    )
    copies, notes = _slots_to_come(gathered)

    variables = []
    for whole, shards in wholes.items():
        placements = tuple(map(_placement, shards))
        to_come = placements
        if is_keras_3 and len(placements) > 1:
            to_come = (Placement(None, sum(placement.size for placement in placements)),)
        made = tuple(slots[whole])
        has_slots_on_chief = any(slot.server is None for slot in made)
        variables.append(
            Variable(
                _name(shards[0]).removesuffix("/part_0" if len(shards) > 1 else ""),
                _whole_shape(shards),
                placements,
                made + copies[key(shards[0])] * to_come,
                slots_follow_shards=not (is_keras_3 or has_slots_on_chief),
            )
        )
    servers, partitioner = _cluster(on_servers)
    return Layout(servers, tuple(variables), *_describe(partitioner), notes=tuple(notes))


def _slots_to_come(gathered: _Gathered) -> tuple[dict[str, int], list[str]]:
    """Return how many slots unbuilt optimizers will make for each variable, and any notes."""
    copies: dict[str, int] = defaultdict(int)
    notes = []
    if not gathered.optimizers:
        notes.append(
            "No optimizer was given, so slots that are not among these variables are not counted."
            " Compile the model first, or pass [model, optimizer]."
        )
    for identity, optimizer in gathered.optimizers.items():
        if optimizer_state.is_built(optimizer):
            continue
        name = type(optimizer_state.unwrapped(optimizer)).__name__
        count = optimizer_state.slots_of(optimizer)
        is_alone = len(gathered.optimizers) == 1
        trained = gathered.compiled.get(identity, gathered.trainable if is_alone else None)
        if count is None or trained is None:
            notes.append(
                f"The slots of {name} are not counted: it isn't built, and they can't be foreseen."
                " Call its `build(variables)` inside the scope, or report after one step."
            )
        elif count:
            notes.append(f"{name} isn't built yet. Its slots are counted where they will be made.")
            for variable in trained:
                copies[variable] += count
    return copies, notes


def _owners_of_slots(gathered: _Gathered, parts: list[tf.Variable]) -> dict[str, tf.Variable]:
    """Map each optimizer slot to its variable by name, which is all that a bare list offers."""
    named = defaultdict(list)
    owners: dict[str, tf.Variable] = {}
    slot_counts: dict[str, int] = defaultdict(int)
    for part in parts:
        words, is_state = _words(part), key(part) in gathered.of_optimizers
        if not is_state and (key(part) in gathered.trainable or key(part) in gathered.of_models):
            named[words].append(part)
            if (whole := _whole_of(part)) is not None and key(whole.variables[0]) == key(part):
                named[words[:-2]].append(whole)
            continue
        if not part.shape.rank or not (is_state or "/" in part.name):
            continue
        spans = (
            words[start : start + length]
            for length in range(len(words) - 1, 0, -1)
            for start in range(len(words) - length + 1)
        )
        namesakes = [owner for span in spans for owner in named.get(span, ())]
        alike = [owner for owner in namesakes if _is_alike(owner, part)]
        if alike or (is_state and namesakes):
            # Variables can share a name, and then take the slots in turn.
            owner = min(alike, key=lambda o: slot_counts[key(o)]) if alike else namesakes[0]
            slot_counts[key(owner)] += 1
            owners[key(part)] = getattr(owner, "variables", [owner])[0]
    return owners


def _is_alike(owner: tf.Variable, slot: tf.Variable) -> bool:
    place = None if hasattr(owner, "variables") else _server(owner)
    return owner.shape == slot.shape and _server(slot) == place


def _cluster(on_servers: list[tf.Variable]) -> tuple[int, object]:
    """Return the number of servers, empty ones included, and the partitioner in use."""
    seen = 1 + max(_server(part) or 0 for part in on_servers)
    for part in on_servers:
        extended = getattr(part._distribute_strategy, "extended", None)
        # Asking its resolver could mean a call to a cloud.
        if extended is not None and hasattr(extended, "_num_ps"):
            return max(extended._num_ps, seen), extended._variable_partitioner
    devices = loaded("tensorflow").config.list_logical_devices("CPU")
    return max(seen, *(1 + (_server_in(device.name) or 0) for device in devices)), None


def _describe(partitioner: object) -> tuple[str | None, int | None]:
    if partitioner is None:
        return None, None
    most = getattr(partitioner, "_max_shards", None) or getattr(partitioner, "_num_shards", None)
    return getattr(partitioner, "__name__", type(partitioner).__name__), most


def _key_of_whole(part: tf.Variable) -> str:
    whole = _whole_of(part)
    return key(part if whole is None else whole.variables[0])


def _whole_shape(shards: list[tf.Variable]) -> tuple[int, ...]:
    first = _shape(shards[0])
    return first and (sum(_shape(shard)[0] for shard in shards), *first[1:])


def _shape(part: tf.Variable) -> tuple[int, ...]:
    """Return a variable's shape, with 0 for an axis whose length only its value could tell."""
    return (0,) if part.shape.rank is None else tuple(n or 0 for n in part.shape.as_list())


def _placement(part: tf.Variable) -> Placement:
    each = _STRING_BYTES if part.dtype.name == "string" else part.dtype.size
    return Placement(_server(part), math.prod(_shape(part)) * each)


def _server(part: tf.Variable) -> int | None:
    return _server_in(part.device)


def _server_in(device: str) -> int | None:
    spec = loaded("tensorflow").DeviceSpec.from_string(device)
    return (spec.task or 0) if spec.job == "ps" else None


def _birth(part: tf.Variable) -> int:
    number = re.search(r"_(\d+)$", key(part))
    return int(number[1]) if number else 0


def _name(part: tf.Variable) -> str:
    return part.name.removesuffix(":0")


def _words(part: tf.Variable) -> tuple[str, ...]:
    return tuple(re.split("[/_]", _name(part)))


class _Gathered:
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
        elif is_layer(type(thing)):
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
            is_holder = _is_module(value) or is_layer(type(value))
            if optimizer_state.is_optimizer(value) or (is_holder and is_built(value)):
                self._add(value)

    def _keep(self, variables: Iterable[tf.Variable]) -> set[str]:
        found = {key(part): part for variable in variables for part in _parts(variable)}
        self.variables |= found
        return set(found)


def key(variable: tf.Variable) -> str:
    """Return a variable's id, the same through any wrapper. It ends in a creation counter."""
    return variable._unique_id


def _whole_of(part: tf.Variable) -> Any:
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
        whole = _whole_of(variable)
        yield from (variable,) if whole is None else whole.variables


def _is_sharded(thing: object) -> bool:
    tf = loaded("tensorflow")
    return tf is not None and isinstance(thing, tf.__internal__.distribute.ShardedVariable)


def _is_variable(thing: object) -> bool:
    kinds = tuple(module.Variable for module in (loaded("tensorflow"), loaded_keras()) if module)
    return isinstance(thing, kinds) or _is_sharded(thing)


def _is_module(thing: object) -> bool:
    tf = loaded("tensorflow")
    return tf is not None and isinstance(thing, tf.Module)


def _is_data(thing: object) -> bool:
    """Return whether `thing` is text, a tensor or a data set, which iterating would read."""
    return isinstance(thing, (str, bytes)) or any(
        hasattr(thing, name) for name in ("shape", "element_spec")
    )
