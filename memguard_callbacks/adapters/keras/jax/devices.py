"""JAX steps that span several devices: where their arrays live, and failing before they start.

If one device is refused memory within such a step, the others wait for it in their next
collective until XLA aborts the process. So a step that the compiler's plan shows to be too large
has its memory asked for beforehand, where the allocator's error harms nothing.
"""

import atexit
import faulthandler
import gc
import math
import os
import re
import sys
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import CellType

import jax
import jax.numpy as jnp
import numpy as np

from memguard_callbacks.adapters.keras.engine import signature
from memguard_callbacks.aliases import Array, Batch, Nest, Output
from memguard_callbacks.events import contained
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.sizes import MIB

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
# The CPU's kernel library allocates as it goes, outside the compiler's plan.
_UNPLANNED, _ALL_PLANNED = "__ynn_fusion", {"xla_cpu_experimental_ynn_fusion_type": ""}
_RESULT = re.compile(r"(%[\w.-]+) = [a-z]+(\d+)\w*\[([\d,]*)\]")
_PRODUCT = re.compile(r" (?:dot|convolution)\([^%]*(%[\w.-]+)[^%]*(%[\w.-]+)")
_KEPT_BY_A_PIECE = 32 * MIB
_HOST_MARGIN = 16 * MIB
_ROOM_TO_COMPILE = 16 * MIB  # The compiler aborts if it is refused memory.
_EXIT_SECONDS = 15


def is_spread(array: Array) -> bool:
    """Also for a `ShapeDtypeStruct`."""
    place = getattr(array, "sharding", None)
    return place is not None and len(place.device_set) > 1


def is_cheaper_to_cut_on_host(array: Array, rows: Sequence[int]) -> bool:
    """JAX compiles each cut. The CPU's arrays are on the host anyway, and only checks pick rows."""
    if not isinstance(array, jax.Array) or jnp.issubdtype(array.dtype, jax.dtypes.extended):
        return False
    if array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):  # It would come back narrower.
        return False
    return not isinstance(rows, range) or array.device.platform == "cpu"


