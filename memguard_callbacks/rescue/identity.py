"""Digests that tell one fit from another, and one value from what it was before.

They read attributes and a sample of each array, and never a batch: reading one would run the
user's code, open files ahead of the loader's workers, and draw random numbers.
"""

import enum
import hashlib
import itertools
import numbers
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from memguard_callbacks.frameworks import loaded

SCALARS = (type(None), numbers.Number, str, bytes, os.PathLike, enum.Enum)
_ROWS, _VALUES, _OBJECTS, _DEPTH = 32, 4096, 2000, 40
_SORTED = 1 << 20
_first_seen: dict[int, str] = {}


class Seeding(NamedTuple):
    """The script's seed, and a digest of the RNG state if numbers have been drawn from it."""

    seed: int | None = None
    rng: str = ""


@dataclass(frozen=True)
class Identity:
    """What a fit is.

    Attributes:
        parts: Digests by the user's word for each, such as "model" or "data". All must agree.
        start: A digest of the weights that it starts from.
        rng: A digest of the seeded RNG state that has made those weights, or "" if there is none.
        number: How many fits with the same parts its process has begun before.
    """

    parts: dict[str, str]
    start: str
    rng: str
    number: int = 0

    @classmethod
    def of(cls, start: str, seeding: Seeding, **parts: object) -> "Identity":
        """Build an identity from descriptions whose `repr` is the same in every run."""
        digests = {name: _hashed([part]) for name, part in {**parts, "seed": seeding.seed}.items()}
        return cls(digests, start, seeding.rng if start else "")

    @property
    def key(self) -> str:
        return _hashed(self.parts.items())


def digest(value: object) -> str:
    """Return a digest of a value, which changes if its rows or their order do."""
    return _hashed(_Sampler(is_ordered=True).features(value, 0))


def data_digest(data: object) -> str:
    """Return a digest of a data set, which is the same in each run of a script.

    A data set that several fits share counts as it was first seen, since a fit may fill its
    caches and counters, and a later run skips that fit.
    """
    return _hashed(_Sampler(is_ordered=False).features(data, 0))


def settings_in(value: object) -> object:
    """Return the numbers, text and flags in a configuration, without names or other objects."""
    if isinstance(value, Mapping):
        # Names count the objects made before, and the number of workers changes no result.
        kept = (key for key in value if key != "name" and "worker" not in str(key))
        return [(str(key), settings_in(value[key])) for key in sorted(kept, key=str)]
    if isinstance(value, (list, tuple)):
        return [settings_in(item) for item in value]
    return value if isinstance(value, SCALARS) else type(value).__name__


def is_table(value: object) -> bool:
    """Return whether this is an array, a tensor or a data frame."""
    return hasattr(type(value), "shape") and hasattr(type(value), "__getitem__")


def _hashed(features: Iterable[object]) -> str:
    summary = hashlib.blake2b(digest_size=8)
    for feature in features:
        summary.update(feature if isinstance(feature, bytes) else ascii(feature).encode())
    return summary.hexdigest()


class _Sampler:
    """Yields a bounded sample of a value. Unless `is_ordered`, row numbers count in any order."""

    def __init__(self, is_ordered: bool) -> None:
        self._is_ordered = is_ordered
        self._budget = _OBJECTS

    def features(self, value: Any, depth: int) -> Iterator[object]:
        if isinstance(value, SCALARS):
            yield value
            return
        self._budget -= 1
        yield type(value).__name__
        if self._budget < 0 or depth > _DEPTH:
            return
        with suppress(Exception):  # What can't be read counts by its type alone.
            if is_table(value):
                yield tuple(value.shape)
                yield from self._table(value, depth)
            elif isinstance(value, (Mapping, list, tuple, range)):
                yield len(value)
                yield from self._container(value, depth)
            elif _holds_data(value):
                yield self._data_set(value, depth)

    def _container(self, value: Any, depth: int) -> Iterator[object]:
        is_short = len(value) <= _VALUES
        if isinstance(value, Mapping):
            value = list(itertools.islice(value.items(), _VALUES))
        elif not self._is_ordered and len(value) <= _SORTED and isinstance(value[0], int):
            value = sorted(value)  # Row numbers, which an unseeded script shuffles.
        is_whole = is_short and isinstance(value[0], SCALARS)
        for item in value[:: 1 if is_whole else _stride(len(value), _ROWS)]:
            yield from self.features(item, depth + 1)

    def _table(self, table: Any, depth: int) -> Iterator[object]:
        numpy, shape = loaded("numpy"), tuple(table.shape)
        is_column = len(shape) == 1
        are_row_numbers = is_column and type(table) is numpy.ndarray and table.dtype.kind in "iu"
        if are_row_numbers and not self._is_ordered and table.size <= _SORTED:
            table = numpy.sort(table)
        rows = slice(None, None, _stride(shape[0] if shape else 1, _VALUES if is_column else _ROWS))
        if hasattr(table, "with_format"):  # Of `datasets`, without its transforms.
            yield from self.features(table.with_format("arrow")[rows].to_pydict(), depth + 1)
            return
        sample = getattr(table, "iloc", table)[rows] if shape else table
        if hasattr(sample, "detach"):
            sample = sample.detach().cpu().real.double()
        values = numpy.asarray(sample).reshape(-1)
        values = values[:: _stride(len(values), _VALUES) | 1]  # Odd, so as to meet each column.
        if values.dtype.hasobject:
            yield from self.features(values.tolist(), depth + 1)
        else:
            yield values.tobytes()

    def _data_set(self, data: object, depth: int) -> str:
        if id(data) not in _first_seen:
            kept = [value for name, value in vars(data).items() if _describes_data(name)]
            found = _hashed(f for value in kept for f in self.features(value, depth + 1))
            weakref.finalize(data, _first_seen.pop, id(data), None).atexit = False
            _first_seen[id(data)] = found
        return _first_seen[id(data)]


def _holds_data(value: object) -> bool:
    kind = type(value)
    return not callable(value) and (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))


def _describes_data(attribute: str) -> bool:
    return not any(word in attribute for word in ("cache", "worker", "multiprocessing", "queue"))


def _stride(length: int, most: int) -> int:
    return max(-(-length // most), 1)
