"""The state of a fit that no framework saves: random generators, and objects' own attributes."""

import copy
import itertools
import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from memguard_callbacks.frameworks import Buffer, loaded
from memguard_callbacks.probes.objects import attributes, container_kind, some_entries
from memguard_callbacks.probes.tensors import buffers_of
from memguard_callbacks.rescue.identity import SCALARS, digest, is_table
from memguard_callbacks.sizes import MIB

State: TypeAlias = dict[str, Any]
"""Values by name, which can be pickled."""

_DEPTH, _OBJECTS, _ITEMS = 8, 3000, 32
_COPIED_BYTES, _KEPT_BYTES, _MOST_COPIED = 4096, 32 * MIB, 1024
_TALLIES = (int, float, list)
_OF_CONTAINERS = ("builtins", "collections")
_TENSORS = ("Tensor", "EagerTensor", "ArrayImpl")
_MONTH_SECONDS = 30 * 86400


class Generators:
    """The global random generators, and those that some objects keep for themselves."""

    def __init__(self, *owners: object) -> None:
        self._own = dict(_generators_in(owners))

    def __len__(self) -> int:
        return len(self._own)

    def capture(self, with_devices: bool = True) -> State:
        """Return the RNG state. Data loading uses only the host's, so it can skip devices."""
        state = {path: _state_of(generator) for path, generator in self._own.items()}
        state["python"] = random.getstate()
        if numpy := loaded("numpy"):
            state["numpy"] = numpy.random.get_state(legacy=False)
        if torch := loaded("torch"):
            state["torch"] = torch.get_rng_state()
            if with_devices and (module := _started_accelerator()):
                state["devices"] = list(map(module.get_rng_state, range(module.device_count())))
        return state

    def restore(self, state: State) -> None:
        """Set each generator that `state` has, and that this process has too."""
        for path in self._own.keys() & state.keys():
            _set_state(self._own[path], state[path])
        if "python" in state:
            random.setstate(state["python"])
        if "numpy" in state:
            loaded("numpy").random.set_state(state["numpy"])
        if "torch" in state and (torch := loaded("torch")):
            torch.set_rng_state(state["torch"])
            if "devices" in state and (module := _started_accelerator()):
                for index, each in enumerate(state["devices"][: module.device_count()]):
                    # Setting it makes cuDNN's RNNs seed their dropout anew.
                    if not module.get_rng_state(index).equal(each):
                        module.set_rng_state(each, index)

    @contextmanager
    def set_to(self, state: State | None) -> Iterator[None]:
        """Run a block from an earlier RNG state, and restore the present state afterwards."""
        now = self.capture(with_devices=False)
        self.restore(state or {})
        try:
            yield
        finally:
            self.restore(now)


class Attributes:
    """The plain data that a fit changes on some objects, such as a callback's best score.

    Args:
        owners: The objects.
        keeps_all: Also keep what it leaves unchanged, which is mostly their settings and data.
        room: Returns the bytes that a list or dict may hold. A larger one is a cache or a leak.
        skipped: The names of attributes that a framework keeps.
        weights: Gives the model's memory. A tensor that shares it is left to go on sharing it.
    """

    def __init__(
        self,
        owners: Iterable[object],
        keeps_all: bool = False,
        room: Callable[[], int] = int,
        skipped: Container[str] = (),
        weights: Callable[[], set[Buffer]] = set,
    ) -> None:
        self._room, self._skipped, self._weights = room, skipped, weights
        self._shared = weights()
        self._owners = by_kind(owners)
        self._at_first = {
            (key, name): digest(value)
            for key, owner in self._owners.items()
            for name, value in self._plain(owner, _KEPT_BYTES)
            if not keeps_all
        }

    def capture(self) -> State:
        """Return copies of the attributes that have changed."""
        room, self._shared = self._room() + _KEPT_BYTES, self._weights()
        state: State = {key: {} for key in self._owners}
        for key, owner in self._owners.items():
            for name, value in self._plain(owner, room):
                if (key, name) not in self._at_first or self._at_first[key, name] != digest(value):
                    self._at_first.pop((key, name), None)  # It needn't be compared again.
                    is_on_host = is_table(value) and getattr(value, "is_cpu", True)
                    most = _KEPT_BYTES if is_on_host else _COPIED_BYTES
                    state[key][name] = frozen(value, most)
        return state

    def restore(self, state: State) -> None:
        """Set the attributes that `capture` has returned."""
        for key in self._owners.keys() & state.keys():
            for name, value in state[key].items():
                own = vars(self._owners[key])
                self._at_first.pop((key, name), None)
                if type(own.get(name)) is type(value) is list:  # The script may hold it too.
                    own[name][:] = frozen(value)
                elif type(own.get(name)) is type(value) is dict:
                    own[name].clear()
                    own[name].update(frozen(value))
                else:
                    own[name] = frozen(value)

    def backup(self) -> "Tallies":
        """Return a backup of the numbers and lists among the attributes, for a step that fails."""
        owners = (getattr(owner, "__dict__", {}) for owner in self._owners.values())
        return Tallies((own, name) for own in owners for name in own if name not in self._skipped)

    def _plain(self, owner: object, room: int) -> Iterator[tuple[str, object]]:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            # A callback's own timer must start anew in each process.
            is_a_time = isinstance(value, float) and abs(value - time.time()) < _MONTH_SECONDS
            if not (is_a_time or name in self._skipped):
                size = self._size(value, 0)
                if size <= room or (is_table(value) and math.isfinite(size)):
                    yield name, value

    def _size(self, value: Any, depth: int) -> float:
        """Return about how many bytes of plain data this is, or infinity for anything else."""
        if isinstance(value, SCALARS):
            return 8
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        if kind.__name__ in _TENSORS and self._shared and buffers_of([value]) & self._shared:
            return math.inf
        if kind.__name__ in _TENSORS or (package in ("numpy", "pandas") and is_table(value)):
            return getattr(value, "nbytes", None) or 4 * math.prod(value.shape)
        if package not in _OF_CONTAINERS or depth > _DEPTH or not container_kind(value):
            return math.inf
        if getattr(value, "default_factory", None) not in (None, list, dict, int, float):
            return math.inf  # A lambda can't be pickled.
        keys = itertools.islice(value, _ITEMS) if isinstance(value, dict) else ()
        if not all(isinstance(key, (*SCALARS, tuple)) for key in keys):
            return math.inf  # Another process has other objects.
        sample = some_entries(value, _ITEMS)
        sizes = [self._size(item, depth + 1) for item in sample]
        return sum(sizes) * len(value) / max(len(sample), 1)


