"""The record of a watched step: which operator made the contents of each storage, and from what.

The tape holds no tensor and no memory, so a step that fits keeps its peak.
"""

import copy
import functools
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from memguard_callbacks.aliases import Nest
from memguard_callbacks.torch_engine.operators import STATISTICS, Arguments, Schema
from memguard_callbacks.torch_engine.storages import CPU, Layout, Storage, storage_of

if TYPE_CHECKING:
    from memguard_callbacks.torch_engine.offload import OffloadBuffer

# A value this many operators deep gets no recipe, so that a long `generate` forgets its past.
_MOST_DEPTH = 4096
_QUANTIZED = frozenset((torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4))


class Value:
    """The contents of one storage between two writes.

    Attributes:
        storage: A weak reference. It gives None once the storage is dead or has been written to.
        recipe: How to compute the value again, if that is safe.
        is_evicted: Its storage is alive, but has no memory.
        is_evictable: The step has made its storage, or the engine was told that it may evict it.
        is_temporary: Its storage is the engine's own, made for a replay.
        claim: A weak reference to the `Claim` on it.
        pins: How many operators under way need it in memory.
        used: The tape's time at its latest use.
        module: The module whose call made it.
    """

    def __init__(self, nbytes: int, device: torch.device, is_evictable: bool) -> None:
        self.nbytes, self.device, self.is_evictable = nbytes, device, is_evictable
        self.storage: Callable[[], Storage | None] = _nothing
        self.claim: Callable[[], Claim | None] = _nothing
        self.recipe: Recipe | None = None
        self.module: torch.nn.Module | None = None
        self.is_evicted = self.is_temporary = False
        self.key = self.pins = self.used = self.depth = 0

    @property
    def is_resident(self) -> bool:
        return not self.is_evicted and self.storage() is not None


class Claim:
    """Keeps a value's contents within reach: in memory, offloaded, or through its recipe.

    An evicted storage holds one on its value, and a claim that relies on a recipe holds one on
    each of its inputs. So all that nobody needs any more is freed by reference counting.

    Attributes:
        storage: Held while the value is resident, even if the user's code has dropped it.
        offloaded: A copy in host memory or in a file.
        inputs: The claims on its recipe's inputs, if it relies on the recipe.
        burden, height: The cost and the length of the longest chain of replays that ends on it.
    """

    def __init__(self, value: Value) -> None:
        self.value, value.claim = value, weakref.ref(self)
        self.storage = None if value.is_evicted else value.storage()
        self.offloaded: OffloadBuffer | None = None
        self.inputs: list[Claim] | None = None
        self.burden, self.height = 0.0, 0

    @classmethod
    def on(cls, value: Value) -> "Claim":
        """Return the value's claim, which is made if there is none."""
        return value.claim() or cls(value)

    @property
    def has_backup(self) -> bool:
        """Return whether the value is offloaded or recomputable, so that its storage can go."""
        return self.offloaded is not None or self.inputs is not None


class View(NamedTuple):
    """A tensor as the tape knows it. Without a value, only its layout matters."""

    value: Value | None
    layout: Layout
    device: torch.device


class GeneratorState:
    """The state that a generator has now, or else the default generator of a device."""

    def __init__(self, source: torch.Generator | torch.device) -> None:
        is_on_host = isinstance(source, torch.device) and source.type in ("cpu", "meta")
        self.source = source = torch.default_generator if is_on_host else source
        if isinstance(source, torch.Generator):
            self._get, self._set = source.get_state, source.set_state
        else:
            module = torch.get_device_module(source)
            self._get = functools.partial(module.get_rng_state, source)
            self._set = functools.partial(module.set_rng_state, device=source)
        self._state = self._get()

    def restore(self) -> None:
        if not self._get().equal(self._state):
            self._set(self._state)


