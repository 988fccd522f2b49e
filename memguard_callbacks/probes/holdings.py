"""What holds memory: one walk through the user's objects, and a survey of their sizes.

It runs none of the user's code, changes nothing, keeps no object, and meets a bounded number.
"""

import functools
import gc
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from memguard_callbacks.aliases import Array
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks import Buffer, torch
from memguard_callbacks.probes import objects, tensors

Roots = Iterable[tuple[str, object]]
"""Where a walk begins: values by name."""

_MOST_OBJECTS = 50_000
# Of a longer container so many entries are measured, or fewer if it is itself such an entry.
_FEW_ENTRIES, _FEWER_ENTRIES = 24, 4
MOST_GRAPH_NODES = 50_000
# Distances decide under which name an object is found, and what is left out of a large walk.
_TO_ENTRY, _TO_ATTRIBUTE, _TO_PRIVATE, _FARTHEST = 1, 4, 12, 36
_LEAVES = (str, bytes, int, float, type(None), ModuleType, CodeType, FrameType)


class Place(NamedTuple):
    """An object that a walk has met.

    Attributes:
        name: How the user would write it; for one without a name, its holder's.
        is_named: False for an entry that stands for others, and for a library's private parts.
        weight: How many objects like it it stands for.
    """

    name: str
    value: object
    parent: "Place | None" = None
    is_named: bool = True
    weight: float = 1.0


@dataclass
class Holding:
    """An object with all that was found through it. Sizes are estimates from some entries.

    Attributes:
        parent: The name of the holding that it is a part of.
        entries: None for what is no container.
        sizes: Bytes by the accelerator's index, and under None for the host.
        in_objects: The part of the host's that is not in tensors or arrays.
        graph_nodes: In a tensor's graph. For anything else, 1 if it holds tensors with graphs.
        is_opaque: It holds objects that may hold more than could be measured.
    """

    kind: type
    parent: str | None = None
    entries: int | None = None
    sizes: Counter[int | None] = field(default_factory=Counter)
    in_objects: int = 0
    graph_nodes: int = 0
    is_opaque: bool = False


class _Kind(NamedTuple):
    is_tensor: bool
    is_model: bool
    is_users: bool
    is_leaf: bool


def walk(roots: Roots, thorough: bool = False) -> Iterator[Place]:
    """Yield each object that can be reached from the roots once, the nearest first.

    Args:
        thorough: Meet every entry of a container, at any distance, but stay out of models.
    """
    order, kind_of = itertools.count(), _kinds()
    queue = [(0, next(order), Place(name, value)) for name, value in roots]
    seen: dict[int, object] = {}  # It holds them, so that no id is used twice.
    while queue and len(seen) < _MOST_OBJECTS:
        distance, _, place = heapq.heappop(queue)
        if id(place.value) in seen:
            continue
        seen[id(place.value)], kind = place.value, kind_of(type(place.value))
        yield place
        if kind.is_leaf or (kind.is_model if thorough else distance >= _FARTHEST):
            continue
        with log_errors("looking into an object"):  # Another thread may be changing it.
            for steps, child in _children(place, kind, thorough):
                if not (thorough and issubclass(type(child.value), _LEAVES)):
                    heapq.heappush(queue, (distance + steps, next(order), child))


def survey(roots: Roots, known: Iterable[Buffer] = ()) -> dict[str, Holding]:
    """Measure what the roots hold, under each object's shortest name. Memory counts once.

    Args:
        known: Memory that is not to be counted.
    """
    found: dict[str, Holding] = {}
    counted, kind_of = set(known), _kinds()
    with torch.without_subclass_hooks():
        for place in walk(roots):
            with log_errors("measuring an object"):
                _count(_measure(place, kind_of, counted), place, found)
    return found


def bytes_in(value: object) -> int:
    """Estimate the memory that a value holds, on the host and on all devices."""
    return survey([("", value)]).get("", Holding(object)).sizes.total()


def package_of(kind: type) -> str:
    module = vars(kind).get("__module__")
    return module.partition(".")[0] if type(module) is str else ""


def _kinds() -> Callable[[type], _Kind]:
    """Return `_kind` with a cache for one walk. A lasting one would keep users' classes alive."""
    return functools.cache(_kind)


def _kind(kind: type) -> _Kind:
    is_tensor, is_ours = tensors.is_tensor(kind), package_of(kind) == "memguard_callbacks"
    is_leaf = is_tensor or is_ours or issubclass(kind, _LEAVES)
    return _Kind(is_tensor, tensors.is_model(kind), objects.is_users_class(kind), is_leaf)


