"""The state of a fit's random generators, and how to find, name and copy such state."""

import copy
import itertools
import math
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from memguard_callbacks.frameworks import loaded
from memguard_callbacks.probes.objects import attributes
from memguard_callbacks.rescue.identity import SCALARS, is_table

State: TypeAlias = dict[str, Any]
"""Values by name, which can be pickled."""

_DEPTH, _OBJECTS, _ITEMS = 8, 3000, 32
_COPIED_BYTES, _MOST_COPIED = 4096, 1024


class Generators:
    """The global random generators, and those that some objects keep for themselves."""

    def __init__(self, *owners: object) -> None:
        kinds = _generator_kinds()
        self._own = {
            p: each for p, each in objects_in(owners, kinds) if issubclass(type(each), kinds)
        }

    def __len__(self) -> int:
        return len(self._own)

    def add_those_of(self, owners: Iterable[object]) -> None:
        """Follow the generators that these have as attributes now, which a hook may have made."""
        kinds = _generator_kinds()
        for key, owner in by_kind(owners).items():
            for name, value in attributes(owner):
                if issubclass(type(value), kinds) and type(value) is not random.SystemRandom:
                    self._own[f"{key}.{name}"] = value

    def missing(self, state: State) -> list[str]:
        """Return the paths of the objects' own generators that `state` has and this lacks."""
        return [path for path in state if "." in path and path not in self._own]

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


def by_kind(objects: Iterable[Any]) -> dict[str, Any]:
    """Key objects by class name and index within that class, so other classes shift no key."""
    keyed, counters = {}, defaultdict[str, Iterator[int]](itertools.count)
    for each in objects:
        kind = type(each).__name__
        keyed[f"{kind} {next(counters[kind])}"] = each
    return keyed


def frozen(value: Any, most: float = _COPIED_BYTES) -> Any:
    """Return a copy that later changes won't reach. Arrays of over `most` bytes are shared."""
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items() if len(value) <= _MOST_COPIED or most == math.inf else ():
            twin[key] = frozen(item, most)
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


def objects_in(
    owners: Iterable[object], leaves: tuple[type, ...] = ()
) -> Iterator[tuple[str, object]]:
    """Yield the owners and what they hold, nearest first, by paths that every run agrees on.

    Args:
        owners: Where to begin.
        leaves: Types whose members are left out.
    """
    queue, seen = deque((key, each, 0) for key, each in by_kind(owners).items()), set[int]()
    while queue and len(seen) < _OBJECTS:
        path, value, depth = queue.popleft()
        kind = type(value)
        if id(value) in seen or issubclass(kind, (*SCALARS, type, random.SystemRandom)):
            continue
        seen.add(id(value))
        yield path, value
        is_leaf = issubclass(kind, leaves) or is_table(value) or "memguard" in kind.__module__
        if depth < _DEPTH and not is_leaf:
            queue.extend((f"{path}.{name}", item, depth + 1) for name, item in _members(value))


def _generator_kinds() -> tuple[type, ...]:
    kinds: tuple[type, ...] = (random.Random,)
    if numpy := loaded("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState)
    if torch := loaded("torch"):
        kinds += (torch.Generator,)
    return kinds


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
