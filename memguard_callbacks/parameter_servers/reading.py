"""Reads a `Layout` from TensorFlow's variables: their names, shapes and devices, no values."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from typing import TYPE_CHECKING

from memguard_callbacks.adapters.keras import optimizer_state
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.keras import loaded_keras
from memguard_callbacks.parameter_servers.gathering import Gathered, key, whole_of
from memguard_callbacks.parameter_servers.layout import Layout, Piece, Variable

if TYPE_CHECKING:
    import tensorflow as tf

_STRING_BYTES = 16  # What TensorFlow's partitioners assume.


def read_layout(subject: object) -> Layout:
    gathered = Gathered(subject)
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
    slots: dict[str, list[Piece]] = defaultdict(list)
    for slot, owner in owners.items():
        slots[_key_of_whole(owner)].append(_piece(gathered.variables[slot]))
    keras = loaded_keras()
    is_keras_3 = keras is not None and any(
        isinstance(optimizer, keras.optimizers.Optimizer)
        for optimizer in gathered.optimizers.values()
    )
    copies, notes = _slots_to_come(gathered)

    variables = []
    for whole, shards in wholes.items():
        pieces = tuple(map(_piece, shards))
        to_come = pieces
        if is_keras_3 and len(pieces) > 1:
            to_come = (Piece(None, sum(piece.size for piece in pieces)),)
        made = tuple(slots[whole])
        has_slots_on_chief = any(slot.server is None for slot in made)
        variables.append(
            Variable(
                _name(shards[0]).removesuffix("/part_0" if len(shards) > 1 else ""),
                _whole_shape(shards),
                pieces,
                made + copies[key(shards[0])] * to_come,
                slots_follow_shards=not (is_keras_3 or has_slots_on_chief),
            )
        )
    servers, partitioner = _cluster(on_servers)
    return Layout(servers, tuple(variables), *_describe(partitioner), notes=tuple(notes))


def _slots_to_come(gathered: Gathered) -> tuple[dict[str, int], list[str]]:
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


def _owners_of_slots(gathered: Gathered, parts: list[tf.Variable]) -> dict[str, tf.Variable]:
    """Map each optimizer slot to its variable by name, which is all that a bare list offers."""
    named = defaultdict(list)
    owners: dict[str, tf.Variable] = {}
    slot_counts: dict[str, int] = defaultdict(int)
    for part in parts:
        words, is_state = _words(part), key(part) in gathered.of_optimizers
        if not is_state and (key(part) in gathered.trainable or key(part) in gathered.of_models):
            named[words].append(part)
            if (whole := whole_of(part)) is not None and key(whole.variables[0]) == key(part):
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
        if extended is not None and hasattr(
            extended, "_num_ps"
        ):  # Asking its resolver could mean a call to a cloud.
            return max(extended._num_ps, seen), extended._variable_partitioner
    devices = loaded("tensorflow").config.list_logical_devices("CPU")
    return max(seen, *(1 + (_server_in(device.name) or 0) for device in devices)), None


def _describe(partitioner: object) -> tuple[str | None, int | None]:
    if partitioner is None:
        return None, None
    most = getattr(partitioner, "_max_shards", None) or getattr(partitioner, "_num_shards", None)
    return getattr(partitioner, "__name__", type(partitioner).__name__), most


def _key_of_whole(part: tf.Variable) -> str:
    whole = whole_of(part)
    return key(part if whole is None else whole.variables[0])


def _whole_shape(shards: list[tf.Variable]) -> tuple[int, ...]:
    first = _shape(shards[0])
    return first and (sum(_shape(shard)[0] for shard in shards), *first[1:])


def _shape(part: tf.Variable) -> tuple[int, ...]:
    """Return a variable's shape, with 0 for an axis whose length only its value could tell."""
    return (0,) if part.shape.rank is None else tuple(n or 0 for n in part.shape.as_list())


def _piece(part: tf.Variable) -> Piece:
    each = _STRING_BYTES if part.dtype.name == "string" else part.dtype.size
    return Piece(_server(part), math.prod(_shape(part)) * each)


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
