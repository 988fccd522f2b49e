"""The plain data that a fit changes on the user's own objects, such as a callback's best score."""

import math
import os
from collections.abc import Callable, Container, Iterable, Iterator, Set
from typing import Any, TypeAlias

from memguard_callbacks.frameworks import Buffer
from memguard_callbacks.probes.objects import container_kind
from memguard_callbacks.rescue.identity import SCALARS, is_table
from memguard_callbacks.rescue.plain_data import KEPT_BYTES, checksum, filled, is_a_time, plain_size
from memguard_callbacks.rescue.state import State, by_kind, frozen

_TALLIES = (int, float, list)
_Place: TypeAlias = tuple[str, str]
"""An owner's key, and the name of its attribute."""
Values: TypeAlias = dict[_Place, object]
"""The values of some attributes."""


class Attributes:
    """Captures and restores the plain attributes of some objects.

    An array or a container that the fit has changed in place is restored in place, since the script
    may hold it too.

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
        room: Callable[[], int] = lambda: 0,
        skipped: Container[str] = (),
        weights: Callable[[], Set[Buffer]] = frozenset,
    ) -> None:
        self._room, self._skipped, self._weights = room, skipped, weights
        self._owners = by_kind(owner for owner in owners if hasattr(owner, "__dict__"))
        plain = dict(self._plain(KEPT_BYTES))
        self._unchanged = {} if keeps_all else {at: checksum(value) for at, value in plain.items()}
        self._first_ids = {at: id(value) for at, value in plain.items()}
        self._flags = _Flags(self._owners, plain)

    def capture(self) -> State:
        """Return copies of the attributes that have changed."""
        plain, values = dict(self._plain(self._room() + KEPT_BYTES)), {}
        for at, value in plain.items():
            if at not in self._unchanged or self._unchanged[at] != checksum(value):
                self._unchanged.pop(at, None)  # It needn't be compared again.
                is_on_host = is_table(value) and getattr(value, "is_cpu", True)
                values[at] = frozen(value, KEPT_BYTES) if is_on_host else frozen(value)
        self._first_ids = {at: id(value) for at, value in plain.items()} | self._first_ids
        in_place = {at for at in values if self._first_ids[at] == id(plain[at])}
        return {"values": values, "in_place": in_place, "flags": self._flags.capture(plain)}

    def numbers(self) -> Values:
        """Return the attributes that are numbers now, for `restore_early`."""
        return {at: value for at, value in self._all() if type(value) in (int, float)}

    def restore(self, state: State) -> None:
        """Set the attributes that `capture` has returned."""
        if state:
            withheld = self._flags.restore(state["flags"], state["values"])
            self._set({at: v for at, v in state["values"].items() if at not in withheld}, state)

    def restore_early(self, state: State, numbers: Values) -> None:
        """Set them for hooks that run again, with the `numbers` that those saw the first time.

        Flags are left, so that a hook which acts only once does so in this process too.
        """
        values = state["values"].items()
        self._set({at: numbers.get(at, v) for at, v in values if type(v) is not bool}, state)

    def backup(self) -> "Tallies":
        """Return a backup of the numbers and lists among the attributes, for a step that fails."""
        return Tallies((vars(self._owners[key]), name) for (key, name), _ in self._all())

    def _set(self, values: Values, state: State) -> None:
        for (key, name), saved in values.items():
            if key not in self._owners:
                continue
            self._unchanged.pop((key, name), None)
            own, value = vars(self._owners[key]), frozen(saved, math.inf)
            if _is_a_lost_path(value, own.get(name)):
                continue
            if (key, name) in state["in_place"]:
                own[name] = filled(own.get(name), value)
            else:
                own[name], self._first_ids[key, name] = value, 0

    def _all(self) -> Iterator[tuple[_Place, Any]]:
        for key, owner in self._owners.items():
            for name, value in list(vars(owner).items()):
                if not (name in self._skipped or is_a_time(name, value)):
                    yield (key, name), value

    def _plain(self, room: int) -> Iterator[tuple[_Place, Any]]:
        shared = self._weights()
        for at, value in self._all():
            size = plain_size(value, shared)
            if size <= room or (is_table(value) and math.isfinite(size)):
                yield at, value


class _Flags:
    """Notes the flags that were flipped as an object was made, as `is_built` and `is_first` are.

    Such a flag is restored only if the object is there. Otherwise the object is made again.
    """

    def __init__(self, owners: State, plain: Values) -> None:
        self._owners = owners
        self._values, self._objects = _flags_in(plain), self._objects_but(plain)
        self._stand_for: dict[_Place, set[_Place]] = {}

    def capture(self, plain: Values) -> dict[_Place, set[_Place]]:
        values, objects = _flags_in(plain), self._objects_but(plain)
        made = objects - self._objects
        for at, _ in values.items() - self._values.items():
            self._stand_for[at] = {place for place in made if place[0] == at[0]}
        self._values, self._objects = values, objects
        return dict(self._stand_for)

    def restore(self, stand_for: dict[_Place, set[_Place]], saved: Values) -> set[_Place]:
        """Go on from what `capture` has returned. Return the flags whose objects are missing."""
        present = self._objects_but({})
        withheld = {at for at, objects in stand_for.items() if not objects <= present}
        self._stand_for = dict(stand_for)
        self._values |= {at: flag for at, flag in _flags_in(saved).items() if at not in withheld}
        return withheld

    def _objects_but(self, plain: Container[_Place]) -> set[_Place]:
        """Return where the owners hold objects, submodules and containers that aren't empty."""
        found = set()
        for key, owner in self._owners.items():
            children = owner.named_children() if hasattr(type(owner), "named_children") else ()
            for name, value in (*vars(owner).items(), *children):
                is_empty = container_kind(value) and not len(value)
                if not (isinstance(value, SCALARS) or is_empty or (key, name) in plain):
                    found.add((key, name))
        return found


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


def _flags_in(values: Values) -> dict[_Place, bool]:
    return {at: value for at, value in values.items() if type(value) is bool}


def _is_a_lost_path(saved: object, own: object) -> bool:
    """Return whether this process has made its own folder in place of one that is gone."""
    kinds = str, os.PathLike
    if not (isinstance(saved, kinds) and isinstance(own, kinds)):
        return False
    return os.path.isdir(own) and not os.path.exists(saved)