def _children(place: Place, kind: _Kind, thorough: bool) -> Iterator[tuple[int, Place]]:
    value: Any = place.value

    def child(suffix: str | None, held: object, weight: float = 1.0) -> Place:
        is_named = place.is_named and suffix is not None
        name = f"{place.name}{suffix}" if is_named else place.name
        return Place(name, held, place, is_named, place.weight * weight)

    if container := objects.container_kind(value):
        length = container.__len__(value)
        if container is dict and dict.__contains__(value, "__builtins__"):
            return  # A module's globals.
        if length <= (_MOST_OBJECTS if thorough else _FEW_ENTRIES):
            for key, entry in objects.keyed_entries(value):
                yield _TO_ENTRY if place.parent else _TO_ATTRIBUTE, child(f"[{key!r}]", entry)
        else:
            most = _MOST_OBJECTS if thorough else _FEW_ENTRIES if place.is_named else _FEWER_ENTRIES
            # What neighbours share, as rows of one array do, is counted with the first, once.
            firsts, seconds = (objects.some_entries(value, most // 2, at) for at in (0, 1))
            weight = (length - len(firsts)) / len(seconds)
            yield from ((_TO_ENTRY, child(None, entry)) for entry in firsts)
            yield from ((_TO_ENTRY, child(None, entry, weight)) for entry in seconds)
    if kind.is_users and not thorough:
        yield _TO_ATTRIBUTE, Place(type(value).__name__, type(value))
    # Keras keeps copies of a model's state in private attributes.
    has_own_secrets = kind.is_users and not (kind.is_model and tensors.is_layer(type(value)))
    attributes = list(objects.attributes(value))
    step = _TO_ATTRIBUTE if place.is_named else _TO_ENTRY
    for name, held in attributes:
        if name in torch.MODULE_TABLES and objects.container_kind(held) is dict:
            yield from ((step, child(f".{k}", v)) for k, v in objects.keyed_entries(held))
        elif issubclass(type(held), _LEAVES) and not objects.is_blob(held):
            continue
        elif has_own_secrets or not name.startswith("_"):
            yield step, child(f".{name}", held)
        elif not kind.is_model:
            yield _TO_PRIVATE, child(None, held)
    if not (attributes or container or issubclass(type(value), (type, FunctionType))):
        yield from ((step, child(None, held)) for held in gc.get_referents(value))


def _measure(place: Place, kind_of: Callable[[type], _Kind], counted: set[Buffer]) -> Holding:
    """Measure an object by itself, and add its buffers to those that are counted."""
    value, kind, weight = place.value, kind_of(type(place.value)), place.weight
    own, buffers = Holding(type(value)), set[Buffer]()
    if kind.is_tensor:
        buffers = tensors.buffers_of([value]) - counted
        own.graph_nodes = int(torch.graph_of(value) is not None)
    elif kind.is_model:
        if not any(kind_of(type(outer.value)).is_model for outer in _line_of(place.parent)):
            buffers = tensors.memory_of(tensors.model_in(value)).buffers - counted
    else:
        own.sizes[None] = own.in_objects = int(weight * objects.own_size(value))
        if container := objects.container_kind(value):
            own.entries = container.__len__(value)
        else:
            own.is_opaque = not (kind.is_leaf or package_of(own.kind) in ("numpy", "builtins"))
    for buffer in buffers:
        own.sizes[buffer.device] += int(weight * buffer.size)
    counted |= buffers
    return own


def _count(own: Holding, place: Place, found: dict[str, Holding]) -> None:
    """Add an object's own memory to each named holding that it is, or is a part of."""
    line = [outer for outer in _line_of(place) if outer.is_named]
    if place.is_named:
        parent = line[1].name if line[1:] else None
        found.setdefault(place.name, Holding(own.kind, parent, own.entries))
    for holding in (found[outer.name] for outer in line):
        holding.sizes.update(own.sizes)
        holding.in_objects += own.in_objects
        holding.graph_nodes = holding.graph_nodes or own.graph_nodes
        holding.is_opaque |= own.is_opaque
    # A running total is an attribute or a variable, and no entry of a list.
    is_entry = place.parent and objects.container_kind(place.parent.value) not in (None, dict)
    if own.graph_nodes and place.is_named and not is_entry:
        found[place.name].graph_nodes = _count_nodes(place.value)


def _line_of(place: Place | None) -> Iterator[Place]:
    while place:
        yield place
        place = place.parent


def _count_nodes(tensor: Array) -> int:
    nodes = list(filter(None, [torch.graph_of(tensor)]))
    known = set(nodes)
    for node in itertools.islice(nodes, MOST_GRAPH_NODES):
        earlier = {before for before, _ in node.next_functions if before is not None} - known
        known |= earlier
        nodes += earlier
    return min(len(nodes), MOST_GRAPH_NODES)
