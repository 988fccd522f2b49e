"""Compiles and runs the stages of a JAX step."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from memguard_callbacks.aliases import Array, Batch, Nest, Output
from memguard_callbacks.graph_engine.jax import devices
from memguard_callbacks.graph_engine.jax.program import copied, program_of
from memguard_callbacks.graph_engine.jax.shardings import in_its_place, spread_like
from memguard_callbacks.graph_engine.program import Chunk, Shape, Value
from memguard_callbacks.graph_engine.stages import Compiled, Schedule, Stage, TracedStep


@dataclass(frozen=True)
class JaxChunk(Chunk):
    """A chunk of a JAX step, made of the same rows of each replica's shard."""

    replicas: int

    def take(self, array: Array, value: Value, axis: int) -> Array:
        shape = jnp.shape(array)
        each = shape[axis] // self.replicas // self.of
        shares = _by_replica(array, axis, self.replicas)
        own = jax.lax.dynamic_slice_in_dim(shares, self.start * each, self.rows * each, axis + 1)
        return own.reshape(self.shape(shape, axis))

    def once(self, array: Array) -> Array:
        return jnp.where(self.start == 0, array, jnp.zeros_like(array))


class TracedJaxStep(TracedStep):
    """A jitted `step(state, batch)` that returns its outputs and the new state.

    Args:
        weights: The shapes of the model's weights.
    """

    compiler_bytes = 64 << 10

    def __init__(
        self, step: jax.stages.Wrapped, state: Nest, batch: Batch, weights: Sequence[Shape]
    ) -> None:
        traced = step.trace(state, batch)  # JAX's own trace, if it has made one.
        program = program_of(traced.jaxpr)
        self._structure = jax.tree.structure(traced.out_info)
        count = len(jax.tree.leaves(state))
        self._state = set(program.inputs[:count])
        # The next step consumes the state, so no other output may share a buffer with it.
        logs, seen = len(program.outputs) - count, set(program.inputs[count:])
        for at, value in reversed(list(enumerate(program.outputs))):
            if value in seen or value.constant or (at < logs and value in self._state):
                program.outputs[at] = value = copied(program, value)
            if at >= logs and value not in self._state:
                value.size = 0  # It takes the place of the old state.
            seen.add(value)
        places = list(map(devices.place_of, jax.tree.leaves((state, batch))))
        self._is_spread = any(places)
        rows = dict(zip(program.inputs[count:], places[count:], strict=True))
        old, new = (
            zip(x, places[:count], strict=False) for x in (program.inputs, program.outputs[logs:])
        )
        spread_like(program, [rows, dict(new), dict(old)])
        self.on_cpu = jax.default_backend() == "cpu"
        super().__init__(program, program.inputs[count:], weights, devices.replicas_of(batch))

    def run(self, schedule: Schedule, state: Nest, batch: Batch) -> tuple[Output, Nest]:
        places, self._reservations = devices.places_of(state), devices.Reservations(self.limit)
        outputs, state = self._structure.unflatten(schedule(jax.tree.leaves((state, batch))))
        return outputs, jax.device_put(state, places) if self._is_spread else state

    def compile(self, stage: Stage, arrays: list[Array]) -> tuple[Compiled, float]:
        program, replicas = stage.program, self.planner.replicas

        def function(start: Array, *arrays: Array) -> list[Array]:
            outputs = program.evaluate(arrays, JaxChunk(start, stage.rows, stage.of, replicas))
            return list(map(in_its_place, outputs, program.outputs))

        jitted = jax.jit(function, donate_argnums=self._donated(stage))
        lowered = jitted.lower(0, *map(_outline, arrays))
        compiled, need = self._reservations.compile(lowered, arrays, is_stage=True)
        if need and any(node.operation.counts_patches for node in program.nodes):
            patches = program.largest_patches() * stage.rows // stage.of // len(need.devices)
            need = replace(need, size=need.size + patches)
        layouts = compiled.input_shardings[0][1:] if self._is_spread else None

        def run(start: int, arrays: list[Array]) -> list[Array]:
            if not self.on_cpu or (not self.limit.is_set and self._reservations.host_is_limited()):
                self._reservations.check(need)
            # A chunk of another size may have left them divided otherwise.
            arrays = list(map(_placed, arrays, layouts)) if layouts else arrays
            return self._reservations.once_freed(compiled, start, *arrays)

        return run, need.size * len(need.devices) if need else 0

    def _donated(self, stage: Stage) -> list[int]:
        """List the arguments whose buffers the new state may take, in the stage that updates it."""
        if not stage.is_last:
            return []
        wanted = Counter((value.shape, value.kind.dtype) for value in stage.program.outputs)
        donated = []
        for at, value in enumerate(stage.program.inputs, 1):
            if (
                value in self._state
                and value in stage.spent
                and wanted[key := (value.shape, value.kind.dtype)]
            ):
                wanted[key] -= 1
                donated.append(at)
        return donated

    def add(self, totals: list[Array] | None, parts: list[Array], is_last: bool) -> list[Array]:
        return self._reservations.once_freed(_added, is_last, totals, parts)

    def join(self, parts: list[Array], axis: int) -> Array:
        return self._reservations.once_freed(_joined, axis, self.planner.replicas, parts)[0]


def _placed(array: Array, place: jax.sharding.Sharding | None) -> Array:
    return array if place is None else jax.device_put(array, place)


def _outline(array: Array) -> jax.ShapeDtypeStruct:
    kind, place = jax.typeof(array), devices.place_of(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=place, weak_type=kind.weak_type)


@functools.partial(jax.jit, static_argnums=0)
def _added(is_last: bool, totals: list[Array] | None, parts: list[Array]) -> list[Array]:
    sums = [x.astype("float32") if x.dtype in (jnp.float16, jnp.bfloat16) else x for x in parts]
    sums = list(map(jnp.add, totals, sums)) if totals else sums
    return [x.astype(part.dtype) for x, part in zip(sums, parts, strict=True)] if is_last else sums


@functools.partial(jax.jit, static_argnums=(0, 1))
def _joined(axis: int, replicas: int, parts: list[Array]) -> list[Array]:
    joined = jnp.concatenate([_by_replica(part, axis, replicas) for part in parts], axis + 1)
    return [jax.lax.collapse(joined, axis, axis + 2)]


def _by_replica(array: Array, axis: int, replicas: int) -> Array:
    shape = jnp.shape(array)
    return jnp.reshape(
        array, (*shape[:axis], replicas, shape[axis] // replicas, *shape[axis + 1 :])
    )