def replicas_of(batch: Batch) -> int:
    """Among how many the batch's rows are divided. Keras's global distribution may have changed."""
    arrays = [x for x in jax.tree.leaves(batch) if is_spread(x) and x.shape and x.size]
    return math.lcm(*(x.shape[0] // x.sharding.shard_shape(x.shape)[0] for x in arrays))


def placed_like(value: Array, array: jax.Array) -> Array:
    try:
        array.sharding.shard_shape(value.shape)
    except ValueError:  # It doesn't divide among the devices.
        return value
    return jax.device_put(value, array.sharding)


def place_of(array: Array) -> jax.sharding.Sharding | None:
    return array.sharding if is_spread(array) else None


def places_of(state: Nest) -> Nest:
    return jax.tree.map(place_of, state)


def kept_at(array: jax.Array, place: jax.sharding.Sharding | None) -> jax.Array:
    """Left to itself, the compiler may shard a result differently from the state it replaces."""
    return array if place is None else jax.lax.with_sharding_constraint(array, place)


def on_host(array: jax.Array) -> np.ndarray:
    """One replica's values, with no host copy left behind."""
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    if len(shards) == 1:
        return _fetched(shards[0].data)
    whole = np.empty(array.shape, array.dtype)
    for shard in shards:
        whole[shard.index] = _fetched(shard.data)
    return whole


def _fetched(shard: jax.Array) -> np.ndarray:
    """JAX keeps what it fetches for as long as the array, so ask a passing alias of it."""
    place = jax.sharding.SingleDeviceSharding(*shard.devices())
    values = np.asarray(jax.make_array_from_single_device_arrays(shard.shape, place, [shard]))
    gc.collect(0)  # JAX lets go of a dead array's host copy in a callback of the collector.
    return values


@dataclass(frozen=True)
class Need:
    """The bytes that a step takes on each of its devices."""

    size: int
    devices: tuple[jax.Device, ...]


class Reservations:
    def __init__(self, limit: HostLimit) -> None:
        self._limit = limit
        self.on_cpu = jax.default_backend() == "cpu"
        self._needs: dict[Hashable, Need | None] = {}

    def host_is_limited(self) -> bool:
        return self.on_cpu and self._limit.headroom() < math.inf

    @contextmanager
    def within(self, function: Function) -> Iterator[None]:
        """Have one of Keras's step functions go through `call` for what it has compiled."""
        cells = [(cell, cell.cell_contents) for cell in compiled_cells(function)]
        for cell, jitted in cells:
            cell.cell_contents = partial(self.call, jitted)
        try:
            yield
        finally:
            for cell, jitted in cells:
                cell.cell_contents = jitted

    def call(self, jitted: jax.stages.Wrapped, *arguments: Nest) -> Output:
        if not self.on_cpu or self.host_is_limited():
            key = jitted, signature(arguments[1:] or arguments)
            if key not in self._needs:
                # JAX caches both stages, so the call below compiles nothing again.
                self._needs[key] = self.compile(jitted.lower(*arguments), arguments)[1]
            self.check(self._needs[key])
        return jitted(*arguments)

    def compile(
        self, lowered: jax.stages.Lowered, arguments: Nest, is_stage: bool = False
    ) -> tuple[jax.stages.Compiled, Need | None]:
        """The need is None where the program may as well be left to fail."""
        if is_stage and self.on_cpu:
            self.check(Need(_ROOM_TO_COMPILE, (jax.local_devices()[0],)))
        compiled = lowered.compile()
        with contained("reading the compiler's memory plan"):
            arrays = jax.tree.leaves((arguments, compiled.out_info))
            spread = next((x.sharding.device_set for x in arrays if is_spread(x)), None)
            if self.on_cpu and (spread or is_stage):
                size = _planned_on_cpu(compiled)
                if spread and _UNPLANNED in compiled.as_text() and self.host_is_limited():
                    size = max(size, _planned_on_cpu(lowered.compile(_ALL_PLANNED)))
                return compiled, Need(size, tuple(spread or jax.local_devices()[:1]))
            if spread and re.search("|".join(_COLLECTIVES), compiled.as_text()):
                return compiled, Need(_planned(compiled), tuple(spread))
        return compiled, None

    def check(self, need: Need | None) -> None:
        """Raise the allocator's own error if some device lacks the room."""
        if need is None:
            return
        if not self.on_cpu:
            for device in need.devices:
                figures = device.memory_stats() or {}
                if need.size > figures.get("bytes_limit", math.inf) - figures.get(
                    "bytes_in_use", 0
                ):
                    _allocate(need.size, device)
            return
        size = need.size * len(need.devices) + _HOST_MARGIN
        for _ in range(10):
            if size <= self._limit.headroom():
                return
            time.sleep(0.005)  # The last step's buffers are freed just after it has finished.
        _allocate(size, need.devices[0])

    @contextmanager
    def until_freed(self) -> Iterator[None]:
        """A CPU piece's buffers are freed just after it, and could make the next one fail."""
        before = self._limit.headroom() if self.on_cpu else math.inf
        yield
        self._wait_for_room(before)

    def once_freed(self, function: Function, *arguments: Nest) -> list[jax.Array]:
        """Call it, and wait for its results and for the rest of its memory."""
        before = self._limit.headroom() if self.on_cpu else math.inf
        results = jax.block_until_ready(function(*arguments))
        self._wait_for_room(before - sum(array.nbytes for array in results))
        return results

    def _wait_for_room(self, expected: float) -> None:
        for _ in range(20 if expected < math.inf else 0):
            if self._limit.headroom() > expected - _KEPT_BY_A_PIECE:
                return
            time.sleep(0.001)


def _planned(compiled: jax.stages.Compiled) -> int:
    plan = compiled.memory_analysis()
    results = plan.output_size_in_bytes - plan.alias_size_in_bytes
    return plan.temp_size_in_bytes + max(results, 0)


def _planned_on_cpu(compiled: jax.stages.Compiled) -> int:
    """A product may copy an operand outside the plan, and aborts the process if that is refused."""
    text = compiled.as_text()
    sizes = {
        name: int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for name, bits, shape in _RESULT.findall(text)
    }
    operands = (name for pair in _PRODUCT.findall(text) for name in pair)
    return _planned(compiled) + max((sizes.get(name, 0) for name in operands), default=0)


def leave_promptly_after(error: BaseException | None) -> None:
    """If this error ends the program, bound its exit.

    JAX's exit handler waits five minutes for the other processes, which wait in the step for this
    one. Only its end frees them.
    """

    def bound_exit(identity: int) -> None:
        if id(getattr(sys, "last_value", None)) == identity:
            sys.stdout.flush()
            # This timer needs neither the interpreter's lock nor a new Python thread.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=nowhere)

    if error is not None:
        atexit.register(bound_exit, id(error))


def compiled_cells(function: Function, depth: int = 2) -> list[CellType]:
    """Keras holds its compiled steps only in closures."""
    found = []
    for cell in getattr(function, "__closure__", None) or ():
        with contained("looking for the compiled step"):
            if isinstance(cell.cell_contents, jax.stages.Wrapped):
                found.append(cell)
            elif depth:
                found += compiled_cells(cell.cell_contents, depth - 1)
    return found


def _allocate(size: int, device: jax.Device) -> None:
    with jax.default_device(device):
        jnp.zeros((size // MIB, MIB), "uint8").block_until_ready()
