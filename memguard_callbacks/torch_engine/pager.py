"""Making room: evicting values, bringing them back, and trying an operator again."""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from operator import attrgetter
from typing import TypeVar

import torch

from memguard_callbacks.diagnosis import explain
from memguard_callbacks.events import tell
from memguard_callbacks.frameworks.torch import free_memory
from memguard_callbacks.probes.host import available
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import empty_device_cache, release
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.recovery.malloc import tighten_heap_for_parts
from memguard_callbacks.sizes import MIB
from memguard_callbacks.torch_engine import policy
from memguard_callbacks.torch_engine.offload import NoRoom, OffloadBuffer, Offloader
from memguard_callbacks.torch_engine.operators import STATISTICS, Operator
from memguard_callbacks.torch_engine.storages import (
    CPU,
    Layout,
    Storage,
    give_memory,
    new_evicted,
    storage_of,
    take_memory,
)
from memguard_callbacks.torch_engine.tape import Call, Claim, Tape, Value, View, map_views

T = TypeVar("T")
# Smaller blocks lie in the heap, and freeing them gives nothing back.
LEAST_ON_CPU = 64 << 10
MACHINE_MARGIN = 64 * MIB
"""Of the machine's memory, for what Python and the kernels allocate unseen."""
# Small tensors can fill a limit to the last page, where Python itself would crash.
_HOST_RESERVE = 4 * MIB
# Under a budget, this share of what the step can hold is kept free, and made free at a time.
_SPARE_SHARE = 1 / 24
_MOST_WORKSPACE = 2.0
PATIENCE = 64
_ONEDNN_FAILED = "could not create a primitive"
_IS_RESIDENT = attrgetter("is_resident")


class OutOfRoom(Exception):
    """Something doesn't fit although all has been evicted. A message names its operator."""


class MustBeWhole(OutOfRoom):
    """An operator that doesn't fit has no batching rule. Its name is the message."""


class Room:
    """One device's room. Reading it is too slow for each operator, so it is read when low."""

    def __init__(self, device: torch.device, limit: HostLimit) -> None:
        self._device, self._limit = device, limit
        self._left = -math.inf
        self._on_machine = -math.inf if device.type == "cpu" else math.inf

    def spend(self, nbytes: int) -> None:
        """Subtract an allocation. Frees are not added back, so the estimate is never too high."""
        self._left -= nbytes
        self._on_machine -= nbytes

    def note_freed(self, nbytes: int) -> None:
        """Add an eviction's bytes, which a reading may miss since a heap keeps its small blocks."""
        self._left += nbytes

    def left(self, wanted: float = math.inf) -> float:
        """Return the bytes left, read anew unless they are surely more than `wanted`."""
        if self._left < wanted:
            is_host = self._device.type == "cpu"
            self._left = (
                self._limit.headroom() if is_host else free_memory(self._device, 4 * wanted)
            )
        return min(self._left, self.on_machine(min(wanted, self._left)))

    def on_machine(self, wanted: float) -> float:
        """Return the RAM left before an OOM kill, read anew unless surely more than `wanted`."""
        if self._on_machine < wanted:
            self._on_machine = available() - MACHINE_MARGIN
        return self._on_machine


