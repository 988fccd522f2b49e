"""What a fit changes in the attributes of callbacks, modules and data sets."""

import itertools
import math
import numbers
import re
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from memguard_callbacks.frameworks import Buffer
from memguard_callbacks.probes.objects import container_kind, some_entries
from memguard_callbacks.probes.tensors import buffers_of
from memguard_callbacks.rescue.identity import SCALARS, digest, is_table
from memguard_callbacks.rescue.state import State, by_kind, frozen
from memguard_callbacks.sizes import MIB

_DEPTH, _ITEMS = 8, 32
_COPIED_BYTES, _KEPT_BYTES = 4096, 32 * MIB
_TALLIES = (int, float, list)
_OF_CONTAINERS = ("builtins", "collections")
_TENSORS = ("Tensor", "EagerTensor", "ArrayImpl")
_MONTH_SECONDS, _IMPORTED = 30 * 86400, time.monotonic()
_TIMER = re.compile("time|start|beg[aiu]n|clock|tic|t0")
_NEEDS = "what flags stand for"


class Attributes:
    """The plain data that a fit changes on some objects, such as a callback's best score.

    Args:
        owners: The objects.
        keeps_all: Also keep what it leaves unchanged, which is mostly their settings and data.
        room: Returns the bytes that a list or dict may hold. A larger one is a cache or a leak.
        skipped: The names of attributes that a framework keeps.
        weights: Gives the model's memory. A tensor that shares it is left to go on sharing it.

    A flag that came up together with another kind of object, as `is_built` does, is restored only
    if that object is there. Otherwise the object is built again.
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
        self._names = {key: _names_in_use(owner) for key, owner in self._owners.items()}
        self._needs: dict[tuple[str, str], set[str]] = {}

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
            earlier, self._names[key] = self._names[key], _names_in_use(owner)
            new = self._names[key] - earlier
            flags = (name for name in new if state[key].get(name) is True)
            self._needs |= {(key, flag): new - state[key].keys() for flag in flags}
        return {**state, _NEEDS: dict(self._needs)}

    def restore(self, state: State) -> None:
        """Set the attributes that `capture` has returned."""
        self._needs = dict(state.get(_NEEDS, {}))
        for key in self._owners.keys() & state.keys():
            in_use = _names_in_use(self._owners[key])
            for name, value in state[key].items():
                if not self._needs.get((key, name), set()) <= in_use:
                    continue
                self._at_first.pop((key, name), None)
                self._names[key].add(name)
                own = vars(self._owners[key])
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
            if not (_is_a_time(name, value) or name in self._skipped):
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
        if _is_array(value):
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


class Hyperparameters:
    """What hooks tune on objects that we can't judge, such as a dropout's rate or an image size.

    These are the public numbers, flags and text that an object has as the fit begins. If anything
    else of it changes, they may describe a cache or an open file of this process, and are left.

    Args:
        owners: The objects, by names that are the same in every run.
        skipped: The names of attributes that a framework keeps.
    """

    def __init__(self, owners: Mapping[str, object], skipped: Container[str] = ()) -> None:
        self._owners, self._skipped = owners, skipped
        self._at_first = {key: self._values(owner) for key, owner in owners.items()}
        self._rest = {key: self._rest_of(key) for key, values in self._at_first.items() if values}

    def capture(self) -> State:
        """Return those that have changed."""
        state = {}
        for key, rest in self._rest.items():
            first, now = self._at_first[key], self._values(self._owners[key])
            if now != first and self._rest_of(key) == rest:
                state[key] = {name: now[name] for name in now if now[name] != first[name]}
        return state

    def restore(self, state: State) -> None:
        for key in self._owners.keys() & state.keys():
            vars(self._owners[key]).update(state[key])

    def _values(self, owner: object) -> State:
        return {
            name: value
            for name, value in getattr(owner, "__dict__", {}).items()
            if not (name.startswith("_") or name in self._skipped)
            and _is_hyperparameter(value)
            and not _is_a_time(name, value)
        }

    def _rest_of(self, key: str) -> State:
        """Return what shows a change in an owner's other attributes."""
        return {
            name: _mark_of(value)
            for name, value in vars(self._owners[key]).items()
            if name not in self._skipped and name not in self._at_first[key]
        }


def _names_in_use(owner: Any) -> set[str]:
    """Return the names of an object's attributes and submodules, unless they are None or False."""
    members = [*getattr(owner, "__dict__", {}).items(), *getattr(owner, "named_children", tuple)()]
    return {name for name, value in members if value is not None and value is not False}


def _mark_of(value: Any) -> object:
    if isinstance(value, SCALARS) or _is_array(value):
        return digest(value)
    return id(value), container_kind(value) and len(value)


def _is_array(value: object) -> bool:
    package = type(value).__module__.partition(".")[0]
    return type(value).__name__ in _TENSORS or (package in ("numpy", "pandas") and is_table(value))


def _is_hyperparameter(value: object) -> bool:
    if type(value) is tuple:
        return len(value) <= _ITEMS and all(map(_is_hyperparameter, value))
    return isinstance(value, (numbers.Real, str))


def _is_a_time(name: str, value: object) -> bool:
    """Return whether an attribute is a timer's, which must start anew in each process."""
    if not isinstance(value, float):
        return False
    # The monotonic clock's readings may be as small as any other number.
    is_recent = _IMPORTED <= value <= time.monotonic() and bool(_TIMER.search(name))
    return is_recent or abs(value - time.time()) < _MONTH_SECONDS