class Call:
    """One call of an operator, with a `View` in place of each tensor.

    Attributes:
        values: Those that it reads or writes.
        is_plain: Its views describe its tensors in full, so it can be replayed or split.
        rng: For a random operator, the state from just before it.
        outputs: Weak references to the values of its results, if it has several.
        cost: That of a replay, once the policy has estimated it.
    """

    def __init__(self, schema: Schema) -> None:
        self.operator, self.schema = schema.operator, schema
        self.args: list[Nest] = []
        self.kwargs: Arguments = {}
        self.values: list[Value] = []
        self.outputs: list[weakref.ref[Value]] = []
        self.device = CPU
        self.is_plain = True
        self.rng: GeneratorState | None = None
        self.cost: float | None = None

    def given(self) -> Arguments:
        """Return the arguments that the caller gave, by name."""
        return self.schema.by_name(self.args, self.kwargs)

    def arguments(self) -> Arguments:
        """Return all arguments by name, those left to their defaults included."""
        return {**self.schema.defaults, **self.given()}

    def views(self) -> Iterator[View]:
        return views_of([*self.args, *self.kwargs.values()])

    def targets(self) -> list[View]:
        """Return the tensors that the operator's schema says it changes in place."""
        given = self.given()
        return list(views_of([given.get(name) for name in self.schema.written]))

    def statistics(self) -> list[View]:
        """Return the BatchNorm running statistics that this call updates."""
        given = self.given() if self.schema.has_statistics else {}
        names = STATISTICS if given.get("training", True) else ()
        return list(views_of([given.get(name) for name in names]))

    def signature(self) -> Hashable:
        """Return a key that is equal for calls which need the same memory."""
        arguments = _hashable([*self.args, *self.kwargs.values()])
        return self.operator, self.device, arguments, *self.kwargs

    def changed(self, change: Callable[[View], View]) -> "Call":
        """Return the same call with `change` applied to each of its views."""
        twin = copy.copy(self)
        twin.args = map_views(change, self.args)
        twin.kwargs = {name: map_views(change, item) for name, item in self.kwargs.items()}
        twin.values = [view.value for view in twin.views() if view.value]
        return twin

    def with_values(self, others: dict[Value, Value]) -> "Call":
        return self.changed(lambda view: view._replace(value=others.get(view.value, view.value)))  # type: ignore[arg-type]

    def without_overwritten(self) -> "Call":
        """Return a call that doesn't depend on a target which it overwrites in full."""
        target = self.args[0]
        if not (self.schema.overwrites and target.layout.fills(target.value.nbytes)):
            return self
        return self.changed(lambda view: view._replace(value=None) if view is target else view)

    def run(self, given: Arguments) -> Nest:
        """Call the operator again, with the random numbers that it drew the first time."""
        if given.get("non_blocking"):  # The engine reads the result at once.
            given["non_blocking"] = False
        if (rng := self.rng) is None:
            return self.operator(**given)
        present = GeneratorState(rng.source)
        try:
            rng.restore()
            return self.operator(**given)
        finally:
            present.restore()


class Recipe(NamedTuple):
    """A value is result number `index` of `call`, laid out as `layout`."""

    call: Call
    index: int  # type: ignore[assignment]
    layout: Layout


def views_of(argument: Nest) -> Iterator[View]:
    if isinstance(argument, View):
        yield argument
    elif isinstance(argument, list):
        for item in argument:
            yield from views_of(item)


def map_views(function: Callable[[View], Nest], argument: Nest) -> Nest:
    """Return one of a call's arguments, with `function` applied to each view in it."""
    if isinstance(argument, View):
        return function(argument)
    if isinstance(argument, list):
        return [map_views(function, item) for item in argument]
    return argument