class Pager:
    """Moves a tape's values out of memory and back.

    Args:
        workspaces: For operators that have failed, the memory that they need beside their tensors,
            as a share of those. It outlasts the step.
        older: Gives tensors from before the step that may be evicted too.

    Attributes:
        keeps_budget: Room is made before each operator, and not only once it has failed.
        fill_in_chunks: Computes a value whose recipe doesn't fit whole.
        on_failure: Told of each refused allocation.
        patience: How many more ways may be tried for the operator under way.
        lacks_offload_room: Some value had to stay for want of host memory and disk.
    """

    def __init__(
        self,
        tape: Tape,
        attempts: Attempts,
        workspaces: dict[Operator | None, float],
        older: Callable[[], Iterable[torch.Tensor]],
    ) -> None:
        self.tape = tape
        self.remedies = policy.Remedies()
        self.offloader = Offloader(attempts.run.settings.spill_dir)
        self.keeps_budget = self.lacks_offload_room = False
        self.patience = PATIENCE
        self.fill_in_chunks: Callable[[Value], Storage]
        self.on_failure: Callable[[BaseException], object] = id
        self.attempts, self._workspaces = attempts, workspaces
        self._older, self._has_older = older, False
        self._rooms: dict[torch.device, Room] = {}
        self._spare: dict[torch.device, float] = defaultdict(float)
        self._reserve = _host_reserve()

    def begin_step(self, keeps_budget: bool) -> None:
        """Reset the figures for a new step. Values that an earlier one evicted stay evicted."""
        self.remedies, self._has_older = policy.Remedies(), False
        self.keeps_budget = keeps_budget or bool(self.tape.evicted)
        self.tape.peak.clear()
        self._rooms.clear()
        self._spare.clear()

    def close(self) -> None:
        """Drop the model and the offload file now, since the pager is in a reference cycle."""
        self.remedies, self._older, self._reserve = policy.Remedies(), tuple, None
        self.offloader, self.on_failure = Offloader(None), id

    # Room

    def room(self, device: torch.device) -> Room:
        if (room := self._rooms.get(device)) is None:
            room = self._rooms[device] = Room(device, self.attempts.limit)
        return room

    def capacity(self, device: torch.device) -> float:
        """Return the bytes that would be free on a device if all were evicted that can be."""
        return self.room(device).left() + sum(value.nbytes for value in self._evictable(device))

    def has_room_to_spare(self, device: torch.device, nbytes: int) -> bool:
        """Return whether `nbytes` fit without an eviction, and leave some for unwatched code."""
        return self.room(device).left() > nbytes + 2 * self._spare[device]

    def make_room(self, device: torch.device, nbytes: float) -> None:
        """Evict until `nbytes` and some to spare are free, as far as that can be done."""
        if device not in self._spare and (capacity := self.capacity(device)) < math.inf:
            self._spare[device] = max(capacity, 0) * _SPARE_SHARE
        wanted = nbytes + (spare := self._spare[device])
        if (left := self.room(device).left(wanted)) < wanted:
            self._evict(device, wanted + spare - left)

    def attempt(
        self,
        function: Callable[[], T],
        device: torch.device,
        nbytes: int = 0,
        call: Call | None = None,
    ) -> T:
        """Call a function that allocates, with more room each time that it runs out.

        Args:
            function: It must leave all as it was if it fails.
            device: Where it allocates.
            nbytes: The size of its results, if known.
            call: What it runs, to learn the operator's workspace.

        Raises:
            OutOfRoom: It fails whatever is evicted.
        """
        operator, shortfall, has_failed = call and call.operator, 0.0, False
        tensors = nbytes + sum(value.nbytes for value in call.values) if call else nbytes
        if self.keeps_budget:
            workspace = self._workspaces.get(operator, 0) * min(tensors, 3 * nbytes)
            self.make_room(device, nbytes + workspace)
        while True:
            try:
                return function()
            except Exception as error:
                if not (resource := self.oom_resource(error)):
                    raise
                failed = CPU if resource == "host_memory" else device
                asked = explain(error).requested_bytes or 0
                is_first = self.note_failure(error)
                if has_failed and _ONEDNN_FAILED in str(error) and _turn_off_onednn():
                    continue
            if is_first:  # Garbage may be all that was in the way.
                continue
            left = self.room(failed).left()
            if asked > max(self.capacity(failed), 0) + tensors:
                raise OutOfRoom
            if nbytes and left > nbytes:
                learned = min(1.25 * (left - nbytes) / tensors + 0.1, _MOST_WORKSPACE)
                self._workspaces[operator] = max(self._workspaces.get(operator, 0), learned)
            shortfall = max(2 * shortfall, max(asked, nbytes) + self._spare[failed], 1)
            if not self._evict(failed, shortfall) and has_failed:
                raise OutOfRoom
            if not asked:  # It is a library such as cuBLAS, which allocates outside torch's cache.
                empty_device_cache()
            has_failed = True

    def oom_resource(self, error: BaseException) -> str | None:
        """Name the memory that an error is about. Reading it takes some, so free the reserve."""
        self._reserve = None
        return self.attempts.oom_resource(error)

    def note_failure(self, error: BaseException) -> bool:
        """Record an OOM, and evict ahead of each operator from now on.

        Returns whether it is the step's first.
        """
        self._reserve, self.keeps_budget = None, True
        self.on_failure(error)
        if is_first := self.remedies.error is None:
            self.remedies.error = error
            tighten_heap_for_parts()
            release(error)
        error.__traceback__ = None  # Its frames hold the operator's tensors.
        return is_first

    # Evicting

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Mark tensors from before the step as evictable."""
        for value in filter(None, map(self.tape.value_of, tensors)):
            if not value.is_evictable:
                value.is_evictable, value.used = True, 0

    def back_up(self, value: Value) -> Claim:
        """Offload a value or arrange to recompute it, whichever is quicker; else raise `NoRoom`."""
        claim, most = Claim.on(value), policy.offload_cost(value)
        if claim.has_backup:
            return claim
        if policy.replay_cost(value, most) > most:
            try:
                layout = Layout.of_bytes(value.nbytes)
                (buffer := self.new_buffer(value)).write(layout, layout.on(claim.storage))
                claim.offloaded = buffer
                return claim
            except NoRoom:
                if policy.replay_cost(value) == math.inf:
                    raise
        self.remedies.recomputed[value.module] = None
        return self.rely_on_recipe(value)

    def rely_on_recipe(self, value: Value) -> Claim:
        """Keep a value recomputable by claiming its inputs, and theirs if those are gone."""
        assert value.recipe
        claim, inputs = Claim.on(value), []
        for source in value.recipe.call.values:
            inputs.append(inner := Claim.on(source))
            before = inner.height, inner.burden
            inner.height = max(inner.height, claim.height + 1)
            inner.burden = max(inner.burden, claim.burden + policy.own_cost(value))
            is_replayed = not (source.is_resident or inner.offloaded)
            if is_replayed and (inner.inputs is None or before != (inner.height, inner.burden)):
                self.rely_on_recipe(source)
        claim.inputs = inputs
        return claim

    def new_buffer(self, value: Value) -> OffloadBuffer:
        try:
            buffer = self.offloader.allocate(value.nbytes, value.device)
        except NoRoom:
            self.lacks_offload_room = True
            raise
        self.remedies.offloaded += value.nbytes
        self.remedies.extra_work += policy.offload_cost(value)
        self.remedies.place = buffer.place
        return buffer

    def before_write(self, values: list[Value]) -> None:
        """Back up values that are about to be overwritten, if evicted ones depend on them."""
        # Backing one up through its recipe may put a claim on another.
        while due := [v for v in values if (claim := v.claim()) and not claim.has_backup]:
            try:
                self.back_up(due[0])
            except NoRoom:
                raise OutOfRoom from None

    def mark_evicted(self, claim: Claim) -> None:
        claim.value.is_evicted, claim.storage, self.keeps_budget = True, None, True
        self.tape.evicted[claim.value.key] = claim

    def _evictable(self, device: torch.device) -> list[Value]:
        if not self._has_older:
            self._has_older = True
            self.adopt(self._older())
        least, exposed = LEAST_ON_CPU if device == CPU else 64, self.tape.exposed
        return [
            value
            for value in list(self.tape.values.values())
            if value.is_evictable and value.nbytes >= least and value.device == device
            if not (value.is_evicted or value.pins or value.key in exposed)
        ]

    def _evict(self, device: torch.device, nbytes: float) -> int:
        freed = 0
        for value in policy.in_order_of_eviction(self._evictable(device), self.tape.time()):
            if (storage := value.storage()) is None or not storage.resizable():
                continue
            with suppress(NoRoom):
                self.mark_evicted(self.back_up(value))
                take_memory(storage)
                if (freed := freed + value.nbytes) >= nbytes:
                    break
        self.room(device).note_freed(freed)
        return freed

    # Bringing back

    def holding(self, values: Iterable[Value]) -> ExitStack:
        """Keep values in memory until the context ends, after loading those that aren't."""
        with ExitStack() as pins:
            # A resident one that was pinned first would take room from the others' replays.
            for value in sorted(values, key=_IS_RESIDENT):
                self.pin(value, pins)
            return pins.pop_all()

    def pin(self, value: Value, pins: ExitStack) -> Storage:
        """Load a value, and keep it in memory until `pins` is closed."""
        storage = self.load(value)
        value.pins, value.used = value.pins + 1, self.tape.time()
        pins.callback(_unpin, value, storage)
        return storage

    def load(self, value: Value) -> Storage:
        """Return a value's storage, with its contents. Somebody must hold a claim on it."""
        if not value.is_evicted and (storage := value.storage()) is not None:
            return storage
        claim = value.claim()
        assert claim, "An evicted value has no claim."
        if buffer := claim.offloaded:
            layout = Layout.of_bytes(value.nbytes)
            buffer.read(layout, tensor := self.allocate(layout, value.device))
            return self.settle(claim, storage_of(tensor))
        assert value.recipe
        ways = [self._replay, lambda value: self.settle(claim, self.fill_in_chunks(value))]
        first, second = ways if self.fits_whole(value.recipe.call) else reversed(ways)
        try:
            return first(value)
        except OutOfRoom:
            self.spend_patience()
        return second(value)

    def load_all(self) -> None:
        """Load the evicted values, as far as they fit together."""
        spare, self._spare = self._spare, defaultdict(float, dict.fromkeys(self._spare, 0))
        with ExitStack() as pins, suppress(OutOfRoom):
            while self.tape.evicted:
                self.pin(next(iter(self.tape.evicted.values())).value, pins)
        self._spare = spare

    def spend_patience(self) -> None:
        """Count a dead end for this operator, and raise `OutOfRoom` after too many.

        Without a bound, the dead ends of nested recomputations multiply.
        """
        self.patience -= 1
        if self.patience < 0:
            raise OutOfRoom

    def allocate(self, layout: Layout, device: torch.device) -> torch.Tensor:
        tensor = self.attempt(lambda: layout.allocate(device), device, layout.nbytes)
        self.room(device).spend(layout.nbytes)
        return tensor

    def blank(self, call: Call, view: View) -> torch.Tensor:
        """Make a stand-in for an argument whose contents the call doesn't read."""
        if call.schema.written:
            return self.allocate(view.layout.packed(), view.device)
        return view.layout.on(new_evicted(view.device))

    def fits_whole(self, call: Call, share: float = 1.0) -> bool:
        """Return whether a call's tensors take at most `share` of what eviction can make free."""
        room = self.room(call.device)
        values = [v for v in set(call.values) if v.device == call.device and v.is_evictable]
        size = policy.result_bytes(call) + sum(value.nbytes for value in values)
        return room.left(size / share) >= size / share or size <= share * (
            self.capacity(call.device) + sum(v.nbytes for v in values if v.pins)
        )

    def _replay(self, value: Value) -> Storage:
        assert value.recipe
        call = value.recipe.call
        self.remedies.note_computed(value)
        with self.holding(call.values):
            storages = {source: source.storage() for source in call.values}
            for target in filter(None, (view.value for view in call.targets())):
                storages[target] = self._private_copy(target)

            def tensor_of(view: View) -> torch.Tensor:
                return (
                    view.layout.on(storages[view.value]) if view.value else self.blank(call, view)
                )

            given = {name: map_views(tensor_of, item) for name, item in call.given().items()}
            if call.statistics():  # They have moved already, and the results don't depend on them.
                given.update(dict.fromkeys(STATISTICS))
            nbytes = policy.result_bytes(call)
            results = self.attempt(lambda: call.run(given), call.device, nbytes, call)
        self.room(call.device).spend(nbytes)
        results = results if isinstance(results, (tuple, list)) else [results]
        for other in filter(None, (output() for output in call.outputs)):
            claim = other.claim()
            if other is not value and other.recipe and claim and not other.is_resident:
                self._settle_result(claim, results[other.recipe.index])
        return self._settle_result(Claim.on(value), results[value.recipe.index])

    def _private_copy(self, value: Value) -> Storage:
        """Return a storage with a pinned value's contents, for an operator that works in place."""
        claim, storage = value.claim(), value.storage()
        assert storage is not None
        if claim and claim.has_backup and value.pins == 1 and value.is_temporary:
            self.tape.detach(value)
            return storage
        return self._copy(storage)

    def copy_of(self, value: Value) -> Claim:
        """Copy a value into a new one that only the engine sees, and return the claim on it."""
        storage = self._copy(self.load(value))
        return Claim(self.tape.attach(Value(storage.nbytes(), value.device, True), storage))

    def _copy(self, storage: Storage) -> Storage:
        layout = Layout.of_bytes(storage.nbytes())
        return storage_of(self.allocate(layout, storage.device).copy_(layout.on(storage)))

    def _settle_result(self, claim: Claim, result: torch.Tensor) -> Storage:
        value = claim.value
        assert value.recipe
        if Layout.of(result) != value.recipe.layout or storage_of(result).nbytes() != value.nbytes:
            memory = self.allocate(Layout.of_bytes(value.nbytes), value.device)
            result = value.recipe.layout.on(storage_of(memory)).copy_(result)
        return self.settle(claim, storage_of(result))

    def settle(self, claim: Claim, fresh: Storage) -> Storage:
        """Make `fresh` the memory of an evicted or freed value, and return the value's storage."""
        value = claim.value
        if (storage := value.storage()) is None:
            # Only the guard needs it. With its backup kept, it can go again at no cost.
            self.tape.attach(value, storage := fresh).is_evictable = value.is_temporary = True
        else:
            self.attempt(lambda: give_memory(storage, fresh), value.device)
            value.is_evicted, claim.offloaded, claim.inputs = False, None, None
            del self.tape.evicted[value.key]
        claim.storage, value.used = storage, self.tape.time()
        return storage


def _unpin(value: Value, storage: Storage) -> None:
    """End a pin, which has held the storage until now."""
    value.pins -= 1


def _turn_off_onednn() -> bool:
    """Turn oneDNN off, and return whether it was on.

    Once it has lacked the memory to generate a kernel, it never generates another.
    """
    was_on, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    if was_on:
        tell("oneDNN has stopped working for lack of memory, so torch's slower CPU kernels go on.")
    return was_on


def _host_reserve() -> mmap.mmap | None:
    with suppress(OSError, MemoryError):
        return mmap.mmap(-1, _HOST_RESERVE, access=mmap.ACCESS_COPY)
    return None
