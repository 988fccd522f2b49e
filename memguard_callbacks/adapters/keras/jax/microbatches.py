"""Runs a JAX step on microbatches, with a program for each shape, and then makes its update."""

import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from memguard_callbacks.adapters.keras.engine import signature
from memguard_callbacks.adapters.keras.jax.arrays import GROUPS, State
from memguard_callbacks.adapters.keras.jax.attempts import JaxEngine
from memguard_callbacks.adapters.keras.microbatching.loss_tracer import Facts, LossTracer
from memguard_callbacks.adapters.keras.microbatching.microbatcher import (
    KerasMicrobatcher,
    MicrobatchRun,
    Mode,
)
from memguard_callbacks.adapters.keras.microbatching.terms import TERM_SLOTS, readings_of
from memguard_callbacks.aliases import Array, Batch, Nest, Output
from memguard_callbacks.graph_engine.jax import devices
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.errors import Obstacle, unsupported
from memguard_callbacks.recovery.microbatching.batches import CuttableBatch, SpreadBatch

# Within these, a value belongs to one turn of a loop, one branch or one mapped instance.
_NESTED_TRACES = {"trace_to_jaxpr", "trace_to_jaxpr_dynamic", "vmap_f"}

Total: TypeAlias = list[jax.Array] | None
"""The running sum of gradients, if they are wanted."""
Changes: TypeAlias = dict[tuple[int, int], jax.Array]
"""New values, by their group in the state and their position in it."""


@dataclass
class _Program:
    """The step for one mode and shape of microbatch, and what tracing it has shown."""

    function: Function = field(init=False)
    need: devices.Need | None = None
    facts: Facts = field(default_factory=Facts)
    slots: tuple[int, ...] = ()
    """Of the terms that it exports."""


class JaxMicrobatcher(KerasMicrobatcher[JaxEngine, State]):
    def rows_of(self, batch: Batch) -> CuttableBatch:
        return SpreadBatch(batch, self.engine.arrays, self.settings, devices.replicas_of(batch))

    def save(self) -> State:
        return self.engine.state

    def restore(self, saved: State) -> None:
        self.engine.state = saved

    def run_microbatch(
        self, shards: list[Batch], term_weights: np.ndarray, mode: Mode, total: Total
    ) -> MicrobatchRun:
        engine, (microbatch,) = self.engine, shards
        if mode.gradients and total is None:
            total = self._no_gradients()
        arguments = (total if mode.gradients else None, engine.state, microbatch, term_weights[0])
        program = self.cached((mode, signature(microbatch)), lambda: self._compile(mode, arguments))
        with engine.reservations.until_freed(), engine.attempts.limit:
            engine.reservations.check(program.need)
            outputs, total, changes, table = jax.block_until_ready(program.function(*arguments))
            exported = np.asarray(table)
        engine.state = tuple(
            [changes.get((g, i), array) for i, array in enumerate(group)]
            for g, group in enumerate(engine.state)
        )
        readings = readings_of({slot: exported[slot] for slot in program.slots})
        return MicrobatchRun([outputs], total, [readings], program.facts)

    def update(self, gradients: list[jax.Array], facts: Facts) -> None:
        def apply(state: State, gradients: list[jax.Array]) -> tuple[None, State]:
            trainable, others, slots, metrics = state
            trainable, slots = facts.optimizer.stateless_apply(slots, gradients, trainable)
            return None, (trainable, others, slots, metrics)

        def jitted() -> Function:
            return jax.jit(apply, donate_argnums=0, out_shardings=(None, self._places()))

        engine = self.engine
        if self.model.jit_compile:
            update = self.cached("update", jitted)
            engine.run_protected("update", update, gradients, engine.call_reserving)
        else:
            engine.run_protected("update", apply, gradients)

    def _places(self) -> Nest:
        return devices.places_of(self.engine.state)

    def _no_gradients(self) -> list[jax.Array]:
        """Return zero gradients, made by one program so that each shape isn't compiled apart."""

        def jitted() -> Function:
            return jax.jit(_zeros_like, out_shardings=list(self._places()[0]), keep_unused=True)

        return self.cached("zeros", jitted)(list(self.engine.state[0]))

    def _compile(self, mode: Mode, arguments: tuple[Nest, ...]) -> _Program:
        """Compile the step, outside `host_limit`: the compiler aborts when memory is refused."""
        program = _Program()
        program.function = partial(self.trace_step, program, mode, self._places())
        if self.model.jit_compile:  # It donates only the running sum of gradients.
            lowered = jax.jit(program.function, donate_argnums=0).lower(*arguments)
            program.function, program.need = self.engine.reservations.compile(lowered, arguments)
        return program

    def trace_step(
        self,
        program: _Program,
        mode: Mode,
        places: Nest,
        total: Total,
        state: State,
        microbatch: Batch,
        term_weights: jax.Array,
    ) -> tuple[Output, Total, Changes, jax.Array]:
        model = self.model
        tracer = _JaxTracer(model, self.terms, self.caveats, term_weights, mode.probe)
        with tracer.watching():
            outputs, after = getattr(model, f"{self.kind}_step")(state, microbatch)
        tracer.note_logs(outputs)
        program.facts, program.slots = tracer.facts, tuple(tracer.slots)
        if self.kind == "train":
            gradients, weight = tracer.gradients()
            if tracer.facts.optimizer is not model.optimizer or len(gradients) != len(state[0]):
                raise Obstacle(unsupported("that doesn't update all weights with model.optimizer"))
            if total is not None:
                pairs = zip(total, gradients, strict=True)
                total = [t if g is None else t + (weight * g).astype(t.dtype) for t, g in pairs]
                total = list(map(devices.kept_at, total, places[0]))
        after = (state[0], after) if self.kind == "predict" else after
        changes = self._changes(state, after, places, tracer.assigned)
        return outputs, total, changes, tracer.table[...]

    def _changes(self, before: State, after: State, places: Nest, assigned: set[int]) -> Changes:
        """Return only the variables that the step changed, since returning the rest copies them."""
        changes = {}
        for g, name in enumerate(GROUPS[self.kind]):
            if name == "optimizer":
                continue
            variables = getattr(self.model, f"{name}_variables")
            for i, (v, old, new) in enumerate(zip(variables, before[g], after[g], strict=True)):
                if new is old:
                    continue
                if name != "metrics" and id(v) not in assigned:
                    self.caveats.changed_state.add(v.path)
                changes[g, i] = devices.kept_at(new, places[g][i])
        return changes


class _JaxTracer(LossTracer):
    # Means need no patch, since shapes never depend on the data.
    divisions = ((jax.core.Tracer, "__truediv__"), (jnp, "divide"), (jnp, "true_divide"))

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.slots: set[int] = set()
        self.table = jax.new_ref(jnp.zeros((TERM_SLOTS, 2), "float32"))

    def is_reachable(self) -> bool:
        frame = sys._getframe()
        while frame.f_back and frame.f_code is not JaxMicrobatcher.trace_step.__code__:
            if frame.f_code.co_name in _NESTED_TRACES:
                return False
            frame = frame.f_back
        return True

    def export(self, slot: int, value: Array, count: Array) -> None:
        # Losses are computed inside `jax.grad`, which a value can leave through a reference.
        # A callback would need the CPU platform, which JAX_PLATFORMS may leave out.
        self.slots.add(slot)
        self.table[slot] = jnp.stack([value, count])


def _zeros_like(arrays: list[jax.Array]) -> list[jax.Array]:
    return [jnp.zeros_like(array) for array in arrays]