class Tape:
    """Follows the storages that a watched step touches, for as long as they live.

    Attributes:
        values: The present value of each storage, by the storage's `id`.
        evicted: The claims that evicted storages hold.
        exposed: For each storage whose memory other code may use unseen, how many reasons it has.
        made, peak: For each device, the bytes of the step's own storages that are alive, evicted
            or not, and the most that this has been.
    """

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}
        self.evicted: dict[int, Claim] = {}
        self.exposed: Counter[int] = Counter()
        self.made: dict[torch.device, int] = defaultdict(int)
        self.peak: dict[torch.device, int] = defaultdict(int)
        self.time = itertools.count(1).__next__
        self._own: dict[int, Value] = {}

    def value_of(self, tensor: torch.Tensor) -> Value | None:
        """Return the present value of a tensor's storage, or None if it has none, as if sparse."""
        try:
            storage = storage_of(tensor)
        except RuntimeError:
            return None
        if (value := self.values.get(id(storage))) is None:
            value = self.attach(Value(storage.nbytes(), tensor.device, False), storage)
            if not storage.resizable():  # NumPy or another process owns the memory.
                self.exposed[value.key] += 1
        value.used = self.time()
        return value

    def describe(self, schema: Schema, args: Nest, kwargs: Arguments) -> Call:
        """Return a `Call` that records an operator's arguments, before it runs."""
        call = Call(schema)
        call.args = [self._described(call, item) for item in args]
        if schema.reads_only_shape and call.is_plain:
            call.args[0], call.values = call.args[0]._replace(value=None), call.values[1:]
        if kwargs:
            call.kwargs = {name: self._described(call, item) for name, item in kwargs.items()}
            if device := kwargs.get("device"):
                call.device = _with_index(device)
        return call

    def add_result(self, storage: Storage, nbytes: int, device: torch.device) -> Value:
        """Begin to follow a storage that the step has made."""
        value = self.attach(Value(nbytes, device, True), storage)
        self._own[value.key], value.used = value, self.time()
        made = self.made[device] = self.made[device] + nbytes
        if made > self.peak[device]:
            self.peak[device] = made
        return value

    def own_values(self) -> list[Value]:
        """List the first value of each storage that the step has made and that is alive."""
        return list(self._own.values())

    def add_version(self, old: Value, new: Value | None = None) -> Value:
        """Give a storage a new value, after a write. The old one lives on only through backups."""
        storage = old.storage()
        assert storage is not None
        new = new or Value(storage.nbytes(), old.device, old.is_evictable)
        new.storage, new.key, new.module, new.used = old.storage, old.key, old.module, self.time()
        self.values[old.key] = new
        self.detach(old)
        return new

    def detach(self, value: Value) -> None:
        """Note that a value's storage no longer holds it."""
        if self.values.get(value.key) is value:
            del self.values[value.key]
        value.storage, value.is_evicted, value.key = _nothing, False, 0
        if claim := value.claim():
            claim.storage = None

    def set_recipe(self, value: Value, call: Call, index: int, layout: Layout) -> None:
        """Record how to recompute a value, unless other code may change its inputs unseen."""
        depth = 0
        for source in call.values:
            if source.key in self.exposed:
                return
            depth = max(depth, source.depth)
        if depth < _MOST_DEPTH and value.key not in self.exposed:
            value.recipe, value.depth = Recipe(call, index, layout), depth + 1

    def attach(self, value: Value, storage: Storage) -> Value:
        """Record that `storage` holds `value`, and return the value."""
        value.key = key = id(storage)
        value.storage = weakref.ref(storage, functools.partial(self._forget, key))
        value.is_evicted, self.values[key] = False, value
        return value

    def forget_the_dead(self) -> None:
        """Drop the entries of freed storages whose weakref callback Ctrl-C has cut short."""
        for value in [*self.values.values(), *(claim.value for claim in self.evicted.values())]:
            if value.storage() is None:
                self._forget(value.key, None)

    def clear(self) -> None:
        for table in (self.values, self.evicted, self.exposed, self._own):
            table.clear()

    def _described(self, call: Call, item: Nest) -> Nest:
        if isinstance(item, torch.Tensor):
            value, device = self.value_of(item), item.device
            if call.device == CPU:
                call.device = device
            if value is not None:
                call.values.append(value)
            if value is None or item.is_nested or not is_plain(item):
                call.is_plain = False
                return View(value, Layout(item.dtype, (), (), 0), device)
            return View(value, Layout.of(item), device)
        if isinstance(item, (list, tuple)):
            return [self._described(call, inner) for inner in item]
        return item

    def _forget(self, key: int, _: object) -> None:
        """Drop a freed storage's entries. May run at any time, on any thread."""
        self.values.pop(key, None)
        self.exposed.pop(key, None)
        if value := self._own.pop(key, None):
            self.made[value.device] -= value.nbytes
        self.evicted.pop(key, None)


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a dense tensor's layout and storage say all about its elements."""
    return not (tensor.is_conj() or tensor.is_neg() or tensor.dtype in _QUANTIZED)


def _with_index(device: torch.device) -> torch.device:
    is_complete = device.index is not None or device.type in ("cpu", "meta")
    return device if is_complete else torch.empty(0, device=device).device


def _hashable(argument: Nest) -> Hashable:
    if isinstance(argument, View):
        return argument.layout[:3]
    if isinstance(argument, list):
        return tuple(map(_hashable, argument))
    # A rate may change with each step. True and 1 are equal, but give results of other types.
    return type(argument).__name__, None if isinstance(argument, float) else argument


def _nothing() -> None:
    return None