class Tallies:
    """What steps count and collect in attributes: numbers, and how long the lists are."""

    def __init__(self, places: Iterable[tuple[State, str]]) -> None:
        self._places = [(own, name) for own, name in places if type(own[name]) in _TALLIES]
        self._before: list[tuple[Any, int]] = []

    def take(self) -> None:
        values = (own.get(name) for own, name in self._places)
        self._before = [(value, len(value) if type(value) is list else 0) for value in values]

    def put_back(self) -> None:
        for (own, name), (value, length) in zip(self._places, self._before, strict=False):
            own[name] = value
            if type(value) is list:
                del value[length:]


def by_kind(objects: Iterable[Any]) -> dict[str, Any]:
    """Key objects by class name and index within that class, so other classes shift no key."""
    keyed, counters = {}, defaultdict[str, Iterator[int]](itertools.count)
    for each in objects:
        kind = type(each).__name__
        keyed[f"{kind} {next(counters[kind])}"] = each
    return keyed


def frozen(value: Any, most: int = _COPIED_BYTES) -> Any:
    """Return a copy that later changes won't reach. Arrays of over `most` bytes are shared."""
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update((key, frozen(item, most)) for key, item in value.items())
        return twin
    if type(value) in (list, tuple):
        # A long list is a log, whose entries don't change.
        is_flat = not value or len(value) > _MOST_COPIED or isinstance(value[-1], SCALARS)
        return type(value)(value if is_flat else (frozen(item, most) for item in value))
    if isinstance(value, (set, deque)):
        return copy.copy(value)
    if is_table(value) and getattr(value, "nbytes", math.inf) <= most:
        return value.detach().clone() if hasattr(value, "detach") else copy.copy(value)
    return value


def _generators_in(owners: tuple[object, ...]) -> Iterator[tuple[str, object]]:
    """Yield each generator with a path that is the same in every run, nearest first."""
    kinds: tuple[type, ...] = (random.Random,)
    if numpy := loaded("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState)
    if torch := loaded("torch"):
        kinds += (torch.Generator,)
    queue, seen = deque((key, each, 0) for key, each in by_kind(owners).items()), set[int]()
    while queue and len(seen) < _OBJECTS:
        path, value, depth = queue.popleft()
        kind = type(value)
        if id(value) in seen or issubclass(kind, (*SCALARS, type, random.SystemRandom)):
            continue
        seen.add(id(value))
        if issubclass(kind, kinds):
            yield path, value
        elif depth < _DEPTH and not is_table(value) and "memguard" not in kind.__module__:
            queue.extend((f"{path}.{name}", item, depth + 1) for name, item in _members(value))


def _members(value: Any) -> Iterable[tuple[object, object]]:
    if type(value) in (list, tuple):
        return enumerate(value[:_ITEMS])
    if type(value) is dict:
        return list(value.items()) if len(value) <= _ITEMS else ()
    # Not up to the trainer, which holds all else.
    return (pair for pair in attributes(value) if pair[0].lstrip("_") not in ("trainer", "model"))


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _started_accelerator() -> Any:
    """Return torch's module for the accelerator, such as `torch.cuda`, if one is in use."""
    torch = loaded("torch")
    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    module: Any = getattr(torch, device.type, None)
    if not hasattr(module, "get_rng_state"):
        return None
    return module if getattr(module, "is_initialized", module.is_available)() else None
