"""Where JAX's arrays live, and failing before a program starts that won't fit.

If one of several devices is refused memory, the others wait for it in their next collective until
XLA aborts the process. On the CPU, a kernel that is refused aborts it, and so does the kernel of a
machine that is full. So a program that the compiler's plan shows to be too large has its memory
asked for beforehand, where the error harms nothing.
"""

import gc
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from memguard_callbacks.aliases import Array, Batch, Nest
from memguard_callbacks.events import log_errors
from memguard_callbacks.graph_engine.program import patch_bytes
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.sizes import MIB

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
# The CPU's kernel library allocates as it goes, outside the compiler's plan.
_UNPLANNED, _ALL_PLANNED = "__ynn_fusion", {"xla_cpu_experimental_ynn_fusion_type": ""}
_RESULT = re.compile(r"(%[\w.-]+) = [a-z]+(\d+)\w*\[([\d,]*)\]")
_PRODUCT = re.compile(r" (?:dot|convolution)\([^%]*(%[\w.-]+)[^%]*(%[\w.-]+)")
_TRANSPOSED = re.compile(r"(%[\w.-]+) = \S+ convolution\(.*size=([\dx]+).*lhs_dilate=([\dx]+)")
_KEPT_BY_A_PROGRAM = 32 * MIB
_HOST_MARGIN = 16 * MIB


def is_spread(array: Array) -> bool:
    """Tell whether an array, or a `ShapeDtypeStruct`, lies on several devices."""
    place = getattr(array, "sharding", None)
    return place is not None and len(place.device_set) > 1


def is_cheaper_to_cut_on_host(array: Array, rows: Sequence[int]) -> bool:
    """Return whether to slice with NumPy, which spares JAX a compilation for each slice."""
    if not isinstance(array, jax.Array) or jnp.issubdtype(array.dtype, jax.dtypes.extended):
        return False
    if array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):  # It would come back narrower.
        return False
    return not isinstance(rows, range) or array.device.platform == "cpu"


def replicas_of(batch: Batch) -> int:
    """Count the devices among which the batch's rows are divided."""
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
    """Constrain a result to `place`, or XLA may shard it unlike the state that it replaces."""
    return array if place is None else jax.lax.with_sharding_constraint(array, place)


def on_host(array: jax.Array) -> np.ndarray:
    """Fetch one replica's values, with no host copy left behind."""
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    if len(shards) == 1:
        return _fetched(shards[0].data)
    whole = np.empty(array.shape, array.dtype)
    for shard in shards:
        whole[shard.index] = _fetched(shard.data)
    return whole


def _fetched(shard: jax.Array) -> np.ndarray:
    """Copy a shard to the host through a temporary alias: JAX caches the copy on the array."""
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
    """Checks that programs fit before they start."""

    def __init__(self, limit: HostLimit) -> None:
        self._limit = limit
        self.on_cpu = jax.default_backend() == "cpu"

    def host_is_limited(self) -> bool:
        return self.on_cpu and self._limit.headroom() < math.inf

    def compile(
        self, lowered: jax.stages.Lowered, arguments: Nest, is_stage: bool = False
    ) -> tuple[jax.stages.Compiled, Need | None]:
        """Compile a program, and return it with its memory need, or None if an OOM is harmless.

        Args:
            lowered: The program.
            arguments: Its inputs, which show the devices that it runs on.
            is_stage: It is one stage of a plan, and so likely to run close to the limit.
        """
        compiled = lowered.compile()
        with log_errors("reading the compiler's memory plan"):
            arrays = jax.tree.leaves((arguments, compiled.out_info))
            spread = next((x.sharding.device_set for x in arrays if is_spread(x)), None)
            if self.on_cpu:
                is_limited = self.host_is_limited()
                is_fatal = not is_stage or self._limit.hard_headroom() < math.inf
                size = _planned_on_cpu(compiled, is_fatal) if is_limited else _planned(compiled)
                if spread and is_limited and _UNPLANNED in compiled.as_text():
                    size = max(size, _planned_on_cpu(lowered.compile(_ALL_PLANNED)))
                return compiled, Need(size, tuple(spread or jax.local_devices()[:1]))
            if spread and re.search("|".join(_COLLECTIVES), compiled.as_text()):
                return compiled, Need(_planned(compiled), tuple(spread))
        return compiled, None

    def check(self, need: Need | None) -> None:
        """Raise the allocator's own OOM if a device lacks the room for `need`."""
        if need is None:
            return
        if not self.on_cpu:
            for device in need.devices:
                figures = device.memory_stats() or {}
                room = figures.get("bytes_limit", math.inf) - figures.get("bytes_in_use", 0)
                if need.size > room:
                    allocate(need.size, device)
            return
        is_limited = self.host_is_limited()
        size = need.size * len(need.devices) + _HOST_MARGIN * is_limited
        for _ in range(10 * is_limited):
            if size <= self._limit.room():
                return
            time.sleep(0.005)  # The last step's buffers are freed just after it has finished.
        self._limit.require(size, partial(allocate, device=need.devices[0]))

    @contextmanager
    def until_freed(self) -> Iterator[None]:
        """Wait at the block's end until a CPU program's buffers are freed, so the next one fits."""
        before = self._limit.headroom() if self.on_cpu else math.inf
        yield
        self._wait_for_room(before)

    def once_freed(self, function: Function, *arguments: Nest) -> list[jax.Array]:
        """Call `function`, and wait until its results are ready and its other memory is freed."""
        before = self._limit.headroom() if self.on_cpu and not self._limit.is_set else math.inf
        results = jax.block_until_ready(function(*arguments))
        self._wait_for_room(before - sum(array.nbytes for array in results))
        return results

    def _wait_for_room(self, expected: float) -> None:
        for _ in range(20 if expected < math.inf else 0):
            if self._limit.headroom() > expected - _KEPT_BY_A_PROGRAM:
                return
            time.sleep(0.001)


def _planned(compiled: jax.stages.Compiled) -> int:
    plan = compiled.memory_analysis()
    results = plan.output_size_in_bytes - plan.alias_size_in_bytes
    return plan.temp_size_in_bytes + max(results, 0)


def _planned_on_cpu(compiled: jax.stages.Compiled, is_fatal: bool = True) -> int:
    """Return XLA's planned bytes plus the copies that its CPU kernels make outside the plan.

    `is_fatal` says that a limit may refuse those copies, and makes the estimate more cautious.
    """
    text = compiled.as_text()
    results = _RESULT.findall(text)
    sizes = {name: int(bits) // 8 * math.prod(_numbers(shape)) for name, bits, shape in results}
    copies = [sizes.get(name, 0) for pair in _PRODUCT.findall(text) for name in pair]
    copies = [size * (2 if _UNPLANNED in text and is_fatal else 1) for size in copies]
    for name, window, strides in _TRANSPOSED.findall(text):
        copies.append(patch_bytes(sizes.get(name, 0), _numbers(window), _numbers(strides)))
    return _planned(compiled) + max(copies, default=0)


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def allocate(size: int, device: jax.Device | None = None) -> None:
    with jax.default_device(device):
        jnp.zeros((size // MIB + 1, MIB), "uint8").block_until_ready()
