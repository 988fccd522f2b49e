"""Finds over which devices the values that pass between a step's stages are divided.

In a whole step the compiler infers that from both ends. A stage has only its own inputs, so a
dropout mask or a sharded weight's gradient would be made whole on every device.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import NamedSharding, PartitionSpec

from memguard_callbacks.aliases import Array
from memguard_callbacks.graph_engine.batching import BatchAxes
from memguard_callbacks.graph_engine.program import Program, Value

Places = Mapping[Value, jax.sharding.Sharding | None]


def spread_like(program: Program, ends: Sequence[Places]) -> None:
    """Set each value's sharding by propagating those in `ends`, of which earlier ones win.

    A wrong guess changes no result.
    """
    known = [{v: at for v, at in end.items() if isinstance(at, NamedSharding)} for end in ends]
    mesh = next((place.mesh for end in known for place in end.values()), None)
    if mesh is None:
        return
    names: dict[Value, dict[int, str]] = defaultdict(dict)
    for name, count in mesh.shape.items():
        found = BatchAxes(count, {})
        for end in known if count > 1 else ():
            for value, place in end.items():
                if name in place.spec:
                    found.axes.setdefault(value, tuple(place.spec).index(name))
            found.propagate(program.nodes)
        for value, axis in found.axes.items():
            names[value].setdefault(axis, name)
    for value, by_axis in names.items():
        axes = range(len(value.shape or ()))
        spec = PartitionSpec(*(by_axis.get(axis, PartitionSpec.UNCONSTRAINED) for axis in axes))
        value.place = NamedSharding(mesh, spec)
    for end in known:
        for value, place in end.items():
            value.place = place
    for node in reversed(program.nodes):  # Such as the zeros that an embedding's gradient fills.
        for result, value in itertools.product(node.outputs, node.inputs):
            if value.place is None and value.shape == result.shape:
                value.place = result.place


def in_its_place(array: Array, value: Value) -> Array:
    """Constrain an array to the value's sharding, unless it is a chunk that doesn't divide so."""
    if (place := value.place) is None:
        return array
    counts = (place.mesh.shape[name] if isinstance(name, str) else 1 for name in place.spec)
    if any(size % count for size, count in zip(array.shape, counts, strict=False)):
        return array
    return jax.lax.with_sharding_constraint(array, place)
